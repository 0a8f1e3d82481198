"""One sequence: its tokens, its KV cache, and the snapshots that let it go back without starting again."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import pairwise

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.engine.prefill import Chunk, LayerwisePrefill
from ds4mlx.engine.runner import ModelRunner, Segment
from ds4mlx.errors import CheckpointError
from ds4mlx.images.processor import Images
from ds4mlx.kv_cache.sequence_state import SequenceState, StateInfo, Tokens, common_length, thinned
from ds4mlx.kv_cache.state import Cache, Snapshot
from ds4mlx.logprobs import score_hidden_states
from ds4mlx.models.block import ForwardState

SNAPSHOT_BYTES = 256 << 20
"""What one sequence's snapshots may take: some 75 of V4.1-Flash's."""

SNAPSHOT_INTERVAL = 2048
"""A reply leaves a snapshot at each multiple of this length."""

_WORTH_A_SNAPSHOT = 64  # tokens of shared text
_CHANCE_MATCH = 32  # tokens by which two prompts may agree past the text that all of their kind share


class NotFinite(CheckpointError):
    """The error for activations or logits that hold NaN or infinity."""

    def __init__(self) -> None:
        super().__init__(
            "The model's output is not finite, so nothing from this run was stored. The likely cause is a damaged "
            "weight file: download or convert the model again. If that does not help, a kernel may be at fault: try "
            "--kernels ops, and report it with the output of `ds4mlx doctor MODEL`."
        )


class Sequence:
    """Token ids, the images that the negative ones stand for, and the KV cache that has been computed for them.

    `tokens` may run ahead of the cache. Whatever needs the state at some length calls `prefill` first.
    """

    def __init__(self, runner: ModelRunner, cache: Cache) -> None:
        self.runner = runner
        self.cache = cache
        self.images: Images = {}  # replaced and never changed, so states may share it
        self.snapshots: list[Snapshot] = []  # by length, none past the cache's
        self.pending_prefill: LayerwisePrefill | None = None  # the part of a prefill that has not reached the cache yet
        self.landmarks: tuple[int, ...] = (0, 0)  # as in StateInfo
        self._checksum: mx.array | None = None  # of the latest prefill's activations, until it has been looked at

    @property
    def tokens(self) -> list[int]:
        return self.cache.tokens

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + sum(snapshot.nbytes for snapshot in self.snapshots)

    # Reusing state

    def reusable(self, prompt: Tokens) -> int:
        """How many of a prompt's tokens would need no prefill here. The last is always run, for its logits."""
        end = len(prompt) - 1
        shared = min(common_length(np.array(self.tokens, np.int32), prompt), end)
        if self.pending_prefill and (covered := self.pending_prefill.covered_within(shared, end)):
            return covered
        return self._resumable(shared, end)

    def adopt(self, prompt: Tokens, turn: int = 0, shared: int = 0) -> list[int]:
        """Make `prompt` the tokens, and keep the state that serves it. Returns where to leave snapshots.

        That is where later prompts are likely to depart from this one: at `turn`, the start of its last message, and
        where it departs from an earlier prompt, with which it has `shared` tokens in common.
        """
        common = common_length(np.array(self.tokens, np.int32), prompt)
        self.rewind(common)
        self.tokens.extend(prompt[common:].tolist())
        shared = max(shared, common)
        if self.reusable(prompt) + _WORTH_A_SNAPSHOT <= shared < len(prompt) - 1:
            return [turn, shared - _CHANCE_MATCH, shared]
        return [turn]

    def rewind(self, length: int) -> None:
        """Forget the tokens from `length` on, and fall back to the nearest state."""
        self.seek(length, math.inf)
        del self.tokens[length:]
        self.images = {start: image for start, image in self.images.items() if start < length}
        self.landmarks = tuple(min(landmark, length) for landmark in self.landmarks)
        if self.cache.capacity > 4 * length:
            self.cache.set_tables([table.data for table in self.cache.tables], length)

    def seek(self, length: int, end: float) -> None:
        """Fall back to the longest state of the first `length` tokens that serves a prefill which goes on to `end`."""
        cache = self.cache
        target = self._resumable(length, end)
        if self.pending_prefill and not (
            target == self.pending_prefill.start and self.pending_prefill.truncate(length, end)
        ):
            self.pending_prefill = None
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= target]
        if self._can_move(length, end):
            if target < cache.length:
                cache.set_length(target)
        elif target:
            cache.restore(self.snapshots[-1])
        else:
            cache.clear()

    def export_state(self) -> SequenceState:
        """The sequence as a value, less any pending prefill. No array is copied until one of the two is written."""
        cache = self.cache
        mx.eval(cache.arrays)
        snapshots = [snapshot for snapshot in self.snapshots if snapshot.length < cache.length]
        snapshots += [cache.snapshot()] if cache.length else []
        marks = tuple((snapshot.length, snapshot.horizon) for snapshot in snapshots)
        info = StateInfo(np.array(self.tokens, np.int32), marks, cache.min_length, self.landmarks)
        return SequenceState(info, tuple(snapshots), self.shared_tables(), self.images)

    def shared_tables(self) -> tuple[mx.array, ...]:
        """The compressed caches' arrays, copied on write."""
        return tuple(copy.copy(table.data) for table in self.cache.tables)

    def load_state(self, state: SequenceState) -> None:
        """Take on a state. Whatever comes from a fork, a file or the prefix cache comes in here."""
        cache = self.cache
        self.snapshots = []
        self.pending_prefill = None
        self.landmarks = state.info.landmarks
        cache.clear()
        self.tokens[:] = state.info.tokens.tolist()
        self.images = state.images
        if state.snapshots:
            cache.set_tables(state.tables, state.snapshots[-1].length)
            cache.restore(state.snapshots[-1])
            cache.min_length = state.info.min_length
            self.snapshots = list(state.snapshots)

    def take_over(self, other: Sequence) -> None:
        """Take on all of `other`, its pending prefill too. That is bound to its cache, so `other` gets a copy."""
        state = other.export_state()
        self.cache, other.cache = other.cache, self.cache
        self.snapshots = other.snapshots
        self.pending_prefill = other.pending_prefill
        self.landmarks = other.landmarks
        self.images = other.images
        other.load_state(state)

    def discard_state(self) -> None:
        """Keep only the tokens. A failure of the GPU may have spoilt any of the arrays."""
        self.snapshots = []
        self.pending_prefill = None
        self._checksum = None
        self.cache.reset()

    # Prefill

    def prefill(self, end: int, boundaries: Iterable[int] = (0,)) -> Generator[int, None, None]:
        """Make the state whole at `end`, by the cheapest exact route, and yield the length covered after each layer.

        The first length yielded needed no work. Whole snapshots are left at the `boundaries` on the way, and at `end`.
        """
        self.seek(end, end)
        turn, *shared = boundaries
        self.landmarks = (turn, end, *shared)
        cache = self.cache
        pending = self.pending_prefill
        yield pending.covered if pending else cache.length
        start, horizon = (pending.end, pending.chunks[-1].horizon or 0) if pending else (cache.length, cache.horizon)
        marks = sorted({mark for mark in self.landmarks if max(start + 1, horizon, MAX_DECODE_TOKENS) <= mark < end})
        chunks = [chunk for a, b in pairwise([start, *marks, end]) for chunk in self._chunks(a, b, b)]
        for layerwise in self._layerwise_prefills(chunks, pending):
            self.pending_prefill = layerwise
            for _ in layerwise.run():
                yield layerwise.covered
            self._commit_prefill(layerwise)
        self.mark()

    @property
    def mid_layer(self) -> bool:
        """Whether a prefill has taken only some of its chunks through a layer."""
        return self.pending_prefill is not None and self.pending_prefill.mid_layer

    def leaves_room_for(self, tokens: int) -> bool:
        """Whether the memory planned for prefill holds this one's pending prefill beside another of `tokens`."""
        held = self.pending_prefill.end - self.pending_prefill.start if self.pending_prefill else 0
        return tokens <= self.runner.chunk or held + tokens <= self.runner.layerwise

    def check_finite(self) -> None:
        """Raise NotFinite if what has been prefilled since the last call is not finite."""
        checksum = self._checksum
        self._checksum = None
        if checksum is not None and not math.isfinite(checksum.item()):  # type: ignore[arg-type]
            raise NotFinite

    def logits(self, start: int) -> Generator[object, None, mx.array]:
        """Run the tokens from `start` on through every layer, and return their logits: float32 [tokens, vocab]."""
        yield from self.prefill(start)
        if len(self.tokens) - start > MAX_DECODE_TOKENS or min(self.tokens[start:]) < 0:  # a step takes only text
            return (yield from self._outputs(self.runner.model.logits, len(self.tokens)))
        self.check_finite()
        logits = self.runner.step([Segment(self.cache, self.tokens[start:])])
        self._checksum = logits.max()
        mx.eval(logits, self._checksum, self.cache.arrays)
        self.check_finite()
        self.cache.set_length(len(self.tokens))
        return logits

    def last_logits(self, start: int) -> Generator[object, None, mx.array]:
        """Run the tokens from `start` on by the cheapest exact route, and return the last one's logits: [vocab]."""
        logits = (yield from self.logits(len(self.tokens) - 1)).squeeze(0)
        mx.eval(logits)
        return logits

    def hidden_states(self, start: int) -> Generator[object, None, mx.array]:
        """Run the tokens from `start` on through every layer, and return what the head reads: [tokens, hidden]."""
        yield from self.prefill(start)
        return (yield from self._outputs(self.runner.model.hidden_states, len(self.tokens)))

    def scores(self, start: int, alternatives: int = 0) -> Generator[int, None, mx.array]:
        """The `score` of each token from `start` on, which is at least 1. The last token stays ahead of the cache."""
        model = self.runner.model

        def output(state: ForwardState) -> mx.array:
            span = state.batch.spans[0]
            following = self.tokens[span.start + 1 : span.end + 1]
            return score_hidden_states(model.head, model.hidden_states(state), following, alternatives)

        yield from self.prefill(start - 1)
        if start == len(self.tokens):
            return mx.array(np.zeros((0, 1 + alternatives, 2), np.float32))
        return (yield from self._outputs(output, len(self.tokens) - 1))

    def logprobs(self, start: int) -> Generator[object, None, mx.array]:
        """The log probability of each token from `start` on: [tokens]. The sequence's first is given, and so has 0."""
        scores = yield from self.scores(max(start, 1))
        logprobs = mx.pad(scores[:, 0, 1], (0 if start else 1, 0))
        mx.eval(logprobs)
        return logprobs

    # Decoding

    def commit(self, tokens: list[int]) -> None:
        """Append a step's new tokens. The rejected drafts' rows stay past the length: that is all of rollback."""
        self.tokens.extend(tokens)
        self.cache.set_length(len(self.tokens) - 1)
        if self.cache.length % SNAPSHOT_INTERVAL == 0:
            self.mark()

    def finish(self, length: int, slack: int) -> None:
        """End a generation with its first `length` tokens, in a state that can be moved back by just `slack`.

        That state depends neither on drafts nor on how far the engine ran ahead, so nor do later prompts' chunks.
        """
        mx.eval(self.cache.arrays)
        self.seek(length - 1, math.inf)
        self.rewind(length)
        if self.cache.length == length - 1:
            self.cache.min_length = max(self.cache.min_length, self.landmarks[1], length - 1 - slack)
            self.mark()

    def mark(self) -> None:
        """Keep a snapshot of the state as it is."""
        if self.cache.length:
            self._keep([self.cache.snapshot()])

    def _resumable(self, length: int, end: float) -> int:
        if self._can_move(length, end):
            return min(length, self.cache.length)
        return max((s.length for s in self.snapshots if s.length <= length and s.horizon <= end), default=0)

    def _can_move(self, length: int, end: float) -> bool:
        cache = self.cache
        return cache.horizon <= end if length >= cache.length else length >= cache.min_length

    def _outputs(self, output: Callable[[ForwardState], mx.array], end: int) -> Generator[int, None, mx.array]:
        """Take the tokens from the cache's length to `end` through every layer, and join each chunk's `output`."""
        parts = []
        for layerwise in self._layerwise_prefills(self._chunks(self.cache.length, end, None), None):
            for _ in layerwise.run():
                yield layerwise.covered
            parts += [output(state) for state in layerwise.states]
            mx.eval(parts)
            self._commit_prefill(layerwise)
        outputs = mx.concatenate(parts)
        self._checksum = outputs.max()
        mx.eval(outputs, self._checksum)
        self.check_finite()
        return outputs

    def _chunks(self, start: int, end: int, horizon: int | None) -> list[Chunk]:
        size = self.runner.chunk
        return [Chunk(first, min(first + size, end), horizon) for first in range(start, end, size)]

    def _layerwise_prefills(
        self, chunks: list[Chunk], layerwise: LayerwisePrefill | None
    ) -> Iterator[LayerwisePrefill]:
        """`layerwise`, if there is one, then the chunks in groups, each made in time to read its Engram rows ahead."""
        groups: list[list[Chunk]] = []
        for chunk in chunks:
            if groups and chunk.end - groups[-1][0].start <= self.runner.layerwise:
                groups[-1].append(chunk)
            else:
                groups.append([chunk])
        if chunks:
            self.cache.reserve(chunks[-1].end + MAX_DECODE_TOKENS)
        for group in groups:
            following = LayerwisePrefill(self.runner, self.cache, group, self.images)
            if layerwise:
                layerwise.following = following
                yield layerwise
            layerwise = following
        if layerwise:
            layerwise.following = None
            yield layerwise
            mx.clear_cache()  # a chunk's scratch is gigabytes, which MLX would keep for the next

    def _commit_prefill(self, layerwise: LayerwisePrefill) -> None:
        self.pending_prefill = None
        self._checksum = layerwise.checksum() + (0 if self._checksum is None else self._checksum)
        mx.eval(self._checksum)
        self._keep(layerwise.commit())

    def _keep(self, new: list[Snapshot]) -> None:
        kept = [snapshot for snapshot in self.snapshots if snapshot.length < new[0].length] + new
        self.snapshots = thinned(kept, SNAPSHOT_BYTES // new[0].nbytes, self.landmarks)
