"""Routed experts in prefill, where the choices are grouped by expert and multiplied as matrices.

A choice has the same bits in a prompt of any length, with its expert in any slot of any stack. MLX's sorted
`gather_qmm` cannot promise that: it is a matmul only from four rows for each expert in the stack.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_SHORT_TOKENS, Config
from ds4mlx.metal.errors import to_numpy
from ds4mlx.metal.examples import RandomInputs, random_matrix, random_rows, random_slots
from ds4mlx.metal.launch import Constant, Launch, Launcher, LaunchOptions, Shape, spread
from ds4mlx.metal.op import PREFILL_ROWS, Arguments, Op
from ds4mlx.metal.ops.experts import copies_matrices, expert_sum, expert_up, gathered, unweighted_down
from ds4mlx.metal.ops.layouts import Tile, operands, options
from ds4mlx.metal.ops.matvec import activate, working_dtype
from ds4mlx.quant.matrix import DENSE, FP4, ExpertStack, Form

_MOST_ROWS = 8192  # in one of MLX's products, padding included
_MOST_COPIED = 48  # experts whose copies are alive together: no more than in a decode step
_GROUP = 32  # choices of one slot that a threadgroup takes; it counts them with one lane each
_SIMDS = 4
_SHORT_TILE = Tile(rows=8, outputs=32)
_LONG_TILES = Tile(rows=16, outputs=32), Tile(rows=32, outputs=16)  # all three give the same bits
_TENSOR_TILE = Tile(rows=32, outputs=32)


def expert_outputs(x: mx.array, slots: mx.array, stack: ExpertStack, limit: float) -> mx.array:
    """Each chosen expert's output, [rows, k, dim]; zeros where a slot is -1."""
    return unweighted_down(expert_up(x, slots, stack, limit), slots, stack.w2)


def expert_outputs_by_mlx(x: mx.array, slots: mx.array, stack: ExpertStack, limit: float) -> mx.array:
    """`expert_outputs` by MLX's own products. Each has a group's rows, so that MLX always takes the same kernel."""
    size = 1 if mx.default_device() == mx.cpu else _GROUP
    groups = to_numpy(group_by_slot(slots, stack.w1.shape[0], size))
    owners = np.where(groups[:, 0] >= 0, to_numpy(slots).ravel()[groups[:, 0]], -1)
    used = np.flatnonzero(owners >= 0)
    copying = any(copies_matrices(x, w, slots[:1]) for w in stack)
    at_once = _MOST_COPIED if copying else _MOST_ROWS // size
    outputs = mx.zeros((slots.size + 1, x.shape[1]), working_dtype(x, x.dtype))  # the padding goes to the last row
    for start in range(0, len(used), at_once):
        part = used[start : start + at_once]
        inputs = x[mx.array(groups[part] // slots.shape[1])]
        owner = mx.array(owners[part])
        gate, up = (gathered(inputs, w, owner) for w in (stack.w1, stack.w3))
        outputs[mx.array(groups[part])] = gathered(activate(gate, up, limit).astype(x.dtype), stack.w2, owner)
        mx.eval(outputs)
    return outputs[:-1].reshape(*slots.shape, -1)


def group_by_slot(slots: mx.array, experts: int, size: int = _GROUP) -> mx.array:
    """The places in `slots.flatten()`, as int32 [groups, size] with one slot to a group and padded with -1.

    The host does not know how many groups there are, so it makes room for as many as a stack of `experts` can have.
    """
    order = mx.argsort(slots.flatten()).astype(mx.int32)
    ordered = slots.flatten()[order]
    places = mx.arange(slots.size)
    slot_starts = mx.cummax(mx.where(ordered != mx.roll(ordered, 1), places, 0))
    members = (places - slot_starts) % size
    groups = mx.full((min(slots.size, slots.size // size + experts + 1), size), -1, mx.int32)
    groups[mx.cumsum((members == 0).astype(mx.int32)) - 1, members] = order
    return groups


def _launch(
    gpu: Launcher, x: mx.array, slots: mx.array, stack: ExpertStack, limit: float, tensor_units: bool = False
) -> mx.array:
    w1, w2, w3 = stack
    groups = group_by_slot(slots, w1.shape[0])
    sizes = tensor_units, slots.shape, len(groups), x.dtype, limit, w1.form, w2.form, w3.form
    (hidden,) = gpu(_plan, "up", *sizes)([groups, slots, x, *w1.step_arrays, *w3.step_arrays])
    if len(x) > MAX_SHORT_TOKENS:  # a command buffer of its own, as macOS kills one that runs for long
        mx.async_eval(x, groups)
        mx.async_eval(hidden)
    return gpu(_plan, "down", *sizes)([groups, slots, hidden, *w2.step_arrays])[0]


def _plan(
    half: str, tensor_units: bool, slots: Shape, groups: int, dtype: mx.Dtype, limit: float, *projections: Form
) -> Launch | LaunchOptions | None:
    """Both halves are one job, so tuning gives them one tile."""
    w1, w2, w3 = projections
    if DENSE in (w1.format, w2.format, w3.format) or (tensor_units and dtype != mx.bfloat16):
        return None
    rows, chosen = slots
    forms = (w1, w3) if half == "up" else (w2,)
    inputs, constants = operands(dtype, 1, 0, forms)
    constants |= {"CHOICES_PER_ROW": chosen if half == "up" else 1, "LIMIT": float(limit), "SIMDS": _SIMDS}
    constants["WHOLE_BUFFERS"] = " ".join(inputs[1:])
    outputs = {"y": ((rows, chosen, forms[0].rows), dtype)}

    def launch(tile: Tile) -> Launch:
        grid = math.ceil(forms[0].rows / (_SIMDS * tile.outputs)), groups, 1
        names = ["groups", "slots", *inputs]
        source = "tensor_grouped_matmul" if tensor_units else "grouped_matmul"
        return Launch(source, names, outputs, constants | tile.constants, grid, 32 * _SIMDS)

    job = options("long prompts,", (w1, w2, w3), dtype, _LONG_TILES, launch, chosen)
    if job is None:
        return None
    if tensor_units:
        return launch(_TENSOR_TILE)
    return launch(_SHORT_TILE) if rows <= MAX_SHORT_TOKENS else job


def _launch_sum(gpu: Launcher, outputs: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
    return gpu(_plan_sum, outputs.shape, outputs.dtype, shared.dtype)([outputs, weights, shared])[0]


def _plan_sum(shape: Shape, dtype: mx.Dtype, shared: mx.Dtype) -> Launch:
    rows, chosen, dim = shape
    constants: dict[str, Constant] = {"T": dtype, "SHARED": shared, "CHOSEN": chosen, "DIM": dim}
    inputs = "outputs", "weights", "shared"
    return Launch("expert_sum", inputs, {"y": ((rows, dim), mx.float32)}, constants, *spread(dim // 4, rows))


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    chosen = config.layers[0].experts_per_token
    hidden = config.hidden_size
    inner = config.moe_intermediate_size
    shapes = (inner, hidden), (hidden, inner), (inner, hidden)
    stack = ExpertStack(*(random_matrix(FP4, (2 * chosen, *shape), seed) for seed, shape in enumerate(shapes)))
    yield random_rows((rows, hidden), dtype), random_slots(rows, chosen, 2 * chosen), stack, config.swiglu_limit


def _sum_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    chosen = config.layers[0].experts_per_token
    hidden = config.hidden_size
    yield (
        draw.normal(rows, chosen, hidden, dtype=dtype),
        draw.shares(rows, chosen),
        draw.normal(rows, hidden, dtype=dtype),
    )


EXPERT_OUTPUTS = Op(
    expert_outputs,
    row_args=2,
    launch=_launch,
    examples=_examples,
    routed=True,
    prefill_rows=(*PREFILL_ROWS, MAX_SHORT_TOKENS + 1),
)
TENSOR_EXPERT_OUTPUTS = replace(
    EXPERT_OUTPUTS, launch=partial(_launch, tensor_units=True), prefill_rows=PREFILL_ROWS, suffix=" on tensor units"
)
EXPERT_SUM = Op(
    expert_sum,
    row_args=3,
    launch=_launch_sum,
    examples=_sum_examples,
    activations=(0, 2),
    batch_invariant=True,
    prefill_rows=PREFILL_ROWS,
    version=2,
)
