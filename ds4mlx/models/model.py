"""The backbone: embedding, layers, head."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.cache.state import LayerCache
from ds4mlx.config import Config
from ds4mlx.layers.engram import Engram, NgramHash
from ds4mlx.layers.hyper import Streams
from ds4mlx.layers.linear import BuildContext, Embedding, Linear, RMSNorm
from ds4mlx.layers.module import Module
from ds4mlx.layers.span import Span
from ds4mlx.models import v4, v41
from ds4mlx.models.block import Architecture, Block, ForwardState


def architecture(config: Config) -> Architecture:
    return {"deepseek_v41": v41, "deepseek_v4": v4}[config.model_type].architecture(config)


class Model(Module):
    """Callers drive it a layer at a time: `begin`, `advance` for each layer, then `logits` if they want any."""

    def __init__(self, ctx: BuildContext, token_classes: NDArray[np.integer] | None) -> None:
        super().__init__()
        self.config = config = ctx.config
        self.ops = ctx.ops
        self.architecture = arch = architecture(config)
        self.embed = Embedding(ctx, "embed")
        self.engrams: dict[int, Engram] = {}
        if config.engram:
            assert token_classes is not None
            for layer in config.engram.layer_ids:
                hash = NgramHash(config.engram, layer, token_classes)
                self.engrams[layer] = Engram(ctx.under(f"layers.{layer}.engram"), hash)
        self.layers = [Block(ctx.under(spec.name), spec, arch) for spec in config.layers]
        self.collapse = arch.collapse(ctx)
        self.norm = RMSNorm(ctx, "norm")
        self.head = Linear(ctx, "head", mx.float32)

    def begin(self, tokens: Sequence[int], ids: Sequence[int], start: int) -> ForwardState:
        """The flow of `ids` at position `start`, in a sequence that begins with `tokens`."""
        streams = Streams.start(self.embed(mx.array([*ids])), self.config.hc_mult)
        history = self.config.engram.max_ngram_size if self.config.engram else 0
        return ForwardState(Span(ids, start), streams, tokens[max(0, start - history) : start])

    def prefetch(self, layer: int, state: ForwardState) -> None:
        """Start reading the flow's Engram rows for a layer, if it has any."""
        if layer in self.engrams and layer not in state.engram_rows:
            engram = self.engrams[layer]
            state.engram_rows[layer] = engram.embed.read(engram.hash(state.before, state.span.ids))

    def advance(self, layer: int, state: ForwardState, cache: LayerCache, keep: int) -> None:
        """Take the flow through one layer, keeping its last `keep` positions."""
        if layer in state.engram_rows:
            rows = state.engram_rows.pop(layer).result()
            state.streams = self.engrams[layer](state.streams, rows[-len(state.span) :])
        self._tap(layer, state)
        self.layers[layer](state, cache, keep)
        if keep and layer + 1 == len(self.layers):
            self._tap(layer + 1, state)

    def logits(self, state: ForwardState) -> mx.array:
        """float32 [rows, vocab]."""
        return self.head(self.norm(self.collapse(state.streams)))

    def _tap(self, depth: int, state: ForwardState) -> None:
        if self.config.draft and depth in self.config.draft.taps:
            values = state.streams.settled(self.ops)
            pre = state.streams.pre
            state.streams = Streams(values, pre)
            state.taps.append(self.ops.hc_read(values, mx.array(np.full(pre.shape, 1 / pre.shape[1], np.float32))))


def reach(config: Config) -> list[float]:
    """For each layer, how many of a prompt's last positions it must output for the state at its end to be exact.

    A layer that compresses needs every position as input. Any other needs only a window more than it outputs, so above
    the last source the need shrinks by a window a layer: half of V4.1-Flash runs on 2,414 positions or fewer.
    """
    window = config.sliding_window
    needed: float = window if config.draft and len(config.layers) in config.draft.taps else 1
    outputs = []
    for layer in reversed(config.layers):
        outputs.append(needed)
        needed = math.inf if layer.compresses else needed + window - 1
    return outputs[::-1]
