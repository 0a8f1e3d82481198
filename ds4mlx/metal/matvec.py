"""Products with dense weights, in any of their formats."""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.config import STEP_ROWS
from ds4mlx.metal.op import Op
from ds4mlx.metal.tiles import by_row, tiled
from ds4mlx.quant.matrix import DENSE, Matrix


def linear(x: mx.array, w: Matrix, dtype: mx.Dtype) -> mx.array:
    """x [rows, in] times w [out, in], summed in float32, as `dtype` [rows, out].

    With a stack w [groups, out, in], each group takes its own piece of x [rows, groups * in], and the products are
    joined as [rows, groups * out].
    """
    if 1 < len(x) <= STEP_ROWS:
        return by_row(lambda row: linear(row, w, dtype), x)
    x = x.astype(working_dtype(x, dtype))
    if len(w.shape) == 2:
        return _product(x, w).astype(dtype)
    pieces = mx.unflatten(x, 1, (w.shape[0], -1)).swapaxes(0, 1)
    return _product(pieces, w).swapaxes(0, 1).flatten(1).astype(dtype)


def linear_pair(x: mx.array, a: Matrix, b: Matrix, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """Two projections of one input."""
    return linear(x, a, dtype), linear(x, b, dtype)


def swiglu(x: mx.array, w1: Matrix, w3: Matrix, limit: float) -> mx.array:
    """An expert's hidden layer, in x's dtype."""
    return activate(*linear_pair(x, w1, w3, working_dtype(x, x.dtype)), limit).astype(x.dtype)


def activate(gate: mx.array, up: mx.array, limit: float) -> mx.array:
    """Clamped SwiGLU, in float32."""
    gate = mx.minimum(gate.astype(mx.float32), limit)
    return gate * mx.sigmoid(gate) * mx.clip(up.astype(mx.float32), -limit, limit)


def working_dtype(x: mx.array, dtype: mx.Dtype) -> mx.Dtype:
    """What x must be for MLX to sum in float32 and lose nothing of `dtype`. Its GPU sums so whatever the input."""
    return mx.float32 if dtype == mx.float32 or mx.default_device() == mx.cpu else x.dtype


def _product(x: mx.array, w: Matrix) -> mx.array:
    if w.format != DENSE:
        return mx.quantized_matmul(x, w.arrays[0], **w.packing)
    (weight,) = w.arrays
    if weight.dtype == x.dtype or weight.ndim > 2:
        return x @ weight.astype(x.dtype).swapaxes(-1, -2)
    # In bands, because a float32 copy of the whole head would take 2.65 GB.
    return tiled(lambda band: (x @ band.astype(x.dtype).T).T, 4 * w.shape[-1], weight).T


LINEAR = Op(linear, row_args=1)
LINEAR_PAIR = Op(linear_pair, row_args=1)
SWIGLU = Op(swiglu, row_args=1)
