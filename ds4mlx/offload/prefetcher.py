"""Tells the expert caches about the work ahead, so that reads start before their experts are needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.layers.moe import MoE, Router
from ds4mlx.offload.experts import StreamedExperts


class StreamedLayer(NamedTuple):
    """A layer's router and its streamed experts. It is the `Lookahead` of the layer before it."""

    router: Router
    experts: StreamedExperts

    def predict(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Run the router early, on the MoE input of the layer before."""
        prediction = self.router(x, None)
        mx.async_eval(prediction)
        return prediction

    def prefetch(self, chosen: mx.array, weights: mx.array) -> None:
        likeliest_first = np.array(chosen).ravel()[np.argsort(-np.array(weights).ravel())]
        self.experts.cache.guess(key for key in self.experts.keys_of(likeliest_first.tolist()) if key >= 0)


class ExpertPrefetcher:
    """The runner's link to the expert caches of the backbone's layers. With resident experts it does nothing."""

    def __init__(self, layers: Iterable[MoE]) -> None:
        self._layers = [
            StreamedLayer(moe.gate, moe.experts) for moe in layers if isinstance(moe.experts, StreamedExperts)
        ]
        self._caches = {layer.experts.cache for layer in self._layers}
        for layer, following in pairwise(self._layers):
            if following.router.tid2eid is None:
                layer.experts.lookahead = following

    def begin_step(self, ids: Sequence[int] = ()) -> None:
        """End any prefill, and start reading the experts that hash routing gives these token ids."""
        for cache in self._caches:
            if cache.prefilling:
                cache.rest()
        for router, experts in self._layers:
            if ids and router.tid2eid is not None:
                experts.cache.prefetch(set(experts.keys_of(router.tid2eid[list(ids)].ravel().tolist())) - {-1})

    def expect(self, layer: int, tokens: int) -> None:
        """Prefill will soon take this many tokens through a layer."""
        if layer < len(self._layers):
            router, experts = self._layers[layer]
            experts.cache.expect(experts.expert_keys, tokens * router.k * len(experts.held) // router.count)
