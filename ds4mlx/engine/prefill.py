"""Prefill: some chunks of a prompt going through the layers together, one layer at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain, takewhile
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.engine.runner import ModelRunner
from ds4mlx.images.processor import Images
from ds4mlx.kv_cache.state import Cache, LayerCache, Snapshot
from ds4mlx.layers.batch import Batch
from ds4mlx.layers.hyper import Streams
from ds4mlx.models.block import ForwardState
from ds4mlx.offload.model import PromptExperts


class Chunk(NamedTuple):
    """The tokens of a prompt that one forward pass takes, by position.

    The upper layers attend only to a sliding window, so they skip all tokens but the last few before `whole_at`.
    """

    start: int
    end: int
    whole_at: int | None  # the next length at which every layer's KV cache must be complete; None skips no token

    def kept(self, reach: float) -> int:
        """How many of its tokens a layer must output, if that layer needs the last `reach` before `whole_at`."""
        first = -math.inf if self.whole_at is None else self.whole_at - reach
        return int(max(0, self.end - max(self.start, first)))


class LayerwisePrefill:
    """A prefill that takes all of its chunks through one layer before it starts on the next.

    With resident experts it has one chunk. With streamed ones it has many, which share one reading of each layer's
    experts. It works on copies of the layers' ring buffers, and changes the cache only in `commit`. So it may be
    dropped at any point, or interrupted and run again from where it was.
    """

    def __init__(self, runner: ModelRunner, cache: Cache, chunks: list[Chunk], images: Images) -> None:
        self.runner = runner
        self.cache = cache
        self.chunks = chunks
        self.start = chunks[0].start
        if runner.streamed:
            runner.streamed.make_room(self.start, self.end)
        spans = [runner.model.span(cache.tokens, cache.tokens[start:end], start) for start, end, _ in chunks]
        self.states = [runner.model.begin(Batch([span])) for span in spans]
        self.following: LayerwisePrefill | None = None  # whose Engram rows to read ahead
        self._images = images
        self._embedded = 0  # how many chunks have their images' embeddings
        self._after: list[list[LayerCache]] = [[] for _ in chunks]  # each layer's cache as each chunk left it
        self._dropped: list[list[mx.array]] = [[] for _ in chunks]  # for `checksum`, of the tokens that a layer skipped
        mx.eval([state.streams for state in self.states])

    @property
    def end(self) -> int:
        return self.chunks[-1].end

    @property
    def covered(self) -> int:
        """Its progress as a length: the share of its layers' work that is done, spread over its tokens."""
        return self._covered(len(self.chunks))

    @property
    def mid_layer(self) -> bool:
        """Whether only some of its chunks have been through the layer that it is at."""
        return len(self._after[0]) != len(self._after[-1])

    def leaves_room_for(self, tokens: int) -> bool:
        """Whether the memory planned for prefill holds this one beside another of `tokens`."""
        return tokens <= self.runner.chunk or self.end - self.start + tokens <= self.runner.layerwise

    def covered_within(self, length: int, end: float) -> int:
        """What `covered` would be after `truncate`, or 0 if nothing would be left."""
        count = self._usable(length, end)
        return self._covered(count) if count else 0

    def truncate(self, length: int, end: float) -> bool:
        """Keep the chunks within the first `length` tokens that serve a prefill to `end`. False if there are none."""
        count = self._usable(length, end)
        if count:
            self.chunks = [chunk._replace(whole_at=self._min_prompt_length(chunk)) for chunk in self.chunks[:count]]
            del self.states[count:], self._after[count:], self._dropped[count:]
            self.following = None
        return count > 0

    def outputs(self, output: Callable[[ForwardState], mx.array]) -> list[mx.array]:
        """`output`, such as the logits, of each chunk once it has been through every layer."""
        with self.runner.model.ops.prefill():
            return [output(state) for state in self.states]

    def checksum(self) -> mx.array:
        """A lazy scalar that is finite only if each token's last activations were."""
        last = [_sum(state.streams, len(state.batch)) for state in self.states if len(state.batch)]
        return mx.stack([*last, *chain.from_iterable(self._dropped)]).sum()

    def run(self) -> Iterator[None]:
        """Yields after each block of the vision model and each layer of each chunk, with nothing left unevaluated."""
        streamed = self.runner.streamed
        with streamed.prompt(self.start, self.end, self._kept(self.chunks)) if streamed else nullcontext() as experts:
            yield from self._embed_images()
            for layer in self.runner.model.engrams:
                if layer >= len(self._after[0]):
                    self.runner.model.prefetch(layer, self.states[0])
            for layer in range(len(self._after[-1]), self.runner.depth + 1):
                for index, after in enumerate(self._after):
                    if len(after) <= layer:
                        with self.runner.model.ops.prefill():
                            self._advance(layer, index, experts)
                        yield

    def commit(self) -> list[Snapshot]:
        """Bring the cache to the last chunk's end. Returns the state at the end of each chunk."""
        snapshots = [
            Snapshot.of(after, chunk.end, self._min_prompt_length(chunk))
            for after, chunk in zip(self._after, self.chunks, strict=True)
        ]
        self.cache.restore(snapshots[-1])
        return snapshots

    def _embed_images(self) -> Iterator[None]:
        for state in self.states[self._embedded :]:
            if state.batch.has_images:
                assert self.runner.image_encoder
                embeddings = yield from self.runner.image_encoder.embed(state.batch.spans[0], self._images)
                self.runner.model.add_images(state, embeddings)
                mx.eval(state.streams)
            self._embedded += 1

    def _min_prompt_length(self, chunk: Chunk) -> int:
        """The shortest prompt that the state at a chunk's end can serve."""
        return chunk.end if chunk.whole_at is None else min(chunk.whole_at, chunk.end + self.runner.tail)

    def _usable(self, length: int, end: float) -> int:
        def serves(chunk: Chunk) -> bool:
            return chunk.end <= length and self._min_prompt_length(chunk) <= end

        return len(list(takewhile(serves, self.chunks)))

    def _kept(self, chunks: list[Chunk]) -> list[list[int]]:
        """For each layer, how many of each chunk's tokens go through it."""
        return [[chunk.kept(reach) for chunk in chunks] for reach in self.runner.reach]

    def _covered(self, count: int) -> int:
        chunks = self.chunks[:count]
        work = [sum(tokens) for tokens in self._kept(chunks)]
        layers = len(self._after[count - 1])
        return self.start + (chunks[-1].end - self.start) * sum(work[:layers]) // (sum(work) + 1)

    def _advance(self, layer: int, index: int, streamed_experts: PromptExperts | None) -> None:
        """One layer of one chunk or, past the last layer, the drafter's context. It happens whole or not at all."""
        runner = self.runner
        state = self.states[index].copy()
        before = self._after[index - 1] if index else self.cache.layers
        caches = [cache.branch() for cache in before[layer : layer + 1 if layer < runner.depth else None]]
        dropped = []
        if layer == runner.depth:
            runner.observe_chunk(state, caches)
        elif len(state.batch):
            upcoming = [*self.states[index + 1 :], *(self.following.states if self.following else ())]
            for ahead in state, *upcoming[:1]:
                runner.model.prefetch(layer, ahead)
            keep = self.chunks[index].kept(runner.reach[layer])
            if keep < len(state.batch):
                dropped.append(_sum(state.streams, len(state.batch) - keep))
            if streamed_experts is None:
                runner.model.advance(layer, state, caches, keep)
            elif routing := runner.model.route(layer, state, caches, keep):
                runner.model.merge(layer, state, streamed_experts(layer, index, state.batch, routing))
            # The drafter reads only a window of each tap. Whole, those of 32K tokens would take a gigabyte.
            window = len(self.cache.layers[-1].window.data)
            state.taps = [mx.contiguous(tap[-window:]) if len(tap) > window else tap for tap in state.taps]
        stored = [cache.arrays for cache in caches]
        (shared,) = state.shared
        mx.eval(state.streams, shared.topk_indices, shared.candidates, state.taps, stored, dropped)
        self.states[index] = state
        self._after[index] += caches
        self._dropped[index] += dropped


def _sum(streams: Streams, count: int) -> mx.array:
    """The sum of the first `count` tokens' streams and of the output that is still to be added to them."""
    total = streams.values[:count].sum().astype(mx.float32)
    return total if streams.y is None else total + streams.y[:count].sum()
