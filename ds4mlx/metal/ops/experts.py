"""Routed experts in a step. `slots`, int32 [rows, k], says where in the stack each of a row's experts lies.

The kernels may be bound to a view of the stack's first expert alone. WHOLE_BUFFERS tells the simulator so.
"""

from __future__ import annotations

from collections.abc import Iterator

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.examples import random_matrix, random_rows, random_slots
from ds4mlx.metal.launch import Constant, Launch, Launcher, LaunchOptions, Shape
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.ops.layouts import Layout, layouts, operands, options, step_job
from ds4mlx.metal.ops.matvec import activate, working_dtype
from ds4mlx.quant.matrix import DENSE, FP4, ExpertStack, Form, Matrix

_GROUP = 4  # the most rows that share one load of an expert; more would cost each group too many registers


def expert_up(x: mx.array, slots: mx.array, stack: ExpertStack, limit: float) -> mx.array:
    """The experts' hidden layers for x [rows, dim], as [rows, k, inner] in x's dtype; zeros where a slot is -1."""
    gate, up = (gathered(x[:, None, None], w, mx.maximum(slots, 0)).squeeze(2) for w in (stack.w1, stack.w3))
    return mx.where(slots[..., None] >= 0, activate(gate, up, limit).astype(x.dtype), 0)


def expert_down(hidden: mx.array, slots: mx.array, weights: mx.array, shared: mx.array, w2: Matrix) -> mx.array:
    """`shared`, float32 [rows, dim], plus each expert's output times its weight, in order. Slot -1 adds nothing."""
    return expert_sum(unweighted_down(hidden, slots, w2), weights, shared)


def expert_sum(outputs: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
    """`shared` [rows, dim] plus `outputs` [rows, k, dim] times their `weights`, in order, as float32."""
    total = shared.astype(mx.float32)
    if mx.default_device() == mx.cpu:  # which pays for each operation, and whose matmul is batch-invariant
        return total + (weights[:, None] @ outputs).squeeze(1)
    for k in range(weights.shape[1]):
        total = total + weights[:, k : k + 1] * outputs[:, k : k + 1].squeeze(1)
    return total


def unweighted_down(hidden: mx.array, slots: mx.array, w2: Matrix) -> mx.array:
    """Each chosen expert's output, [rows, k, dim]; zeros where a slot is -1."""
    outputs = gathered(hidden[:, :, None], w2, mx.maximum(slots, 0)).squeeze(2)
    return mx.where(slots[..., None] >= 0, outputs, 0)


def gathered(x: mx.array, w: Matrix, slots: mx.array) -> mx.array:
    """MLX's product of each x [..., rows, in] with the matrix in its slot."""
    x = x.astype(working_dtype(x, x.dtype))
    if copies_matrices(x, w, slots):
        w = w[slots.flatten()]
        slots = mx.arange(slots.size).reshape(slots.shape)
    w = w.unpacked()
    if w.format == DENSE:
        return mx.gather_mm(x, w.arrays[0].swapaxes(1, 2), rhs_indices=slots)
    return mx.gather_qmm(x, w.arrays[0], **w.packing, rhs_indices=slots)


def copies_matrices(x: mx.array, w: Matrix, slots: mx.array) -> bool:
    """Whether `gathered` takes a copy of each choice's matrix.

    Otherwise the scales of the whole stack would be converted or unpacked, and that may be a cache of thousands.
    """
    return w.form.dtype not in (mx.uint8, working_dtype(x, x.dtype)) and slots.size < w.shape[0]


def _launch_up(gpu: Launcher, x: mx.array, slots: mx.array, stack: ExpertStack, limit: float) -> mx.array:
    w1, _, w3 = stack
    return gpu(_plan_up, slots.shape, x.dtype, limit, w1.form, w3.form)([slots, x, *w1.step_arrays, *w3.step_arrays])[0]


def _launch_down(
    gpu: Launcher, hidden: mx.array, slots: mx.array, weights: mx.array, shared: mx.array, w2: Matrix
) -> mx.array:
    return gpu(_plan_down, slots.shape, hidden.dtype, w2.form)([slots, weights, shared, hidden, *w2.step_arrays])[0]


def _plan_up(slots: Shape, dtype: mx.Dtype, limit: float, w1: Form, w3: Form) -> LaunchOptions | None:
    rows, chosen = slots
    inputs, constants = operands(dtype, 1, w1.columns, (w1, w3))
    outputs = {"y": ((rows, chosen, w1.rows), dtype)}
    constants |= {"LIMIT": float(limit), "WHOLE_BUFFERS": " ".join(inputs[1:])}

    def launch(layout: Layout) -> Launch:
        grid = rows * chosen, layout.tiles(w1.rows), 1
        sizes = constants | layout.constants | _grouping(slots, layout)
        return Launch("swiglu", ["slots", *inputs], outputs, sizes, grid, 32 * layout.simds)

    among = _layouts(w1, chosen * w1.rows, rows)
    return options(step_job("expert_up", rows), (w1, w3), dtype, among, launch, chosen)


def _plan_down(slots: Shape, dtype: mx.Dtype, w2: Form) -> LaunchOptions | None:
    rows, chosen = slots
    inputs, constants = operands(dtype, 1, w2.columns, (w2,))
    constants["WHOLE_BUFFERS"] = " ".join(inputs[1:])
    inputs = ["slots", "weights", "shared", *inputs]
    outputs = {"y": ((rows, w2.rows), mx.float32)}

    def launch(layout: Layout) -> Launch:
        grid = 1 if layout.grouped else rows, layout.tiles(w2.rows), 1
        sizes = constants | layout.constants | _grouping(slots, layout)
        return Launch("expert_down", inputs, outputs, sizes, grid, 32 * layout.simds)

    among = _layouts(w2, w2.rows, rows, simds=min(chosen, 8))
    return options(step_job("expert_down", rows), (w2,), dtype, among, launch, chosen)


def _grouping(slots: Shape, layout: Layout) -> dict[str, Constant]:
    """The constants of choices.h."""
    rows, chosen = slots
    together = rows if layout.grouped else 1
    return {"CHOSEN": chosen, "SCOPE": together * chosen, "ROWS": min(together, _GROUP)}


def _layouts(form: Form, outputs: int, rows: int, simds: int | None = None) -> list[Layout]:
    """Grouping rows by expert saves loads and decoding but takes registers, so tuning also tries one row's layout."""
    alone = layouts(form, outputs, 1, simds)
    if rows == 1:
        return alone
    return [*layouts(form, outputs, rows, simds)[:2], alone[0]._replace(grouped=False)]


def _up_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    chosen = config.layers[0].experts_per_token
    hidden = config.hidden_size
    w1, w3 = (random_matrix(FP4, (4 * chosen, config.moe_intermediate_size, hidden), seed) for seed in range(2))
    stack = ExpertStack(w1, w1[:0], w3)  # w2 plays no part
    yield random_rows((rows, hidden), dtype), random_slots(rows, chosen, 4 * chosen), stack, config.swiglu_limit


def _down_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    chosen = config.layers[0].experts_per_token
    hidden = config.hidden_size
    inner = config.moe_intermediate_size
    yield (
        random_rows((rows, chosen, inner), dtype),
        random_slots(rows, chosen, 4 * chosen),
        mx.abs(random_rows((rows, chosen), mx.float32)),
        random_rows((rows, hidden), mx.float32),
        random_matrix(FP4, (4 * chosen, hidden, inner)),
    )


EXPERT_UP = Op(expert_up, row_args=2, launch=_launch_up, examples=_up_examples, routed=True, version=2)
EXPERT_DOWN = Op(
    expert_down, row_args=4, launch=_launch_down, examples=_down_examples, routed=True, activations=(0, 3), version=2
)
