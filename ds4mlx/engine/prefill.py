"""Prefill: some chunks of a prompt going through the layers together, one layer at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.cache.state import Cache, LayerCache, Snapshot
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.layers.batch import Batch


class Chunk(NamedTuple):
    """The tokens of a prompt that one forward pass takes, by position."""

    start: int
    end: int
    horizon: int | None  # the next length at which the state must be whole; None keeps every token in every layer

    def kept(self, reach: float) -> int:
        """How many of its tokens a layer must output, if it must output the `reach` before the horizon."""
        first = -math.inf if self.horizon is None else self.horizon - reach
        return int(max(0, self.end - max(self.start, first)))


class LayerwisePrefill:
    """A prefill that takes all of its chunks through one layer before it starts on the next.

    With resident experts it has one chunk. With streamed ones it has many, which share one reading of each layer's
    experts. It works on copies of the layers' ring buffers, and changes the cache only in `commit`. So it may be
    dropped at any point, or interrupted and run again from where it was.
    """

    def __init__(self, runner: ModelRunner, cache: Cache, chunks: list[Chunk]) -> None:
        self.runner = runner
        self.cache = cache
        self.chunks = chunks
        self.start = chunks[0].start
        self.end = chunks[-1].end
        spans = [runner.model.span(cache.tokens, cache.tokens[start:end], start) for start, end, _ in chunks]
        self.states = [runner.model.begin(Batch([span])) for span in spans]
        self.following: LayerwisePrefill | None = None  # whose Engram rows to read ahead
        self._after: list[list[LayerCache]] = [[] for _ in chunks]  # each layer's cache as each chunk left it
        self._work = [sum(chunk.kept(reach) for chunk in chunks) for reach in runner.reach]
        mx.eval([state.streams for state in self.states])

    @property
    def covered(self) -> int:
        """The length that the work done so far amounts to."""
        layers = len(self._after[-1])
        return self.start + (self.end - self.start) * sum(self._work[:layers]) // (sum(self._work) + 1)

    def run(self) -> Iterator[None]:
        """Yields after each layer of each chunk, with nothing left unevaluated."""
        for layer in self.runner.model.engrams:
            if layer >= len(self._after[0]):
                self.runner.model.prefetch(layer, self.states[0])
        prefetcher = self.runner.prefetcher
        rows = [[chunk.kept(reach) for chunk in self.chunks] for reach in self.runner.reach]
        with prefetcher.prefill(rows) as prefill:
            for layer in range(len(self._after[-1]), self.runner.depth + 1):
                for index, after in enumerate(self._after):
                    if len(after) <= layer:
                        with prefetcher.chunk(prefill, layer, index, self.states[index].batch.ids):
                            self._advance(layer, index)
                        yield

    def commit(self) -> list[Snapshot]:
        """Bring the cache to the last chunk's end. Returns the state at the end of each chunk."""
        snapshots = [
            Snapshot.of(after, end, end if horizon is None else min(horizon, end + self.runner.tail))
            for after, (_, end, horizon) in zip(self._after, self.chunks, strict=True)
        ]
        self.cache.restore(snapshots[-1])
        return snapshots

    def _advance(self, layer: int, index: int) -> None:
        """One layer of one chunk or, past the last layer, the drafter's context. It happens whole or not at all."""
        runner = self.runner
        state = self.states[index].copy()
        before = self._after[index - 1] if index else self.cache.layers
        caches = [cache.branch() for cache in before[layer : layer + 1 if layer < runner.depth else None]]
        if layer == runner.depth:
            runner.observe_chunk(state, caches)
        elif len(state.batch):
            upcoming = [*self.states[index + 1 :], *(self.following.states if self.following else ())]
            for ahead in state, *upcoming[:1]:
                runner.model.prefetch(layer, ahead)
            runner.model.advance(layer, state, caches, self.chunks[index].kept(runner.reach[layer]))
        stored = [cache.arrays for cache in caches]
        (shared,) = state.shared
        mx.eval(state.streams, shared.topk_indices, shared.candidates, state.taps, stored)
        self.states[index] = state
        self._after[index] += caches
