"""The backbone and the drafter as one stack of stages over a cache."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.cache.state import Cache, LayerCache
from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.dspark.drafter import Draft, Drafter
from ds4mlx.engine.prefetcher import ExpertPrefetcher
from ds4mlx.layers.linear import BuildContext
from ds4mlx.models.block import ForwardState
from ds4mlx.models.model import Model, reach

_GATHER_ROWS = 32768  # above this, sorted gather_qmm has overflowed on some GPUs
_LAYERS_PER_FLUSH = 4


def chunk_rows(config: Config, gpu: bool) -> int:
    """A GPU reads nearly every expert for each chunk of a prompt, so its chunks are large. A CPU gains nothing."""
    return min(4096 if gpu else 512, _GATHER_ROWS // config.layers[0].experts_per_token)


class ModelRunner:
    def __init__(
        self, ctx: BuildContext, token_classes: NDArray[np.integer] | None, layerwise: int = 0, chunk: int | None = None
    ) -> None:
        """`layerwise` positions, or else one chunk, go through the layers together in prefill."""
        self.config = config = ctx.config
        self.model = Model(ctx, token_classes)
        self.drafter = Drafter(ctx, config.draft) if config.draft else None
        self.depth = len(config.layers)
        self.reach = reach(config)
        self.tail = int(max(positions for positions in self.reach if positions < math.inf))
        self.chunk = chunk or chunk_rows(config, mx.default_device() == mx.gpu)
        self.layerwise = max(layerwise, self.chunk)
        self.blocks = [*self.model.layers, *(self.drafter.stages if self.drafter is not None else ())]
        self.prefetcher = ExpertPrefetcher(self.model.layers)

    def new_cache(self, context: int) -> Cache:
        return Cache([block.attn.new_cache() for block in self.blocks], context)

    def step(self, cache: Cache, ids: Sequence[int]) -> mx.array:
        """The lazy logits of 1 to 8 tokens. Their rows are written past the cache's length: `cache.move` keeps them."""
        model = self.model
        rows = len(ids)
        cache.begin_step(rows)
        self.prefetcher.begin_step(ids)
        state = model.begin(cache.tokens, ids, cache.length)
        for layer in model.engrams:
            model.prefetch(layer, state)
        for layer, layer_cache in enumerate(cache.layers[: self.depth]):
            # Hand over what is built, so that the GPU works while Python builds more or waits for Engram's rows.
            if layer and (layer % _LAYERS_PER_FLUSH == 0 or layer in state.engram_rows):
                mx.async_eval(state.streams)
            model.advance(layer, state, layer_cache, rows)
        self.observe(state, cache.layers[self.depth :])
        return model.logits(state)

    def warm_up(self) -> Iterator[int]:
        """Take a step of each length, and yield it. Kernels are built, checked and tuned when they are first met."""
        cache = self.new_cache(MAX_DECODE_TOKENS**2)
        for rows in range(MAX_DECODE_TOKENS, 0, -1):
            cache.tokens += (ids := [(cache.length + row) % self.config.vocab_size for row in range(rows)])
            mx.eval(self.step(cache, ids), cache.arrays)
            cache.move(len(cache.tokens))
            yield rows
        if self.drafter is not None:
            cache.tokens.append(0)
            mx.eval(self.draft(cache))

    def observe(self, state: ForwardState, caches: list[LayerCache]) -> None:
        """Give the drafter its context for a flow that has been through the backbone, if it reached the last tap."""
        if self.drafter is not None and len(state.taps) == len(self.drafter.spec.taps):
            rows = min(len(caches[0].window.data), *map(len, state.taps))
            self.drafter.observe([tap[-rows:] for tap in state.taps], state.span.end, caches)

    def draft(self, cache: Cache, noise: mx.array | None = None) -> Draft:
        """The drafter's lazy guess at what follows the first token that the cache has not run."""
        assert self.drafter is not None
        self.prefetcher.begin_step()
        return self.drafter(self.model, cache.tokens[cache.length], cache.length, cache.layers[self.depth :], noise)
