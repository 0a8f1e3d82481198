"""The mixture of experts: one shared expert, and the top k of many routed ones for each token."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import mlx.core as mx

from ds4mlx.config import LayerSpec
from ds4mlx.layers.batch import Batch
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.experts import Experts, ResidentExperts, Routing
from ds4mlx.layers.linear import Linear
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.metal.errors import to_numpy
from ds4mlx.metal.ops.matvec import working_dtype

RoutingHook = Callable[[mx.array, mx.array, mx.array], None]
"""Called with the experts' input [tokens, dim], and the router's choices and weights [tokens, k]."""


class Router(Module):
    """The gate that chooses each token's experts: by score plus bias or, in V4's first layers, by token id.

    Image positions have a bias of their own, in the backbone only.
    """

    def __init__(self, ctx: BuildContext, spec: LayerSpec) -> None:
        super().__init__(ctx.ops)
        self.k = spec.experts_per_token
        self.count = spec.experts
        self.scale = ctx.config.routed_scaling_factor
        self.projection = Linear(ctx, "gate", dtype=mx.float32)
        self.bias = None if spec.hashed else ctx.array("gate.bias")
        self.bias_vl = ctx.array("gate.bias_vl") if ctx.config.vision and spec in ctx.config.layers else None
        self.tid2eid = to_numpy(ctx.array("gate.tid2eid", mx.int32)) if spec.hashed else None

    @compiled_for_decode
    def __call__(self, x: mx.array, hashed: mx.array | None, image_mask: mx.array | None) -> tuple[mx.array, mx.array]:
        """Each token's experts, int32 [tokens, k], and their float32 weights. The scores always give the weights."""
        logits = self.projection(x)
        chosen, weights = self.ops.route(logits, hashed, self.bias, self.k, self.scale)
        if image_mask is None:
            return chosen, weights
        # Routing twice is cheap, and leaves text with the kernel and the bits that it has without images.
        image_chosen, image_weights = self.ops.route(logits, None, self.bias_vl, self.k, self.scale)
        return mx.where(image_mask, image_chosen, chosen), mx.where(image_mask, image_weights, weights)

    def inputs(self, batch: Batch) -> tuple[mx.array | None, mx.array | None]:
        """What routing takes from the token ids: `hashed` and `image_mask`."""
        return self.hashed_experts(batch.ids), batch.image_mask() if batch.has_images else None

    def hashed_experts(self, ids: Sequence[int]) -> mx.array | None:
        """Each token's experts, int32 [tokens, k], if this layer routes by token id."""
        return None if self.tid2eid is None else mx.array(self.tid2eid[list(ids)])


class SharedExpert(Module):
    """The SwiGLU feed-forward network that every token goes through."""

    def __init__(self, ctx: BuildContext) -> None:
        super().__init__(ctx.ops)
        self.limit = ctx.config.swiglu_limit
        self.w1 = Linear(ctx, "w1")
        self.w3 = Linear(ctx, "w3")
        self.w2 = Linear(ctx, "w2")

    @compiled_for_decode
    def __call__(self, x: mx.array) -> mx.array:
        """The output is float32 in a step. In prefill that would keep the product off an M5's tensor units."""
        hidden = self.ops.swiglu(x, self.w1.matrix, self.w3.matrix, self.limit)
        dtype = working_dtype(x, x.dtype) if self.ops.is_prefill(x) else mx.float32
        return self.ops.linear(hidden, self.w2.matrix, dtype)


class MoE(Module):
    """The feed-forward sublayer. Whatever is in `routing_hooks` sees each routing decision, as calibration does."""

    def __init__(self, ctx: BuildContext, spec: LayerSpec) -> None:
        super().__init__(ctx.ops)
        self.gate = Router(ctx, spec)
        self.shared_experts = SharedExpert(ctx.under("shared_experts"))
        self.adds_shared_expert = ctx.tensor_parallel is None or ctx.tensor_parallel.adds_shared_expert
        self.experts = _make_experts(ctx, spec.experts)
        self.routing_hooks: list[RoutingHook] = []

    def route(self, x: mx.array, hashed: mx.array | None, image_mask: mx.array | None) -> Routing:
        """The router and the shared expert: all but the routed experts. The last arguments are `Router.inputs`."""
        chosen, weights = self.gate(x, hashed, image_mask)
        shared = self.shared_experts(x)
        if not self.adds_shared_expert:  # it runs all the same, so that every rank meets the same kernels
            shared = shared * 0
        return Routing(x, chosen, weights, shared)


def _make_experts(ctx: BuildContext, count: int) -> Experts:
    held = ctx.weights.held(count)
    if ctx.streamed_experts is not None:
        return ctx.streamed_experts(ctx, held)
    return ResidentExperts(ctx.ops, ctx.config.swiglu_limit, held, ctx.weights.experts("experts", held), count)
