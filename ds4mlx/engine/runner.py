"""The model runner: decode steps and drafts of the backbone and the drafter, over sequences' KV caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.dspark.drafter import Draft, Drafter
from ds4mlx.engine.image_encoder import ImageEncoder
from ds4mlx.kv_cache.state import Cache, LayerCache
from ds4mlx.layers.batch import Batch, Span
from ds4mlx.layers.context import BuildContext
from ds4mlx.models.block import ForwardState
from ds4mlx.models.model import Model, reach
from ds4mlx.offload.model import StreamedModel


def chunk_rows(gpu: bool) -> int:
    """The tokens in a prefill chunk. A GPU reads nearly every expert for each chunk, so its chunks are large."""
    return 4096 if gpu else 512


class Segment(NamedTuple):
    """One sequence's part of a decode step: the tokens to run at the end of its cache."""

    cache: Cache
    ids: Sequence[int]


class ModelRunner:
    """The backbone and its drafter, with the sizes in which prefill feeds them. It holds no sequence's state."""

    def __init__(
        self,
        ctx: BuildContext,
        token_classes: NDArray[np.integer] | None,
        layerwise: int = 0,
        chunk: int | None = None,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """`layerwise` tokens, or else one chunk, go through the layers together in prefill."""
        config = ctx.config
        self.config = config
        self.model = Model(ctx, token_classes)
        self.drafter = Drafter(ctx, config.draft, self.model.head.matrix) if config.draft else None
        self.image_encoder = image_encoder
        self.depth = len(config.layers)
        self.reach = reach(config)  # for each layer, how many of a prompt's last tokens it must output
        self.tail = int(max(tokens for tokens in self.reach if tokens < math.inf))  # of the layers that skip tokens
        self.chunk = chunk or chunk_rows(mx.default_device() == mx.gpu)
        self._layerwise = layerwise
        self.blocks = [*self.model.layers, *(self.drafter.stages if self.drafter is not None else ())]
        self.streamed = StreamedModel(self.model) if ctx.streamed_experts else None

    @property
    def layerwise(self) -> int:
        """How many tokens go through the layers together in prefill."""
        return max(self._layerwise, self.chunk)

    def new_cache(self, context: int) -> Cache:
        """An empty KV cache for one sequence of up to `context` tokens: the backbone's layers, then the drafter's."""
        return Cache([block.attn.new_cache() for block in self.blocks], context)

    def step(self, segments: Sequence[Segment]) -> mx.array:
        """One decode step over 1 to 8 tokens in all: their lazy logits in order, float32 [tokens, vocab].

        A token's logits and KV rows have the same bits whatever else is in the step. The rows are written past each
        cache's length, and `Cache.set_length` keeps them.
        """
        _check(segments)
        caches = [segment.cache for segment in segments]
        batch = Batch([self.model.span(cache.tokens, ids, cache.length) for cache, ids in segments])
        for cache, ids in segments:
            cache.begin_step(len(ids))
        logits, state = self.streamed(batch, caches) if self.streamed else self.model(batch, caches)
        if self.drafter is not None:
            self.drafter.observe(state.taps, batch, [cache.layers[self.depth :] for cache in caches])
        return logits

    def draft(self, cache: Cache, noise: mx.array | None = None) -> Draft:
        """The drafter's lazy block after the first token that the cache has not run."""
        assert self.drafter is not None
        return self.drafter(self.model, cache.tokens[cache.length], cache.length, cache.layers[self.depth :], noise)

    def observe_chunk(self, state: ForwardState, caches: list[LayerCache]) -> None:
        """Give the drafter the end of a prefill chunk as context, if the chunk reached the backbone's last tap."""
        if self.drafter is not None and len(state.taps) == len(self.drafter.spec.taps):
            count = min(len(caches[0].window.data), *map(len, state.taps))
            end = state.batch.spans[0].end
            span = Span([self.drafter.spec.noise_token_id] * count, end - count)  # only its positions matter
            self.drafter.observe([tap[-count:] for tap in state.taps], Batch([span]), [caches])


def _check(segments: Sequence[Segment]) -> None:
    counts = [len(segment.ids) for segment in segments]
    if not counts or 0 in counts or sum(counts) > MAX_DECODE_TOKENS:
        raise ValueError(f"A step takes 1 to {MAX_DECODE_TOKENS} tokens, some from each segment, not {counts}.")
    if len({id(segment.cache) for segment in segments}) < len(segments):
        raise ValueError("Two segments of a step have the same cache.")
