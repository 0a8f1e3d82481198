"""The tokens of one forward pass, and all that follows from their positions alone.

Each array is made once on the host and shared by the layers, so no kernel needs to know a position.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import wraps
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import RopeSpec
from ds4mlx.kv_cache.buffers import SPARE_ROWS, CompressedCache, slots
from ds4mlx.layers.rope import cos_sin

Method = TypeVar("Method", bound=Callable[..., mx.array])


def _memoized(method: Method) -> Method:
    """Like `functools.cache`, but the results live on the instance and are freed with it."""

    @wraps(method)
    def memoized(self: Span | Batch, *args: Hashable) -> mx.array:
        if (value := self.memo.get((method, args))) is None:
            value = self.memo[method, args] = method(self, *args)
        return value

    return memoized  # type: ignore[return-value]


class Span:
    """Consecutive tokens of one sequence: `ids`, at positions `start` to `end`, after the few tokens `before`.

    An image's positions have negative ids.
    """

    def __init__(self, ids: Sequence[int], start: int, before: Sequence[int] = ()) -> None:
        self.ids = ids
        self.start = start
        self.end = start + len(ids)
        self.before = before
        self.positions = np.arange(start, self.end)
        self.memo: dict[Any, mx.array] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def tail(self, count: int) -> Span:
        """Its last `count` tokens."""
        cut = len(self) - count
        return Span(self.ids[cut:], self.start + cut, [*self.before, *self.ids[:cut]])

    @_memoized
    def window_indices(self, window: int) -> mx.array:
        """Where each token's sliding window lies once the span is written to a ring buffer, int32 [tokens, window]."""
        return self._ring_indices(self.positions[:, None] + np.arange(1 - window, 1), window)

    @_memoized
    def preceding_indices(self, window: int) -> mx.array:
        """Where the window before the span lies in a ring buffer, alike for every token: int32 [tokens, window]."""
        positions = np.tile(np.arange(self.start - window, self.start), (len(self), 1))
        return mx.array(slots(positions, self.start, 0, window + SPARE_ROWS))

    def completed_groups(self, ratio: int) -> range:
        """The groups of `ratio` tokens whose last token is in this span."""
        return range(self.start // ratio, self.end // ratio)

    @_memoized
    def group_indices(self, ratio: int, size: int) -> mx.array:
        """Where the `size` tokens that end each completed group lie in a ring buffer, int32 [groups, size]."""
        ends = (np.array(self.completed_groups(ratio)) + 1) * ratio
        return self._ring_indices(ends[:, None] + np.arange(-size, 0), size)

    @_memoized
    def visible_counts(self, ratio: int) -> mx.array:
        """How many compressed rows each token sees, int32 [tokens]. It sees the group that it completes."""
        return mx.array(((self.positions + 1) // ratio).astype(np.int32))

    @_memoized
    def visible_indices(self, ratio: int, width: int) -> mx.array:
        """All the compressed rows that each token sees, padded with -1: int32 [tokens, width]."""
        rows = np.arange(width, dtype=np.int32)
        return mx.array(np.where(rows < (self.positions[:, None] + 1) // ratio, rows, -1))

    def _ring_indices(self, positions: NDArray[np.int64], reach: int) -> mx.array:
        return mx.array(slots(positions, self.start, len(self), reach + SPARE_ROWS))


class Batch:
    """One span of each sequence in a forward pass. Activations hold their tokens back to back, without padding.

    A decode step has up to `MAX_DECODE_TOKENS` tokens in all. A prefill chunk is one span of any length.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.ids = [token for span in spans for token in span.ids]
        self.has_images = min(self.ids, default=0) < 0
        self.memo: dict[Any, mx.array] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def tail(self, count: int) -> Batch:
        """The last `count` tokens of a prefill chunk."""
        (span,) = self.spans
        return Batch([span.tail(count)])

    def split(self, x: mx.array) -> list[mx.array]:
        """Each sequence's rows of x [tokens, ...], as views."""
        return [x] if len(self.spans) == 1 else _split(x, map(len, self.spans))

    @_memoized
    def image_mask(self) -> mx.array:
        """Which tokens are image positions, bool [tokens, 1]."""
        return mx.array([[token < 0] for token in self.ids])

    @_memoized
    def cos_sin(self, rope: RopeSpec) -> mx.array:
        """Each token's RoPE angles, float32 [tokens, dims]."""
        return mx.array(cos_sin(rope, np.concatenate([span.positions for span in self.spans])))

    @_memoized
    def group_cos_sin(self, rope: RopeSpec, ratio: int) -> mx.array:
        """Each completed group's RoPE angles, which are those of its first token: float32 [groups, dims]."""
        groups = [group for span in self.spans for group in span.completed_groups(ratio)]
        return mx.array(cos_sin(rope, np.array(groups) * ratio))

    def write_groups(self, rows: mx.array, tables: Sequence[CompressedCache | None], ratio: int) -> None:
        """Append `rows`, one for each completed group, to the compressed caches of their sequences."""
        counts = [len(span.completed_groups(ratio)) for span in self.spans]
        parts = [rows] if len(counts) == 1 else _split(rows, counts)
        for span, table, part in zip(self.spans, tables, parts, strict=True):
            assert table is not None
            if len(part):
                table.write(part, span.start)


def concatenate(parts: list[mx.array]) -> mx.array:
    """The inverse of `Batch.split`. A single sequence's rows are not copied."""
    return parts[0] if len(parts) == 1 else mx.concatenate(parts)


def _split(x: mx.array, counts: Iterable[int]) -> list[mx.array]:
    return [x[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
