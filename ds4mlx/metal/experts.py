"""Routed experts. `slots`, int32 [rows, k], says where in the stack each of a row's experts lies."""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.metal.matvec import activate, working_dtype
from ds4mlx.metal.op import Op
from ds4mlx.quant.matrix import DENSE, ExpertStack, Matrix


def expert_up(x: mx.array, slots: mx.array, stack: ExpertStack, limit: float) -> mx.array:
    """The experts' hidden layers for x [rows, dim], as [rows, k, inner] in x's dtype; zeros where a slot is -1."""
    hidden = _hidden(x[:, None, None], mx.maximum(slots, 0), stack, limit, ordered=False).squeeze(2)
    return mx.where(slots[..., None] >= 0, hidden, 0)


def expert_down(hidden: mx.array, slots: mx.array, weights: mx.array, shared: mx.array, w2: Matrix) -> mx.array:
    """`shared`, float32 [rows, dim], plus each expert's output times its weight, in order. Slot -1 adds nothing."""
    outputs = _gathered(hidden[:, :, None], w2, mx.maximum(slots, 0), ordered=False).squeeze(2)
    return _weighted_sum(mx.where(slots[..., None] >= 0, outputs, 0), weights, shared)


def expert_chunk(
    x: mx.array, slots: mx.array, weights: mx.array, shared: mx.array, stack: ExpertStack, limit: float
) -> mx.array:
    """Both halves for a prefill chunk. Sorted by expert, MLX does them as matrix products."""
    order = mx.argsort(slots.flatten())
    ordered = slots.flatten()[order]
    hidden = _hidden(x[order // slots.shape[1]][:, None], ordered, stack, limit, ordered=True)
    outputs = _gathered(hidden, stack.w2, ordered, ordered=True)
    return _weighted_sum(outputs[mx.argsort(order)].reshape(*slots.shape, -1), weights, shared)


def _hidden(x: mx.array, slots: mx.array, stack: ExpertStack, limit: float, ordered: bool) -> mx.array:
    gate, up = _gathered(x, stack.w1, slots, ordered), _gathered(x, stack.w3, slots, ordered)
    return activate(gate, up, limit).astype(x.dtype)


def _gathered(x: mx.array, w: Matrix, slots: mx.array, ordered: bool) -> mx.array:
    x = x.astype(working_dtype(x, x.dtype))
    if w.format == DENSE:
        return mx.gather_mm(x, w.arrays[0].swapaxes(1, 2), rhs_indices=slots, sorted_indices=ordered)
    return mx.gather_qmm(x, w.arrays[0], **w.packing, rhs_indices=slots, sorted_indices=ordered)


def _weighted_sum(outputs: mx.array, weights: mx.array, total: mx.array) -> mx.array:
    for k in range(weights.shape[1]):
        total = total + weights[:, k : k + 1] * outputs[:, k : k + 1].squeeze(1)
    return total


EXPERT_UP = Op(expert_up, row_args=2)
EXPERT_DOWN = Op(expert_down, row_args=4)
