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
from ds4mlx.layers.linear import Embedding, Linear, Parts, RMSNorm
from ds4mlx.layers.module import Module
from ds4mlx.layers.span import Span
from ds4mlx.models import v4, v41
from ds4mlx.models.block import Block, Flow, Wiring


def wiring(config: Config) -> Wiring:
    return {"deepseek_v41": v41, "deepseek_v4": v4}[config.model_type].wiring(config)


class Model(Module):
    """Callers drive it a layer at a time: `begin`, `advance` for each layer, then `logits` if they want any."""

    def __init__(self, parts: Parts, token_classes: NDArray[np.integer] | None) -> None:
        super().__init__()
        self.config, self.ops, self.wiring = config, _, wired = parts.config, parts.ops, wiring(parts.config)
        self.embed = Embedding(parts, "embed")
        self.engrams: dict[int, Engram] = {}
        if config.engram:
            assert token_classes is not None
            for layer in config.engram.layer_ids:
                hash = NgramHash(config.engram, layer, token_classes)
                self.engrams[layer] = Engram(parts.under(f"layers.{layer}.engram"), hash)
        self.layers = [Block(parts.under(spec.name), spec, wired) for spec in config.layers]
        self.collapse = wired.collapse(parts)
        self.norm = RMSNorm(parts, "norm")
        self.head = Linear(parts, "head", mx.float32)

    def begin(self, tokens: Sequence[int], ids: Sequence[int], start: int) -> Flow:
        """The flow of `ids` at position `start`, in a sequence that begins with `tokens`."""
        streams = Streams.start(self.embed(mx.array([*ids])), self.config.hc_mult)
        history = self.config.engram.max_ngram_size if self.config.engram else 0
        return Flow(Span(ids, start), streams, tokens[max(0, start - history) : start])

    def prefetch(self, layer: int, flow: Flow) -> None:
        """Start reading the flow's Engram rows for a layer, if it has any."""
        if layer in self.engrams and layer not in flow.engram_rows:
            engram = self.engrams[layer]
            flow.engram_rows[layer] = engram.embed.read(engram.hash(flow.before, flow.span.ids))

    def advance(self, layer: int, flow: Flow, cache: LayerCache, keep: int) -> None:
        """Take the flow through one layer, keeping its last `keep` positions."""
        if layer in flow.engram_rows:
            rows = flow.engram_rows.pop(layer).result()
            flow.streams = self.engrams[layer](flow.streams, rows[-len(flow.span) :])
        self._tap(layer, flow)
        self.layers[layer](flow, cache, keep)
        if keep and layer + 1 == len(self.layers):
            self._tap(layer + 1, flow)

    def logits(self, flow: Flow) -> mx.array:
        """float32 [rows, vocab]."""
        return self.head(self.norm(self.collapse(flow.streams)))

    def _tap(self, depth: int, flow: Flow) -> None:
        if self.config.draft and depth in self.config.draft.taps:
            values, read = flow.streams.settled(self.ops), flow.streams.read
            flow.streams = Streams(values, read)
            flow.taps.append(self.ops.hc_read(values, mx.array(np.full(read.shape, 1 / read.shape[1], np.float32))))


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
