"""Engram's gated write into the streams."""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.metal.op import Op


def engram_gate(streams: mx.array, projected: mx.array, weight: mx.array, eps: float) -> mx.array:
    """Each of the n streams, [rows, n, dim], takes as much of a value as it agrees with its own key.

    `projected` [rows, (n + 1) * dim] is the n keys, then the value. `weight` is float32 [n, dim].
    """
    _, n, dim = streams.shape
    keys, value = mx.unflatten(projected, 1, (n + 1, dim)).astype(mx.float32).split((n,), axis=1)
    x = streams.astype(mx.float32)
    match = (mx.fast.rms_norm(x, None, eps) * weight * mx.fast.rms_norm(keys, None, eps)).sum(axis=2, keepdims=True)
    root = mx.sqrt(mx.maximum(mx.abs(match) * dim**-0.5, 1e-6))
    return (x + mx.sigmoid(mx.where(match < 0, -root, root)) * value).astype(streams.dtype)


ENGRAM_GATE = Op(engram_gate, row_args=2)
