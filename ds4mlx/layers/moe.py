"""The mixture of experts: one shared expert, and a few of many routed ones for each position."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ds4mlx.config import STEP_ROWS, LayerSpec
from ds4mlx.layers.linear import Linear, Parts
from ds4mlx.layers.span import Span
from ds4mlx.metal.experts import expert_chunk


class Router(nn.Module):
    """Chooses by score."""

    def __init__(self, parts: Parts, spec: LayerSpec) -> None:
        super().__init__()
        self.ops, self.k, self.scale = parts.ops, spec.experts_per_token, parts.config.routed_scaling_factor
        self.projection = Linear(parts, "gate", mx.float32)
        self._add_choice(parts.under("gate"))

    def _add_choice(self, parts: Parts) -> None:
        self.bias = parts.array("bias")

    def __call__(self, x: mx.array, span: Span) -> tuple[mx.array, mx.array]:
        """Each row's experts, int32 [rows, k], and their float32 weights."""
        return self.ops.route(self.projection(x), None, self.bias, self.k, self.scale)


class HashRouter(Router):
    """Chooses by token id, in V4's first layers. The scores still give the weights."""

    def _add_choice(self, parts: Parts) -> None:
        self.tid2eid = np.array(parts.array("tid2eid", mx.int32))

    def __call__(self, x: mx.array, span: Span) -> tuple[mx.array, mx.array]:
        return self.ops.route(self.projection(x), mx.array(self.tid2eid[span.ids]), None, self.k, self.scale)


class SharedExpert(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.ops, self.limit = parts.ops, parts.config.swiglu_limit
        self.w1, self.w3 = Linear(parts, "w1"), Linear(parts, "w3")
        self.w2 = Linear(parts, "w2", mx.float32)

    def __call__(self, x: mx.array) -> mx.array:
        return self.w2(self.ops.swiglu(x, self.w1.matrix, self.w3.matrix, self.limit))


class RoutedExperts(nn.Module):
    """All of a layer's experts, in memory."""

    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__()
        self.ops, self.limit = parts.ops, parts.config.swiglu_limit
        self.stack = parts.weights.experts(name)

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        """`shared` plus the weighted outputs of the `chosen` experts, float32 [rows, dim]."""
        stack = self.stack
        if len(x) > STEP_ROWS:
            return expert_chunk(x, chosen, weights, shared, stack, self.limit)
        return self.ops.expert_down(self.ops.expert_up(x, chosen, stack, self.limit), chosen, weights, shared, stack.w2)


class MoE(nn.Module):
    def __init__(self, parts: Parts, spec: LayerSpec) -> None:
        super().__init__()
        self.gate = (HashRouter if spec.hashed else Router)(parts, spec)
        self.shared_experts = SharedExpert(parts.under("shared_experts"))
        self.experts = RoutedExperts(parts, "experts")

    def __call__(self, x: mx.array, span: Span) -> mx.array:
        """x [rows, dim] to float32 [rows, dim]."""
        chosen, weights = self.gate(x, span)
        return self.experts(x, chosen, weights, self.shared_experts(x))
