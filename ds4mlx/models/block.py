"""One transformer block, and the state that passes from each block to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from ds4mlx.checkpoint.rows import PendingRows
from ds4mlx.config import LayerSpec
from ds4mlx.kv_cache.state import LayerCache
from ds4mlx.layers.attention import Attention, SparseAttention
from ds4mlx.layers.batch import Batch
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.experts import Routing
from ds4mlx.layers.hyper import HyperConnection, Streams
from ds4mlx.layers.indexer import SharedKV
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.layers.moe import MoE


@dataclass(slots=True)
class ForwardState:
    """A batch on its way through the layers. In prefill it shrinks towards its last token, or to nothing."""

    batch: Batch
    streams: Streams
    shared: list[SharedKV]  # one for each sequence
    engram_rows: dict[int, PendingRows] = field(default_factory=dict)  # disk reads under way, by layer
    taps: list[mx.array] = field(default_factory=list)  # the hidden states that the drafter reads, [tokens, dim] each

    def copy(self) -> ForwardState:
        """A state that can be advanced without changing this one."""
        shared = [SharedKV(kv.rows, kv.keys, kv.topk_indices, kv.candidates) for kv in self.shared]
        return ForwardState(self.batch, self.streams, shared, dict(self.engram_rows), list(self.taps))


class Block(Module):
    """Attention and then a mixture of experts, each between a read of the residual streams and a write to them."""

    def __init__(
        self, ctx: BuildContext, spec: LayerSpec, attend: SparseAttention, attention: type[Attention] = Attention
    ) -> None:
        super().__init__(ctx.ops)
        self.hc_attn = HyperConnection(ctx, "attn")
        self.attn = attention(ctx.under("attn"), spec, attend)
        self.hc_ffn = HyperConnection(ctx, "ffn")
        self.ffn = MoE(ctx.under("ffn"), spec)
        self.all_reduce = ctx.tensor_parallel.all_reduce if ctx.tensor_parallel else None

    def __call__(self, state: ForwardState, caches: Sequence[LayerCache], keep: int) -> None:
        """Write all of the state's tokens to their sequences' caches, and take the last `keep` through the block."""
        if routing := self.route(state, caches, keep):
            self.merge(state, self.ffn.experts(*routing))

    def route(self, state: ForwardState, caches: Sequence[LayerCache], keep: int) -> Routing | None:
        """The block up to its routed experts. Returns their arguments, or None if no token goes on."""
        x, streams = self.hc_attn(state.streams)
        y = self.attn(x, state.batch, caches, state.shared, keep)
        if keep < len(x):  # a prefill chunk, whose earlier tokens no later layer needs
            state.batch = state.batch.tail(keep)
            streams = streams.tail(keep)
            if keep == 0:
                return None
        if self.all_reduce:
            y = self.all_reduce(y).astype(x.dtype)
        routing, state.streams = self._route(y, streams, *self.ffn.gate.inputs(state.batch))
        for hook in self.ffn.routing_hooks:
            hook(routing.x, routing.chosen, routing.weights)
        return routing

    def merge(self, state: ForwardState, y: mx.array) -> None:
        """The rest of the block, given the experts' output."""
        if self.all_reduce:
            y = self.all_reduce(y)
        state.streams = state.streams.add(y)

    @compiled_for_decode
    def _route(
        self, attended: mx.array, streams: Streams, hashed: mx.array | None, image_mask: mx.array | None
    ) -> tuple[Routing, Streams]:
        x, streams = self.hc_ffn(streams.add(attended))
        return self.ffn.route(x, hashed, image_mask), streams
