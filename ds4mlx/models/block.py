"""One layer, and what flows from each layer to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from ds4mlx.cache.state import LayerCache
from ds4mlx.checkpoint.rows import PendingRows
from ds4mlx.config import LayerSpec
from ds4mlx.layers.attention import Attention, AttentionKind
from ds4mlx.layers.experts import ResidentExperts
from ds4mlx.layers.hyper import Collapse, HyperConnection, Streams
from ds4mlx.layers.indexer import Shared
from ds4mlx.layers.linear import Parts
from ds4mlx.layers.module import Module, replayed
from ds4mlx.layers.moe import MoE
from ds4mlx.layers.span import Span


@dataclass(frozen=True)
class Wiring:
    """A generation of the model: which layer goes in each place where the two differ."""

    attention: AttentionKind
    hyper_connection: type[HyperConnection]
    collapse: type[Collapse]
    markov_tables: tuple[str, str]  # the names of the drafter's look-up and output tables


@dataclass(slots=True)
class Flow:
    """Some positions on their way up through the layers. In prefill the span shrinks towards its end, or to nothing."""

    span: Span
    streams: Streams
    before: Sequence[int] = ()  # the last few tokens ahead of the span
    shared: Shared = field(default_factory=Shared)
    engram_rows: dict[int, PendingRows] = field(default_factory=dict)  # reads under way, by layer
    taps: list[mx.array] = field(default_factory=list)  # the streams' means that the drafter reads

    def copy(self) -> Flow:
        return replace(self, shared=replace(self.shared), engram_rows=dict(self.engram_rows), taps=list(self.taps))


class Block(Module):
    def __init__(self, parts: Parts, spec: LayerSpec, wiring: Wiring, attention: type[Attention] = Attention) -> None:
        super().__init__()
        self.ops = parts.ops
        self.hc_attn = wiring.hyper_connection(parts, "attn")
        self.attn = attention(parts.under("attn"), spec, wiring.attention)
        self.hc_ffn = wiring.hyper_connection(parts, "ffn")
        self.ffn = MoE(parts.under("ffn"), spec)

    def __call__(self, flow: Flow, cache: LayerCache, keep: int) -> None:
        """Add all of the flow's positions to the cache, and carry the last `keep` of them through the layer.

        The cache is touched between two pure functions of arrays, which a GPU's step replays without Python.
        """
        x, query, rows, streams = self._enter(flow.span.turn(self.attn.spec.rope), flow.streams)
        if not (memory := self.attn.recall(x, query, rows, flow.span, cache, flow.shared, keep)):
            flow.span = Span((), flow.span.end)
            return
        if keep < len(x):
            flow.before = [*flow.before, *flow.span.ids[:-keep]]
            flow.span, streams = flow.span.tail(keep), streams.tail(keep)
        # Experts that are streamed, or shared with other ranks, need the host in the middle of the layer.
        leave = self._leave_replayed if isinstance(self.ffn.experts, ResidentExperts) else self._leave
        flow.streams = leave(*memory, streams, self.ffn.gate.given(flow.span))

    @replayed
    def _enter(self, turn: mx.array, streams: Streams) -> tuple[mx.array, mx.array, mx.array, Streams]:
        x, streams = self.hc_attn(streams)
        return x, *self.attn.project(x, turn), streams

    def _leave(self, *arguments: Any) -> Streams:
        *memory, streams, given = arguments
        x, streams = self.hc_ffn(streams.write(self.attn.attend(*memory)))
        return streams.write(self.ffn(x, given))

    @replayed
    def _leave_replayed(self, *arguments: Any) -> Streams:
        return self._leave(*arguments)
