"""Products with dense weights, in any of their formats."""

from __future__ import annotations

from collections.abc import Iterator

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.metal.examples import random_matrix, random_rows
from ds4mlx.metal.launch import Constant, Launch, Launcher, LaunchOptions, Shape, dtype_name, spread
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.ops.layouts import Layout, layouts, operands, options, step_job
from ds4mlx.metal.tiles import by_row, tiled
from ds4mlx.quant.matrix import DENSE, FP8, Form, Matrix


def linear(x: mx.array, w: Matrix, dtype: mx.Dtype) -> mx.array:
    """x [rows, in] times w [out, in], summed in float32, as `dtype` [rows, out].

    With a stack w [groups, out, in], each group takes its own piece of x [rows, groups * in], and the products are
    joined as [rows, groups * out].
    """
    if 1 < len(x) <= MAX_DECODE_TOKENS:
        return by_row(lambda row: native_linear(row, w, dtype), x)
    return native_linear(x, w, dtype)


def linear_pair(x: mx.array, a: Matrix, b: Matrix, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """Two projections of one input."""
    return linear(x, a, dtype), linear(x, b, dtype)


def swiglu(x: mx.array, w1: Matrix, w3: Matrix, limit: float) -> mx.array:
    """An expert's hidden layer, in x's dtype."""
    return activate(*linear_pair(x, w1, w3, working_dtype(x, x.dtype)), limit).astype(x.dtype)


def activate(gate: mx.array, up: mx.array, limit: float) -> mx.array:
    """Clamped SwiGLU of two products [rows, inner], computed in float32 and given their dtype."""
    clamped = mx.minimum(gate.astype(mx.float32), limit)
    return (clamped * mx.sigmoid(clamped) * mx.clip(up.astype(mx.float32), -limit, limit)).astype(gate.dtype)


def working_dtype(x: mx.array, dtype: mx.Dtype) -> mx.Dtype:
    """What x must be for MLX to sum in float32 and lose nothing of `dtype`. Its GPU sums so whatever the input."""
    return mx.float32 if dtype == mx.float32 or mx.default_device() == mx.cpu else x.dtype


def native_linear(x: mx.array, w: Matrix, dtype: mx.Dtype) -> mx.array:
    """`linear` by one product of MLX's, in which a row's bits may depend on the number of rows."""
    x = x.astype(working_dtype(x, dtype))
    if len(w.shape) == 2:
        return _product(x, w).astype(dtype)
    pieces = mx.unflatten(x, 1, (w.shape[0], -1)).swapaxes(0, 1)
    return _product(pieces, w).swapaxes(0, 1).flatten(1).astype(dtype)


def _native_pair(x: mx.array, a: Matrix, b: Matrix, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    return native_linear(x, a, dtype), native_linear(x, b, dtype)


def _native_swiglu(x: mx.array, w1: Matrix, w3: Matrix, limit: float) -> mx.array:
    return activate(*_native_pair(x, w1, w3, working_dtype(x, x.dtype)), limit).astype(x.dtype)


def _product(x: mx.array, w: Matrix) -> mx.array:
    if w.format != DENSE:
        return mx.quantized_matmul(x, w.arrays[0], **w.packing)
    (weight,) = w.arrays
    if weight.dtype == x.dtype or weight.ndim > 2:
        return x @ weight.astype(x.dtype).swapaxes(-1, -2)
    # In bands, because a float32 copy of the whole head would take 2.65 GB.
    return tiled(lambda band: (x @ band.astype(x.dtype).T).T, 4 * w.shape[-1], weight).T


def _launch_linear(gpu: Launcher, x: mx.array, w: Matrix, dtype: mx.Dtype) -> mx.array:
    return gpu(_plan_linear, x.shape, x.dtype, dtype, w.form)([x, *w.step_arrays])[0]


def _launch_pair(gpu: Launcher, x: mx.array, a: Matrix, b: Matrix, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    y, z = gpu(_plan_linear, x.shape, x.dtype, dtype, a.form, b.form)([x, *a.step_arrays, *b.step_arrays])
    return y, z


def _launch_swiglu(gpu: Launcher, x: mx.array, w1: Matrix, w3: Matrix, limit: float) -> mx.array:
    return gpu(_plan_swiglu, len(x), x.dtype, limit, w1.form, w3.form)([x, *w1.step_arrays, *w3.step_arrays])[0]


def _launch_activate(gpu: Launcher, gate: mx.array, up: mx.array, limit: float) -> mx.array:
    return gpu(_plan_activate, gate.size, gate.dtype, limit)([gate, up])[0].reshape(gate.shape)


def _plan_activate(size: int, dtype: mx.Dtype, limit: float) -> Launch:
    """The output is one row, so that all shapes are one variant: ranks check it together, and their shapes differ."""
    constants: dict[str, Constant] = {"T": dtype, "LIMIT": float(limit)}
    return Launch("activate", ("gate", "up"), {"hidden": ((1, size), dtype)}, constants, *spread(size // 4, 1))


def _plan_linear(shape: Shape, dtype: mx.Dtype, result: mx.Dtype, *forms: Form) -> LaunchOptions | None:
    rows, width = shape
    groups = width // forms[0].columns
    inputs, constants = operands(dtype, rows, width, forms)
    heights = [groups * form.rows for form in forms]
    outputs = {name: ((rows, size), result) for name, size in zip("yz", heights, strict=False)}
    constants |= {"Y": result, "Y_STRIDE": heights[0], "Z_STRIDE": heights[-1]}

    def launch(layout: Layout) -> Launch:
        tiles = sum(layout.tiles(form.rows) for form in forms)
        return Launch("linear", inputs, outputs, constants | layout.constants, (tiles, groups, 1), 32 * layout.simds)

    name = "linear_pair" if len(forms) == 2 else "linear"
    job = step_job(f"{name} to {dtype_name(result)}", rows)
    return options(job, forms, dtype, layouts(forms[0], sum(heights), rows), launch, groups)


def _plan_swiglu(rows: int, dtype: mx.Dtype, limit: float, w1: Form, w3: Form) -> LaunchOptions | None:
    inputs, constants = operands(dtype, rows, w1.columns, (w1, w3))
    outputs = {"y": ((rows, w1.rows), dtype)}
    constants["LIMIT"] = float(limit)

    def launch(layout: Layout) -> Launch:
        grid = 1, layout.tiles(w1.rows), 1
        return Launch("swiglu", inputs, outputs, constants | layout.constants, grid, 32 * layout.simds)

    return options(step_job("swiglu", rows), (w1, w3), dtype, layouts(w1, w1.rows, rows), launch)


def _linear_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    hidden = config.hidden_size
    heads = config.num_attention_heads * config.head_dim
    groups = config.o_groups
    for format, shape, result in (
        (FP8, (heads, config.q_lora_rank), dtype),  # wq_b
        (FP8, (groups, config.o_lora_rank, heads // groups), dtype),  # wo_a
        (FP8, (hidden, groups * config.o_lora_rank), dtype),  # wo_b
        (FP8, (hidden, config.moe_intermediate_size), mx.float32),  # the shared expert's w2
        (DENSE, (config.layers[0].experts, hidden), mx.float32),  # the router
        (DENSE, (config.vocab_size // 8, hidden), mx.float32),  # a part of the head, which whole takes 1.3 GB
    ):
        width = heads if len(shape) == 3 else shape[1]
        yield random_rows((rows, width), dtype), random_matrix(format, shape, tiled=format == FP8), result


def _pair_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    hidden = config.hidden_size
    wq_a = random_matrix(FP8, (config.q_lora_rank, hidden), tiled=True)
    wkv = random_matrix(FP8, (config.head_dim, hidden), 1, tiled=True)
    yield random_rows((rows, hidden), dtype), wq_a, wkv, dtype


def _swiglu_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    shape = config.moe_intermediate_size, config.hidden_size
    pair = (random_matrix(FP8, shape, seed, tiled=True) for seed in range(2))
    yield random_rows((rows, config.hidden_size), dtype), *pair, config.swiglu_limit


def _activate_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    gate, up = (8 * random_rows((rows, config.moe_intermediate_size), dtype, seed) for seed in range(2))
    yield gate, up, config.swiglu_limit


LINEAR = Op(linear, row_args=1, launch=_launch_linear, examples=_linear_examples, native=native_linear, version=2)
LINEAR_PAIR = Op(linear_pair, row_args=1, launch=_launch_pair, examples=_pair_examples, native=_native_pair, version=2)
SWIGLU = Op(swiglu, row_args=1, launch=_launch_swiglu, examples=_swiglu_examples, native=_native_swiglu, version=2)
ACTIVATE = Op(
    activate,
    row_args=2,
    launch=_launch_activate,
    examples=_activate_examples,
    activations=(0, 1),
    batch_invariant=True,
    prefill_rows=(MAX_DECODE_TOKENS + 1,),
)
