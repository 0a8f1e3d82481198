"""A layer's routed experts. These are held in memory; `offload/experts.py` streams them, and gives the same bits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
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

    def _apply(
        self, x: mx.array, slots: mx.array, weights: mx.array, shared: mx.array, stack: ExpertStack, absent: int = 0
    ) -> mx.array:
        """The same, given each choice's slot in `stack`. In prefill, `absent` says how many of the slots are -1."""
        if len(x) > MAX_DECODE_TOKENS:
            return self.ops.expert_sum(self.ops.expert_outputs(x, slots, stack, self.limit, absent), weights, shared)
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
        if self._slot_of is None:
            return self._apply(x, chosen, weights, shared, self.stack)
        slots = self._slot_of[chosen]
        absent = int((slots < 0).sum()) if len(x) > MAX_DECODE_TOKENS else 0
        return self._apply(x, slots, weights, shared, self.stack, absent)
