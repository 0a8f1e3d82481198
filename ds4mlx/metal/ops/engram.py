"""Engram's gated write into the streams."""

from __future__ import annotations

from collections.abc import Iterator

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import Launch, Launcher, Shape, threads_for
from ds4mlx.metal.op import Arguments, Op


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


def _launch(gpu: Launcher, streams: mx.array, projected: mx.array, weight: mx.array, eps: float) -> mx.array:
    return gpu(_plan, streams.shape, streams.dtype, projected.dtype, eps)([streams, projected, weight])[0]


def _plan(shape: Shape, dtype: mx.Dtype, projected: mx.Dtype, eps: float) -> Launch:
    rows, n, dim = shape
    threads = threads_for(dim // 4)
    return Launch(
        "engram_gate",
        inputs=("streams", "projected", "weight"),
        outputs={"written": (shape, dtype)},
        constants={"T": dtype, "Projected": projected, "STREAMS": n, "DIM": dim, "NORM_EPS": eps, "THREADS": threads},
        threadgroups=(n, rows, 1),
        threads=threads,
    )


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    n = config.hc_mult
    dim = config.hidden_size
    if config.engram:
        streams = draw.normal(rows, n, dim, dtype=dtype)
        projected = draw.normal(rows, (n + 1) * dim, dtype=dtype)
        yield streams, projected, draw.normal(n, dim), config.rms_norm_eps


ENGRAM_GATE = Op(
    engram_gate,
    row_args=2,
    launch=_launch,
    examples=_examples,
    both_phases=True,
    activations=(0, 1),
)
