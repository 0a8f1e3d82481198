"""The positions that are being run, and all that follows from position alone.

Each array is made once on the host and shared by the layers, so no kernel needs to know a position.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from ds4mlx.cache.buffers import SPARE_ROWS, slots
from ds4mlx.config import RopeSpec
from ds4mlx.layers.rope import cos_sin

Method = TypeVar("Method", bound=Callable[..., Any])


def _once(method: Method) -> Method:
    @wraps(method)
    def remembered(span: Span, *args: Any) -> Any:
        if (value := span.made.get((method, args))) is None:
            value = span.made[method, args] = method(span, *args)
        return value

    return remembered  # type: ignore[return-value]


class Span:
    """The tokens `ids` at positions `start` to `end`."""

    def __init__(self, ids: Sequence[int], start: int) -> None:
        self.ids = ids
        self.start = start
        self.end = start + len(ids)
        self.positions = np.arange(start, self.end)
        self.made: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def tail(self, count: int) -> Span:
        return Span(self.ids[-count:], self.end - count)

    @_once
    def cos_sin(self, rope: RopeSpec) -> mx.array:
        """Each position's rotation, float32 [rows, dims]."""
        return mx.array(cos_sin(rope, self.positions))

    @_once
    def window_indices(self, window: int) -> mx.array:
        """Where each position's window lies once this span is written to a ring, int32 [rows, window]."""
        return self._slots(self.positions[:, None] + np.arange(1 - window, 1), window)

    @_once
    def preceding(self, window: int) -> mx.array:
        """For every position alike, where the window before this span lies in a ring, int32 [rows, window]."""
        positions = np.tile(np.arange(self.start - window, self.start), (len(self), 1))
        return mx.array(slots(positions, self.start, 0, window + SPARE_ROWS))

    def closed(self, ratio: int) -> range:
        """The groups of `ratio` positions whose last one is in this span."""
        return range(self.start // ratio, self.end // ratio)

    @_once
    def group_cos_sin(self, rope: RopeSpec, ratio: int) -> mx.array:
        """The rotation of each closed group, which is that of its first position."""
        return mx.array(cos_sin(rope, np.array(self.closed(ratio)) * ratio))

    @_once
    def members(self, ratio: int, size: int) -> mx.array:
        """Where the `size` positions that end each closed group lie, as for `window_indices`: int32 [groups, size]."""
        ends = (np.array(self.closed(ratio)) + 1) * ratio
        return self._slots(ends[:, None] + np.arange(-size, 0), size)

    @_once
    def visible(self, ratio: int) -> mx.array:
        """How many compressed rows each position sees, int32 [rows]. It sees the group that it closes."""
        return mx.array(((self.positions + 1) // ratio).astype(np.int32))

    @_once
    def everything(self, ratio: int, width: int) -> mx.array:
        """The selection of all visible rows, int32 [rows, width]."""
        rows = np.arange(width, dtype=np.int32)
        return mx.array(np.where(rows < (self.positions[:, None] + 1) // ratio, rows, -1))

    def _slots(self, positions: Any, reach: int) -> mx.array:
        return mx.array(slots(positions, self.start, len(self), reach + SPARE_ROWS))
