"""The backbone: embedding, blocks and head."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import Config
from ds4mlx.kv_cache.state import Cache, LayerCache
from ds4mlx.layers.attention import SparseAttention
from ds4mlx.layers.batch import Batch, Span
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.engram import Engram, NgramHash
from ds4mlx.layers.experts import Routing
from ds4mlx.layers.hyper import StreamMean, Streams, make_collapse
from ds4mlx.layers.indexer import SharedKV
from ds4mlx.layers.linear import DiskEmbedding, Embedding, Linear, RMSNorm
from ds4mlx.layers.module import Module
from ds4mlx.models.block import Block, ForwardState
from ds4mlx.quant.rows import attention_formats

_LAYERS_PER_FLUSH = 4


class Model(Module):
    """The language model of either generation, without its drafter.

    A decode step calls it. Prefill takes the same steps itself, one layer at a time: `begin`, `advance` and `logits`.
    """

    def __init__(self, ctx: BuildContext, token_classes: NDArray[np.integer] | None) -> None:
        super().__init__(ctx.ops)
        config = ctx.config
        self.config = config
        self.embed = DiskEmbedding(ctx, "embed") if ctx.streamed_experts else Embedding(ctx, "embed")
        self.engrams: dict[int, Engram] = {}
        if config.engram:
            assert token_classes is not None
            for layer in config.engram.layer_ids:
                hash = NgramHash(config.engram, layer, token_classes)
                self.engrams[layer] = Engram(ctx.under(f"layers.{layer}.engram"), hash)
        self.taps = {depth: StreamMean(ctx.ops) for depth in config.draft.taps} if config.draft else {}
        compressed_format = attention_formats(config).compressed
        attend = {spec.ratio: SparseAttention(ctx, compressed_format) for spec in config.layers}
        self.layers = [Block(ctx.under(spec.name), spec, attend[spec.ratio]) for spec in config.layers]
        self.collapse = make_collapse(ctx)
        self.norm = RMSNorm(ctx, "norm")
        self.head = Linear(ctx, "head", dtype=mx.float32)

    def __call__(self, batch: Batch, caches: Sequence[Cache]) -> tuple[mx.array, ForwardState]:
        """The lazy logits of a batch, float32 [tokens, vocab], and its final state, which has the drafter's taps."""
        state = self.begin(batch)
        for layer in range(len(self.layers)):
            self.prefetch_next(layer, state)
            # Hand over what is built, so that the GPU works while Python builds more or waits for Engram's rows.
            if layer and (layer % _LAYERS_PER_FLUSH == 0 or layer in self.engrams):
                mx.async_eval(state.streams)
            self.advance(layer, state, [cache.layers[layer] for cache in caches], len(batch))
        return self.logits(state), state

    def span(self, tokens: Sequence[int], ids: Sequence[int], start: int) -> Span:
        """The span of `ids` at position `start` of a sequence that begins with `tokens`, with its n-gram context."""
        context = self.config.engram.max_ngram_size if self.config.engram else 0
        return Span(ids, start, before=tokens[max(0, start - context) : start])

    def begin(self, batch: Batch) -> ForwardState:
        """The state before the first layer. If the batch has images, `add_images` must complete it."""
        return ForwardState(
            batch, Streams.start(self._embed(batch), self.config.hc_mult), [SharedKV() for _ in batch.spans]
        )

    def add_images(self, state: ForwardState, embeddings: mx.array) -> None:
        """Start the streams of the batch's image positions from `embeddings`, which has a row for each."""
        x = self._embed(state.batch)
        x[mx.array(np.flatnonzero(np.array(state.batch.ids) < 0).astype(np.int32))] = embeddings
        state.streams = Streams.start(x, self.config.hc_mult)

    def prefetch(self, layer: int, state: ForwardState) -> None:
        """Start reading the batch's Engram rows for a layer, if it has any. `advance` waits for them."""
        if layer in self.engrams and layer not in state.engram_rows:
            state.engram_rows[layer] = self.engrams[layer].read(state.batch)

    def prefetch_next(self, layer: int, state: ForwardState) -> None:
        """`prefetch` for the first table at `layer` or above. With one table at a time, its rows come soonest."""
        if not state.engram_rows and (above := [other for other in self.engrams if other >= layer]):
            self.prefetch(min(above), state)

    def advance(self, layer: int, state: ForwardState, caches: Sequence[LayerCache], keep: int) -> None:
        """Take the state through one layer, given each sequence's cache of it. The last `keep` tokens go on."""
        if routing := self.route(layer, state, caches, keep):
            self.merge(layer, state, self.layers[layer].ffn.experts(*routing))

    def route(self, layer: int, state: ForwardState, caches: Sequence[LayerCache], keep: int) -> Routing | None:
        """`advance` up to the routed experts. Returns their arguments, or None if no token goes on."""
        if layer in self.engrams:
            rows = state.engram_rows.pop(layer).result()
            state.streams = self.engrams[layer](state.streams, state.batch, rows)
        if layer in self.taps:
            self._tap(layer, state)
        return self.layers[layer].route(state, caches, keep)

    def merge(self, layer: int, state: ForwardState, y: mx.array) -> None:
        """The rest of `advance`, given the experts' output."""
        self.layers[layer].merge(state, y)
        if layer + 1 == len(self.layers) and layer + 1 in self.taps:
            self._tap(layer + 1, state)

    def hidden_states(self, state: ForwardState) -> mx.array:
        """The head's input for a state that has been through every layer: [tokens, dim]."""
        return self.norm(self.collapse(state.streams))

    def logits(self, state: ForwardState) -> mx.array:
        """float32 [tokens, vocab]."""
        return self.head(self.hidden_states(state))

    def _embed(self, batch: Batch) -> mx.array:
        return self.embed(mx.array([max(token, 0) for token in batch.ids] if batch.has_images else batch.ids))

    def _tap(self, depth: int, state: ForwardState) -> None:
        mean, state.streams = self.taps[depth](state.streams)
        state.taps.append(mean)


def reach(config: Config) -> list[float]:
    """For each layer, how many of a prompt's last tokens it must output for the KV cache at its end to be exact.

    A layer that compresses needs every token as input. Any other needs only a window more than it outputs, so above
    the last KV source the need shrinks by a window a layer: half of V4.1-Flash runs on 2,414 tokens or fewer.
    """
    window = config.sliding_window
    needed: float = window if config.draft and len(config.layers) in config.draft.taps else 1
    outputs = []
    for layer in reversed(config.layers):
        outputs.append(needed)
        needed = math.inf if layer.compresses else needed + window - 1
    return outputs[::-1]
