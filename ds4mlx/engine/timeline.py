"""One sequence: its cache, and the snapshots that let it go back without starting again."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import mlx.core as mx
import numpy as np

from ds4mlx.cache.frozen import Frozen, Outline, thinned
from ds4mlx.cache.state import Cache, Snapshot
from ds4mlx.config import STEP_ROWS
from ds4mlx.engine.runner import Runner
from ds4mlx.engine.sweep import Chunk, Sweep

SNAPSHOT_BYTES = 256 << 20
"""What one timeline's snapshots may take: some 75 of V4.1-Flash's."""


class Timeline:
    """`tokens` may run ahead of the cache. Whatever needs the state at some length calls `prefill` first."""

    def __init__(self, runner: Runner, cache: Cache) -> None:
        self.runner, self.cache = runner, cache
        self.snapshots: list[Snapshot] = []  # by length, none past the cache's
        self.paused: Sweep | None = None  # the part of a cancelled prefill that had not reached the cache
        self.landmarks = (0, 0)  # as in Outline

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

    def freeze(self) -> Frozen:
        """The timeline as a value, less any paused sweep. No array is copied until one of the two is written."""
        cache = self.cache
        mx.eval(cache.arrays)
        snapshots = [snapshot for snapshot in self.snapshots if snapshot.length < cache.length]
        snapshots += [cache.snapshot()] if cache.length else []
        marks = tuple((snapshot.length, snapshot.horizon) for snapshot in snapshots)
        outline = Outline(np.array(self.tokens, np.int32), marks, cache.floor, self.landmarks)
        return Frozen(outline, tuple(snapshots), tuple(copy.copy(table.data) for table in cache.tables))

    def thaw(self, frozen: Frozen) -> None:
        """Become a frozen timeline. Whatever comes from a fork, a file or the prefix store comes in here."""
        cache, outline = self.cache, frozen.outline
        self.snapshots, self.paused, self.landmarks = [], None, outline.landmarks
        cache.clear()
        self.tokens[:] = outline.tokens.tolist()
        if frozen.snapshots:
            cache.set_tables(frozen.tables, frozen.snapshots[-1].length)
            cache.restore(frozen.snapshots[-1])
            cache.floor, self.snapshots = outline.floor, list(frozen.snapshots)

    def take_over(self, other: Timeline) -> None:
        """Become `other`, paused sweep and all. A sweep is bound to its cache, so `other` is left with a copy."""
        frozen = other.freeze()
        self.cache, other.cache = other.cache, self.cache
        self.snapshots, self.paused, self.landmarks = other.snapshots, other.paused, other.landmarks
        other.thaw(frozen)

    def resumable(self, length: int, end: float) -> int:
        """The longest state held of the first `length` tokens that can serve a prefill which goes on to `end`."""
        if self._can_move(length, end):
            return min(length, self.cache.length)
        return max((s.length for s in self.snapshots if s.length <= length and s.horizon <= end), default=0)

    def seek(self, length: int, end: float) -> None:
        """Fall back to the state that `resumable` finds."""
        cache, target = self.cache, self.resumable(length, end)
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

    def prefill(self, end: int, turn: int = 0) -> Iterator[int]:
        """Make the state whole at `end`, by the cheapest exact route, and yield the length covered as it grows.

        The first length yielded needed no work. A whole snapshot is left at `end`, and at `turn` if that is on the way.
        """
        self.seek(end, end)
        self.landmarks = (turn, end)
        cache, paused = self.cache, self.paused
        if paused and not (paused.end <= end and (paused.chunks[-1].horizon or 0) <= end):
            paused = None
        yield paused.covered if paused else cache.length
        start, horizon = (paused.end, paused.chunks[-1].horizon or 0) if paused else (cache.length, cache.horizon)
        marks = [turn, end] if max(start + 1, horizon, STEP_ROWS) <= turn < end else [end]
        chunks = [chunk for a, b in pairwise([start, *marks]) for chunk in self._chunks(a, b, b)]
        for sweep in self._sweeps(chunks, paused):
            self.paused = sweep
            for _ in sweep.run():
                yield sweep.covered
            self._commit(sweep)
        self.mark()

    def logits(self) -> mx.array:
        """Run the tokens that are ahead of a whole state through every layer: float32 [tokens, vocab], evaluated."""
        cache, parts = self.cache, []
        if len(self.tokens) - cache.length <= STEP_ROWS:
            logits = self.step(self.tokens[cache.length :])
            mx.eval(logits, cache.arrays)
            cache.move(len(self.tokens))
            return logits
        for sweep in self._sweeps(self._chunks(cache.length, len(self.tokens), None), None):
            for _ in sweep.run():
                pass
            parts += [self.runner.model.logits(flow) for flow in sweep.flows]
            mx.eval(parts)
            self._commit(sweep)
        logits = mx.concatenate(parts)
        mx.eval(logits)
        return logits

    def step(self, ids: Sequence[int]) -> mx.array:
        """As `Runner.step`."""
        self.paused = None
        return self.runner.step(self.cache, ids)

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

    def _sweeps(self, chunks: list[Chunk], sweep: Sweep | None) -> Iterator[Sweep]:
        """`sweep`, if there is one, then the chunks as sweeps, each made in time to have its Engram rows read ahead."""
        groups: list[list[Chunk]] = []
        for chunk in chunks:
            if groups and chunk.end - groups[-1][0].start <= self.runner.sweep:
                groups[-1].append(chunk)
            else:
                groups.append([chunk])
        if chunks:
            self.cache.reserve(chunks[-1].end + STEP_ROWS)
        for group in groups:
            following = Sweep(self.runner, self.cache, group)
            if sweep:
                sweep.following = following
                yield sweep
            sweep = following
        if sweep:
            sweep.following = None
            yield sweep
            mx.clear_cache()  # a chunk's scratch is gigabytes, which MLX would keep for the next

    def _commit(self, sweep: Sweep) -> None:
        self.paused = None
        self._keep(sweep.commit())

    def _keep(self, new: list[Snapshot]) -> None:
        kept = [snapshot for snapshot in self.snapshots if snapshot.length < new[0].length] + new
        self.snapshots = thinned(kept, SNAPSHOT_BYTES // new[0].nbytes, self.landmarks)
