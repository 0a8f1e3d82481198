"""Hyper-connections: how a sublayer reads from the n residual streams, [rows, n, dim], and writes back to them.

The coefficients are float32: `read` and `gain` [rows, n], and `carry` [rows, from, to].
"""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx

from ds4mlx.metal.matvec import linear
from ds4mlx.metal.op import Op
from ds4mlx.quant.matrix import DENSE, Matrix


class Mixer(NamedTuple):
    """One sublayer's parameters."""

    fn: mx.array  # float32 [2n + n², n * dim]
    scale: mx.array  # float32 [3]
    base: mx.array  # float32 [2n + n²]
    norm: mx.array  # [dim], in the streams' dtype
    norm_eps: float
    eps: float
    iterations: int


def hc_input(
    streams: mx.array,
    y: mx.array | None,
    gain: mx.array | None,
    carry: mx.array | None,
    read: mx.array | None,
    mixer: Mixer,
) -> tuple[mx.array, mx.array, mx.array, mx.array, mx.array]:
    """All that lies between two sublayers: the write of the last one's output `y`, if any, then the next one's input.

    Returns the streams, the normed input [rows, dim], and the new read, gain and carry. The input is summed with the
    `read` that is given (V4.1: the last sublayer's), or else with the new one (V4).
    """
    if y is not None:
        assert gain is not None and carry is not None
        streams = hc_write(streams, y, gain, carry)
    n, eps = streams.shape[1], mixer.eps
    flat = mx.fast.rms_norm(streams.flatten(1).astype(mx.float32), None, mixer.norm_eps)
    z = linear(flat, Matrix(DENSE, mixer.fn), mx.float32)
    parts = zip(z.split((n, 2 * n), axis=1), mixer.scale.split(3), mixer.base.split((n, 2 * n)), strict=True)
    z_read, z_gain, z_carry = (part * scale + base for part, scale, base in parts)
    new_read, new_gain = mx.sigmoid(z_read) + eps, 2 * mx.sigmoid(z_gain)
    new_carry = _sinkhorn(mx.softmax(z_carry.reshape(-1, n, n), axis=2) + eps, eps, mixer.iterations)
    x = mx.fast.rms_norm(hc_read(streams, new_read if read is None else read), mixer.norm, mixer.norm_eps)
    return streams, x, new_read, new_gain, new_carry


def hc_write(streams: mx.array, y: mx.array, gain: mx.array, carry: mx.array) -> mx.array:
    """Stream j becomes gain[j] * y plus the sum over i of carry[i, j] * stream i. y is first rounded to their dtype."""
    total = gain[:, :, None] * y.astype(streams.dtype)[:, None]
    for i in range(streams.shape[1]):
        total = total + carry[:, i : i + 1].swapaxes(1, 2) * streams[:, i : i + 1]
    return total.astype(streams.dtype)


def hc_read(streams: mx.array, read: mx.array) -> mx.array:
    """The streams' weighted sum, [rows, dim], in their dtype."""
    return (read[:, :, None] * streams).sum(axis=1).astype(streams.dtype)


def _sinkhorn(carry: mx.array, eps: float, iterations: int) -> mx.array:
    """Normalize columns, then rows and columns in turn, towards a doubly stochastic matrix."""
    delta = mx.array(eps)
    for axis in [1] + [2, 1] * (iterations - 1):
        carry = carry / (carry.sum(axis=axis, keepdims=True) + delta)
    return carry


HC_INPUT = Op(hc_input, row_args=5)
HC_WRITE = Op(hc_write, row_args=4)
HC_READ = Op(hc_read, row_args=2)
