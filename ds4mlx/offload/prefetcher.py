"""Tells the expert caches about the work ahead, so that reads start before their experts are needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.layers.batch import Batch
from ds4mlx.layers.moe import MoE, Router
from ds4mlx.metal.errors import to_numpy
from ds4mlx.offload.experts import PromptChunk, StreamedExperts
from ds4mlx.offload.staging import ActivePrefill


class StreamedLayer(NamedTuple):
    """A layer's router and its streamed experts. It is the `Lookahead` of the layer before it."""

    router: Router
    experts: StreamedExperts

    def predict(self, x: mx.array) -> Callable[[], None]:
        """Run the router early, on the MoE input of the layer before."""
        chunk = self.experts.chunk
        tokens = chunk.tokens if chunk else len(x)
        if not tokens:
            return lambda: None
        image_mask = chunk.image_mask[-tokens:] if chunk and chunk.image_mask is not None else None
        chosen, weights = self.router(x if tokens == len(x) else x[-tokens:], None, image_mask)
        mx.async_eval(chosen, weights)
        return partial(self._read_ahead, chosen, weights)

    def hashed_keys(self, ids: Sequence[int]) -> list[int]:
        """The experts of these tokens, if the layer routes by token id."""
        if self.router.tid2eid is None:
            return []
        keys = self.experts.keys_of(np.unique(self.router.tid2eid[list(ids)]))
        return [key for key in keys.tolist() if key >= 0]

    def _read_ahead(self, chosen: mx.array, weights: mx.array) -> None:
        """An expert is the likelier, the more weight the tokens give it in all."""
        totals = np.bincount(to_numpy(chosen).ravel(), to_numpy(weights).ravel())
        likeliest_first = np.argsort(-totals)[: np.count_nonzero(totals)]
        self.experts.read_ahead(key for key in self.experts.keys_of(likeliest_first).tolist() if key >= 0)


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

    def begin_step(self, ids: Sequence[int]) -> None:
        """Start reading the experts that hash routing gives a decode step's tokens."""
        for layer in self._layers:
            if keys := layer.hashed_keys(ids):
                layer.experts.cache.prefetch(keys)

    @contextmanager
    def prefill(self, tokens: Sequence[Sequence[int]]) -> Iterator[ActivePrefill]:
        """Around a prompt's way through the layers. `tokens` is as in `ActivePrefill`."""
        prefill = ActivePrefill(tokens)
        for cache in self._caches:
            cache.begin_prompt(sum(tokens[0]))
        try:
            yield prefill
        finally:  # only a flag, as the garbage collector may end a prefill on any thread
            prefill.finished = True

    @contextmanager
    def chunk(self, prefill: ActivePrefill, depth: int, number: int, batch: Batch) -> Iterator[None]:
        """Around the work of the layer at `depth` on one chunk, whose tokens are `batch`."""
        image_mask = batch.image_mask() if batch.has_images else None
        layers = self._layers[depth : depth + 2]
        try:
            for place, layer in enumerate(layers, depth):
                layer.experts.chunk = chunk = PromptChunk(prefill, place, number, image_mask)
                if chunk.tokens and (keys := layer.hashed_keys(batch.ids[-chunk.tokens :])):
                    layer.experts.read_ahead(keys)
            yield
        finally:
            for layer in layers:
                layer.experts.chunk = None
