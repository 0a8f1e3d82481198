"""The mixture of experts: one shared expert, and a few of many routed ones for each position."""

from __future__ import annotations

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ds4mlx.config import LayerSpec
from ds4mlx.layers.experts import ResidentExperts, StreamedExperts
from ds4mlx.layers.linear import BuildContext, Linear
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.layers.span import Span


class Router(Module):
    """Chooses by score."""

    def __init__(self, ctx: BuildContext, spec: LayerSpec) -> None:
        super().__init__()
        self.ops = ctx.ops
        self.k = spec.experts_per_token
        self.scale = ctx.config.routed_scaling_factor
        self.projection = Linear(ctx, "gate", mx.float32)
        self._add_choice(ctx.under("gate"))

    def _add_choice(self, ctx: BuildContext) -> None:
        self.bias: mx.array | None = ctx.array("bias")

    def given(self, span: Span) -> mx.array | None:
        """The experts, if the tokens alone decide them."""
        return None

    @compiled_for_decode
    def choose(self, x: mx.array, given: mx.array | None = None) -> tuple[mx.array, mx.array]:
        """Each row's experts, int32 [rows, k], and their float32 weights."""
        return self.ops.route(self.projection(x), given, self.bias, self.k, self.scale)


class HashRouter(Router):
    """Chooses by token id, in V4's first layers. The scores still give the weights."""

    def _add_choice(self, ctx: BuildContext) -> None:
        self.tid2eid = np.array(ctx.array("tid2eid", mx.int32))
        self.bias = None

    def given(self, span: Span) -> mx.array:
        return mx.array(self.tid2eid[span.ids])


class SharedExpert(Module):
    def __init__(self, ctx: BuildContext) -> None:
        super().__init__()
        self.ops = ctx.ops
        self.limit = ctx.config.swiglu_limit
        self.w1 = Linear(ctx, "w1")
        self.w3 = Linear(ctx, "w3")
        self.w2 = Linear(ctx, "w2", mx.float32)

    def __call__(self, x: mx.array) -> mx.array:
        return self._output(x)

    @compiled_for_decode
    def _output(self, x: mx.array) -> mx.array:
        return self.w2(self.ops.swiglu(x, self.w1.matrix, self.w3.matrix, self.limit))


class MoE(Module):
    def __init__(self, ctx: BuildContext, spec: LayerSpec) -> None:
        super().__init__()
        self.gate = (HashRouter if spec.hashed else Router)(ctx, spec)
        self.shared_experts = SharedExpert(ctx.under("shared_experts"))
        name = f"{ctx.weights.prefix}experts"
        held = ctx.weights.held(spec.experts)
        self.experts: Callable[[mx.array, mx.array, mx.array, mx.array], mx.array]
        if pool := ctx.pools.get(name):
            self.experts = StreamedExperts(ctx, pool, pool.keys[name], held)
        else:
            self.experts = ResidentExperts(ctx, spec.experts, held)

    def __call__(self, x: mx.array, given: mx.array | None) -> mx.array:
        """x [rows, dim] to float32 [rows, dim]. `given` is what the gate's method of that name says."""
        chosen, weights = self.gate.choose(x, given)
        return self.experts(x, chosen, weights, self.shared_experts(x))
