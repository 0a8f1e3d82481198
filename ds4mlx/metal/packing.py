"""From a projection to a row of the cache: norm, RoPE, rounding."""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.metal.op import Op
from ds4mlx.quant.rows import RowFormat, pack


def pack_rows(
    x: mx.array, turn: mx.array, norm: mx.array | None, eps: float, hadamard: bool, format: RowFormat
) -> mx.array:
    """x [rows, count * width] to uint8 [rows, count * nbytes]. Each piece is normed, if there is a `norm` [width],
    rotated by its row's `turn`, put through the Hadamard transform, if asked, and rounded; all in float32.
    """
    x = mx.unflatten(x, 1, (-1, format.width)).astype(mx.float32)
    if norm is not None:
        x = mx.fast.rms_norm(x, norm.astype(mx.float32), eps)
    x = rotate(x, turn)
    return pack(mx.hadamard_transform(x) if hadamard else x, format).flatten(1)


def rotate(x: mx.array, turn: mx.array, back: bool = False) -> mx.array:
    """RoPE on the last channels of x [rows, count, width]. `turn` is float32 [rows, dims]: cos, sin, cos, sin..."""
    dims = turn.shape[1]
    cos, sin = turn[:, None, 0::2], -turn[:, None, 1::2] if back else turn[:, None, 1::2]
    real, imaginary = x[..., -dims::2], x[..., 1 - dims :: 2]
    turned = mx.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1)
    return mx.concatenate([x[..., :-dims], turned.flatten(-2)], axis=-1)


PACK_ROWS = Op(pack_rows, row_args=2)
