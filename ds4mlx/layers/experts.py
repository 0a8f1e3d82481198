"""A layer's routed experts. These are held in memory; `offload/experts.py` streams them, and gives the same bits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.metal.dispatch import Ops
from ds4mlx.quant.matrix import ExpertStack


class Routing(NamedTuple):
    """The arguments of a layer's routed experts."""

    x: mx.array  # [tokens, dim]
    chosen: mx.array  # int32 [tokens, k]
    weights: mx.array  # float32 [tokens, k]
    shared: mx.array  # the shared expert's output, [tokens, dim]


class Experts(Module, ABC):
    """The routed experts of one layer that this rank holds. `limit` is the clamp of their SwiGLU."""

    def __init__(self, ops: Ops, limit: float, held: range) -> None:
        super().__init__(ops)
        self.limit = limit
        self.held = held

    @abstractmethod
    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        """The shared expert's output plus the weighted outputs of the chosen experts that are `held`, as float32."""

    def _apply(self, x: mx.array, slots: mx.array, weights: mx.array, shared: mx.array, stack: ExpertStack) -> mx.array:
        """The same, given each choice's slot in `stack`."""
        if self.ops.is_prefill(x):
            return self.ops.expert_sum(self.ops.expert_outputs(x, slots, stack, self.limit), weights, shared)
        hidden = self.ops.expert_up(x, slots, stack, self.limit)
        return self.ops.expert_down(hidden, slots, weights, shared, stack.w2)


class ResidentExperts(Experts):
    """Routed experts in memory: `stack` has the ones that are `held`, of the layer's `count`."""

    def __init__(self, ops: Ops, limit: float, held: range, stack: ExpertStack, count: int) -> None:
        super().__init__(ops, limit, held)
        self.stack = stack
        slots = [expert - held.start if expert in held else -1 for expert in range(count)]
        self._slot_of = mx.array(slots) if len(held) < count else None

    @compiled_for_decode
    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        slots = chosen if self._slot_of is None else self._slot_of[chosen]
        return self._apply(x, slots, weights, shared, self.stack)
