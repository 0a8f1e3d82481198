"""Overlapped decoding: the next step's first layer runs while the host still reads this step's tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from ds4mlx.kv_cache.state import Cache
from ds4mlx.layers.batch import Batch, Span
from ds4mlx.layers.experts import ResidentExperts
from ds4mlx.layers.hyper import Streams
from ds4mlx.models.model import Model


def can_overlap(model: Model) -> bool:
    """Whether there is a GPU to keep busy, and the first layer needs neither the host, other ranks nor a table."""
    block = model.layers[0]
    needs_ids = 0 in model.engrams or block.ffn.gate.tid2eid is not None
    stateful = 0 in model.taps or block.attn.compressor is not None or len(model.layers) == 1
    needs_host = not isinstance(block.ffn.experts, ResidentExperts) or block.ffn.routing_hooks
    return mx.default_device() == mx.gpu and not (needs_ids or stateful or needs_host or block.all_reduce)


class FirstLayer:
    """The first layer of the step that follows if each cache keeps one more token and then runs its lazy `tokens`.

    It works on copies of the windows, so it may be dropped. It runs the step's own kernels, and changes no bit.
    """

    def __init__(self, model: Model, caches: Sequence[Cache], tokens: Sequence[mx.array]) -> None:
        self._tokens = tokens
        self._starts = [cache.length + 1 for cache in caches]
        self._windows = [cache.layers[0].window.data for cache in caches]
        self._after = [cache.layers[0].branch() for cache in caches]
        state = model.begin(Batch([Span([0], start) for start in self._starts]))
        ids = mx.minimum(mx.concatenate(list(tokens)), model.config.vocab_size - 1)  # past it means "not finite"
        state.streams = Streams.start(model.embed(ids), model.config.hc_mult)
        model.advance(0, state, self._after, len(caches))
        self._streams = state.streams
        mx.async_eval(self._streams)

    def adopt(self, batch: Batch, caches: Sequence[Cache]) -> Streams | None:
        """If this is the step that was expected, write the layer's rows to the caches and return its output.

        A window is still the same array unless its cache has been restored or reset since.
        """
        if [span.start for span in batch.spans] != self._starts:
            return None
        if any(cache.layers[0].window.data is not window for cache, window in zip(caches, self._windows, strict=True)):
            return None
        if batch.ids != [cast(list[int], token.tolist())[0] for token in self._tokens]:
            return None
        for cache, after in zip(caches, self._after, strict=True):
            cache.layers[0].window.data = after.window.data
        return self._streams
