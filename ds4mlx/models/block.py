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
from ds4mlx.layers.indexer import SharedKV
from ds4mlx.layers.linear import BuildContext
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.layers.moe import MoE
from ds4mlx.layers.span import Span


@dataclass(frozen=True)
class Architecture:
    """A generation of the model: which layer goes in each place where the two differ."""

    attention: AttentionKind
    hyper_connection: type[HyperConnection]
    collapse: type[Collapse]
    markov_tables: tuple[str, str]  # the names of the drafter's look-up and output tables


@dataclass(slots=True)
class ForwardState:
    """Some positions on their way up through the layers. In prefill the span shrinks towards its end, or to nothing."""

    span: Span
    streams: Streams
    before: Sequence[int] = ()  # the last few tokens ahead of the span
    shared: SharedKV = field(default_factory=SharedKV)
    engram_rows: dict[int, PendingRows] = field(default_factory=dict)  # reads under way, by layer
    taps: list[mx.array] = field(default_factory=list)  # the streams' means that the drafter reads

    def copy(self) -> ForwardState:
        return replace(self, shared=replace(self.shared), engram_rows=dict(self.engram_rows), taps=list(self.taps))


class Block(Module):
    def __init__(
        self, ctx: BuildContext, spec: LayerSpec, architecture: Architecture, attention: type[Attention] = Attention
    ) -> None:
        super().__init__()
        self.ops = ctx.ops
        self.hc_attn = architecture.hyper_connection(ctx, "attn")
        self.attn = attention(ctx.under("attn"), spec, architecture.attention)
        self.hc_ffn = architecture.hyper_connection(ctx, "ffn")
        self.ffn = MoE(ctx.under("ffn"), spec)

    def __call__(self, state: ForwardState, cache: LayerCache, keep: int) -> None:
        """Add all of the flow's positions to the cache, and carry the last `keep` of them through the layer.

        The cache is touched between two pure functions of arrays, which a GPU's step replays without Python.
        """
        x, query, rows, streams = self._enter(state.span.cos_sin(self.attn.spec.rope), state.streams)
        if not (memory := self.attn.recall(x, query, rows, state.span, cache, state.shared, keep)):
            state.span = Span((), state.span.end)
            return
        if keep < len(x):
            state.before = [*state.before, *state.span.ids[:-keep]]
            state.span = state.span.tail(keep)
            streams = streams.tail(keep)
        # Experts that are streamed, or shared with other ranks, need the host in the middle of the layer.
        leave = self._leave_replayed if isinstance(self.ffn.experts, ResidentExperts) else self._leave
        state.streams = leave(*memory, streams, self.ffn.gate.given(state.span))

    @compiled_for_decode
    def _enter(self, cos_sin: mx.array, streams: Streams) -> tuple[mx.array, mx.array, mx.array, Streams]:
        x, streams = self.hc_attn(streams)
        return x, *self.attn.project(x, cos_sin), streams

    def _leave(self, *arguments: Any) -> Streams:
        *memory, streams, given = arguments
        x, streams = self.hc_ffn(streams.write(self.attn.attend(*memory)))
        return streams.write(self.ffn(x, given))

    @compiled_for_decode
    def _leave_replayed(self, *arguments: Any) -> Streams:
        return self._leave(*arguments)
