"""The backbone and the drafter as one stack of stages over a cache."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.cache.state import Cache, LayerCache
from ds4mlx.config import STEP_ROWS, Config
from ds4mlx.dspark.drafter import Draft, Drafter
from ds4mlx.engine.foresight import Foresight
from ds4mlx.layers.linear import Parts
from ds4mlx.models.block import Flow
from ds4mlx.models.model import Model, reach

_GATHER_ROWS = 32768  # above this, sorted gather_qmm has overflowed on some GPUs
_LAYERS_PER_FLUSH = 4


def chunk_rows(config: Config, gpu: bool) -> int:
    """A GPU reads nearly every expert for each chunk of a prompt, so its chunks are large. A CPU gains nothing."""
    return min(4096 if gpu else 512, _GATHER_ROWS // config.layers[0].experts_per_token)


class Runner:
    def __init__(self, parts: Parts, token_classes: NDArray[np.integer] | None, sweep: int = 0) -> None:
        """`sweep` positions, or else one chunk, go through the layers together in prefill."""
        self.config = config = parts.config
        self.model = Model(parts, token_classes)
        self.drafter = Drafter(parts, config.draft) if config.draft else None
        self.depth = len(config.layers)
        self.reach = reach(config)
        self.tail = int(max(positions for positions in self.reach if positions < math.inf))
        self.chunk = chunk_rows(config, mx.default_device() == mx.gpu)
        self.sweep = max(sweep, self.chunk)
        self.blocks = [*self.model.layers, *(self.drafter.stages if self.drafter is not None else ())]
        self.foresight = Foresight(self.model.layers)

    def new_cache(self, context: int) -> Cache:
        return Cache([block.attn.new_cache() for block in self.blocks], context)

    def step(self, cache: Cache, ids: Sequence[int]) -> mx.array:
        """The lazy logits of 1 to 8 tokens. Their rows are written past the cache's length: `cache.move` keeps them."""
        model, rows = self.model, len(ids)
        cache.begin_step(rows)
        self.foresight.begin_step(ids)
        flow = model.begin(cache.tokens, ids, cache.length)
        for layer in model.engrams:
            model.prefetch(layer, flow)
        for layer, state in enumerate(cache.layers[: self.depth]):
            # Hand over what is built, so that the GPU works while Python builds more or waits for Engram's rows.
            if layer and (layer % _LAYERS_PER_FLUSH == 0 or layer in flow.engram_rows):
                mx.async_eval(flow.streams)
            model.advance(layer, flow, state, rows)
        self.observe(flow, cache.layers[self.depth :])
        return model.logits(flow)

    def rehearse(self) -> Iterator[int]:
        """Take a step of each length, and yield it. Kernels are built, checked and tuned when they are first met."""
        cache = self.new_cache(STEP_ROWS**2)
        for rows in range(STEP_ROWS, 0, -1):
            cache.tokens += (ids := [(cache.length + row) % self.config.vocab_size for row in range(rows)])
            mx.eval(self.step(cache, ids), cache.arrays)
            cache.move(len(cache.tokens))
            yield rows
        if self.drafter is not None:
            cache.tokens.append(0)
            mx.eval(self.draft(cache))

    def observe(self, flow: Flow, caches: list[LayerCache]) -> None:
        """Give the drafter its context for a flow that has been through the backbone, if it reached the last tap."""
        if self.drafter is not None and len(flow.taps) == len(self.drafter.spec.taps):
            rows = min(len(caches[0].window.data), *map(len, flow.taps))
            self.drafter.observe([tap[-rows:] for tap in flow.taps], flow.span.end, caches)

    def draft(self, cache: Cache, noise: mx.array | None = None) -> Draft:
        """The drafter's lazy guess at what follows the first token that the cache has not run."""
        assert self.drafter is not None
        self.foresight.begin_step()
        return self.drafter(self.model, cache.tokens[cache.length], cache.length, cache.layers[self.depth :], noise)
