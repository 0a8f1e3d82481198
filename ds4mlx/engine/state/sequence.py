"""One sequence: its cache, and the snapshots that let it go back without starting again."""

from __future__ import annotations

import copy
import math
from collections import abc
from collections.abc import Iterator
from itertools import pairwise

import mlx.core as mx
import numpy as np

from ds4mlx.cache.sequence_state import SequenceState, StateInfo, thinned
from ds4mlx.cache.state import Cache, Snapshot
from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.engine.prefill import Chunk, LayerwisePrefill
from ds4mlx.engine.runner import ModelRunner, Segment

SNAPSHOT_BYTES = 256 << 20
"""What one sequence's snapshots may take: some 75 of V4.1-Flash's."""


class Sequence:
    """`tokens` may run ahead of the cache. Whatever needs the state at some length calls `prefill` first."""

    def __init__(self, runner: ModelRunner, cache: Cache) -> None:
        self.runner = runner
        self.cache = cache
        self.snapshots: list[Snapshot] = []  # by length, none past the cache's
        self.paused: LayerwisePrefill | None = None  # the part of a cancelled prefill that had not reached the cache
        self.landmarks = (0, 0)  # as in StateInfo

    @property
    def tokens(self) -> list[int]:
        return self.cache.tokens

    def rewind(self, length: int) -> None:
        """Forget the tokens from `length` on, and fall back to the nearest state."""
        self.seek(length, math.inf)
        del self.tokens[length:]
        self.landmarks = (min(self.landmarks[0], length), min(self.landmarks[1], length))
        if self.cache.capacity > 4 * length:
            self.cache.set_tables([table.data for table in self.cache.tables], length)

    def export_state(self) -> SequenceState:
        """The sequence as a value, less any paused sweep. No array is copied until one of the two is written."""
        cache = self.cache
        mx.eval(cache.arrays)
        snapshots = [snapshot for snapshot in self.snapshots if snapshot.length < cache.length]
        snapshots += [cache.snapshot()] if cache.length else []
        marks = tuple((snapshot.length, snapshot.horizon) for snapshot in snapshots)
        info = StateInfo(np.array(self.tokens, np.int32), marks, cache.floor, self.landmarks)
        return SequenceState(info, tuple(snapshots), tuple(copy.copy(table.data) for table in cache.tables))

    def load_state(self, state: SequenceState) -> None:
        """Become a frozen sequence. Whatever comes from a fork, a file or the prefix cache comes in here."""
        cache = self.cache
        info = state.info
        self.snapshots = []
        self.paused = None
        self.landmarks = info.landmarks
        cache.clear()
        self.tokens[:] = info.tokens.tolist()
        if state.snapshots:
            cache.set_tables(state.tables, state.snapshots[-1].length)
            cache.restore(state.snapshots[-1])
            cache.floor = info.floor
            self.snapshots = list(state.snapshots)

    def take_over(self, other: Sequence) -> None:
        """Become `other`, paused sweep and all. A sweep is bound to its cache, so `other` is left with a copy."""
        state = other.export_state()
        self.cache, other.cache = other.cache, self.cache
        self.snapshots = other.snapshots
        self.paused = other.paused
        self.landmarks = other.landmarks
        other.load_state(state)

    def resumable(self, length: int, end: float) -> int:
        """The longest state held of the first `length` tokens that can serve a prefill which goes on to `end`."""
        if self._can_move(length, end):
            return min(length, self.cache.length)
        return max((s.length for s in self.snapshots if s.length <= length and s.horizon <= end), default=0)

    def seek(self, length: int, end: float) -> None:
        """Fall back to the state that `resumable` finds."""
        cache = self.cache
        target = self.resumable(length, end)
        if self.paused and (target != self.paused.start or length < self.paused.end):
            self.paused = None
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= target]
        if self._can_move(length, end):
            if target < cache.length:
                cache.move(target)
        elif target:
            cache.restore(self.snapshots[-1])
        else:
            cache.clear()

    def prefill(self, end: int, boundary: int = 0) -> Iterator[int]:
        """Make the state whole at `end`, by the cheapest exact route, and yield the length covered as it grows.

        The first length yielded needed no work. Whole snapshots are left at `boundary`, if it is passed, and at `end`.
        """
        self.seek(end, end)
        self.landmarks = (boundary, end)
        cache = self.cache
        paused = self.paused
        if paused and not (paused.end <= end and (paused.chunks[-1].horizon or 0) <= end):
            paused = None
        yield paused.covered if paused else cache.length
        start, horizon = (paused.end, paused.chunks[-1].horizon or 0) if paused else (cache.length, cache.horizon)
        marks = [boundary, end] if max(start + 1, horizon, MAX_DECODE_TOKENS) <= boundary < end else [end]
        chunks = [chunk for a, b in pairwise([start, *marks]) for chunk in self._chunks(a, b, b)]
        for layerwise in self._layerwise_prefills(chunks, paused):
            self.paused = layerwise
            for _ in layerwise.run():
                yield layerwise.covered
            self._commit(layerwise)
        self.mark()

    def logits(self) -> mx.array:
        """Run the tokens that are ahead of a whole state through every layer: float32 [tokens, vocab], evaluated."""
        cache = self.cache
        parts = []
        if len(self.tokens) - cache.length <= MAX_DECODE_TOKENS:
            logits = self.step(self.tokens[cache.length :])
            mx.eval(logits, cache.arrays)
            cache.move(len(self.tokens))
            return logits
        for layerwise in self._layerwise_prefills(self._chunks(cache.length, len(self.tokens), None), None):
            for _ in layerwise.run():
                pass
            parts += [self.runner.model.logits(state) for state in layerwise.states]
            mx.eval(parts)
            self._commit(layerwise)
        logits = mx.concatenate(parts)
        mx.eval(logits)
        return logits

    def step(self, ids: abc.Sequence[int]) -> mx.array:
        """As `ModelRunner.step`."""
        self.paused = None
        return self.runner.step([Segment(self.cache, ids)])

    def mark(self) -> None:
        """Keep a snapshot of the state as it is."""
        if self.cache.length:
            self._keep([self.cache.snapshot()])

    def _can_move(self, length: int, end: float) -> bool:
        cache = self.cache
        return cache.horizon <= end if length >= cache.length else length >= cache.floor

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
            following = LayerwisePrefill(self.runner, self.cache, group)
            if layerwise:
                layerwise.following = following
                yield layerwise
            layerwise = following
        if layerwise:
            layerwise.following = None
            yield layerwise
            mx.clear_cache()  # a chunk's scratch is gigabytes, which MLX would keep for the next

    def _commit(self, layerwise: LayerwisePrefill) -> None:
        self.paused = None
        self._keep(layerwise.commit())

    def _keep(self, new: list[Snapshot]) -> None:
        kept = [snapshot for snapshot in self.snapshots if snapshot.length < new[0].length] + new
        self.snapshots = thinned(kept, SNAPSHOT_BYTES // new[0].nbytes, self.landmarks)
