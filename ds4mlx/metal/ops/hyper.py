"""Hyper-connections: how a sublayer reads from the n residual streams, [rows, n, dim], and writes back to them.

The coefficients are float32: `pre` and `post` [rows, n], and `comb` [rows, from, to].
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import Constant, Launch, Launcher, Shape, spread, threads_for
from ds4mlx.metal.op import Arguments, Op, close
from ds4mlx.metal.ops.matmul import dense_product
from ds4mlx.metal.ops.matvec import linear
from ds4mlx.quant.matrix import DENSE, Matrix


class Mixer(NamedTuple):
    """The parameters of one sublayer's hyper-connection."""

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
    post: mx.array | None,
    comb: mx.array | None,
    pre: mx.array | None,
    mixer: Mixer,
) -> tuple[mx.array, mx.array, mx.array, mx.array, mx.array]:
    """All that lies between two sublayers: the write of the last one's output `y`, if any, then the next one's input.

    Returns the streams, the normed input [rows, dim], and the new pre, post and comb. The input is summed with the
    `pre` that is given (V4.1: the last sublayer's), or else with the new one (V4).
    """
    if y is not None:
        assert post is not None and comb is not None
        streams = hc_write(streams, y, post, comb)
    n = streams.shape[1]
    eps = mixer.eps
    flat = mx.fast.rms_norm(streams.flatten(1).astype(mx.float32), None, mixer.norm_eps)
    z = _projected(flat, mixer.fn)
    scale = mixer.scale[mx.array([0] * n + [1] * n + [2] * n * n)]
    z_pre, z_post, z_comb = (z * scale + mixer.base).split((n, 2 * n), axis=1)
    new_pre = mx.sigmoid(z_pre) + eps
    new_post = 2 * mx.sigmoid(z_post)
    new_comb = _sinkhorn(mx.softmax(z_comb.reshape(-1, n, n), axis=2) + eps, eps, mixer.iterations)
    x = mx.fast.rms_norm(hc_read(streams, new_pre if pre is None else pre), mixer.norm, mixer.norm_eps)
    return streams, x, new_pre, new_post, new_comb


def hc_write(streams: mx.array, y: mx.array, post: mx.array, comb: mx.array) -> mx.array:
    """Stream j becomes post[j] * y plus the sum over i of comb[i, j] * stream i. y is first rounded to their dtype."""
    return _mixed(comb.swapaxes(1, 2), streams, post[:, :, None] * y.astype(streams.dtype)[:, None])


def hc_read(streams: mx.array, pre: mx.array) -> mx.array:
    """The streams' weighted sum, [rows, dim], in their dtype."""
    return _mixed(pre[:, None], streams, mx.array(0.0)).squeeze(1)


def _projected(flat: mx.array, fn: mx.array) -> mx.array:
    """`flat` times the mixer's matrix, with bits that do not depend on the other rows."""
    if mx.default_device() == mx.cpu:
        return (flat[:, None] @ fn.T[None]).squeeze(1)
    product = linear if len(flat) <= MAX_DECODE_TOKENS else dense_product
    return product(flat, Matrix(DENSE, fn), mx.float32)


# A CPU pays for each operation, so there the two functions below use matmuls. On a GPU they use elementwise
# operations, which are batch-invariant, and which `mx.compile` fuses with their neighbours.


def _mixed(weights: mx.array, streams: mx.array, total: mx.array) -> mx.array:
    """`total` plus weights [rows, count, n] times the streams, in the streams' dtype."""
    if mx.default_device() == mx.cpu:
        return mx.addmm(total, weights, streams).astype(streams.dtype)
    for i in range(streams.shape[1]):
        total = total + weights[:, :, i : i + 1] * streams[:, i : i + 1]
    return total.astype(streams.dtype)


def _sinkhorn(comb: mx.array, eps: float, iterations: int) -> mx.array:
    """Normalize columns, then rows and columns in turn, towards a doubly stochastic matrix."""
    delta = mx.array(eps)
    deltas = mx.full(comb.shape, eps)
    ones = mx.ones(comb.shape)
    for axis in [1] + [2, 1] * (iterations - 1):
        if mx.default_device() == mx.cpu:
            sums = mx.addmm(deltas, ones, comb) if axis == 1 else mx.addmm(deltas, comb, ones)
        else:
            sums = reduce(mx.add, comb.split(comb.shape[axis], axis)) + delta
        comb = comb / sums
    return comb


def _input_agrees(got: tuple[mx.array, ...], expected: tuple[mx.array, ...], args: Arguments) -> bool:
    """An outlier in the streams that rounds the other way moves all else, so that is judged on the kernel's streams."""
    *_, pre, mixer = args
    return close(got[0], expected[0], args) and close(got, hc_input(got[0], None, None, None, pre, mixer), args)


def _launch_input(
    gpu: Launcher,
    streams: mx.array,
    y: mx.array | None,
    post: mx.array | None,
    comb: mx.array | None,
    pre: mx.array | None,
    mixer: Mixer,
) -> tuple[mx.array, mx.array, mx.array, mx.array, mx.array]:
    """Given `pre`, the input is the only launch that the sublayer waits for. The other two run beside its work."""
    fn, scale, base, norm, norm_eps, eps, iterations = mixer
    sizes = streams.shape, streams.dtype
    write = [] if y is None else [y, post, comb]
    y_dtype = None if y is None else y.dtype
    if pre is None:
        shares, *written = gpu(_plan_project, *sizes, y_dtype)([streams, fn, *write])
        (streams,) = written or [streams]
        (x,) = gpu(_plan_input, *sizes, None, False, norm_eps, eps)([streams, norm, shares, scale, base])
    else:
        x, *written = gpu(_plan_input, *sizes, y_dtype, True, norm_eps, eps)([streams, norm, pre, *write])
        (streams,) = written or [streams]
        (shares,) = gpu(_plan_project, *sizes, None)([streams, fn])
    pre, post, comb = gpu(_plan_coefficients, *sizes, norm_eps, eps, iterations)([shares, scale, base])
    return streams, x, pre, post, comb


def _launch_write(gpu: Launcher, streams: mx.array, y: mx.array, post: mx.array, comb: mx.array) -> mx.array:
    return gpu(_plan_write, streams.shape, streams.dtype, y.dtype)([streams, y, post, comb])[0]


def _launch_read(gpu: Launcher, streams: mx.array, pre: mx.array) -> mx.array:
    return gpu(_plan_read, streams.shape, streams.dtype)([streams, pre])[0]


def _slice(shape: Shape) -> int:
    """Channels for each threadgroup of the projection. 64 make the release's 80 threadgroups."""
    _, n, dim = shape
    return 64 if dim % 64 == 0 and n <= 4 else 32


def _sizes(shape: Shape, dtype: mx.Dtype) -> dict[str, Constant]:
    _, n, dim = shape
    return {"T": dtype, "STREAMS": n, "DIM": dim, "MIXES": n * (2 + n), "SLICE": _slice(shape)}


def _plan_project(shape: Shape, dtype: mx.Dtype, y_dtype: mx.Dtype | None) -> Launch | None:
    rows, n, dim = shape
    if n > 8:  # a slice of `fn` would not fit in registers
        return None
    slices = dim // _slice(shape)
    writes = y_dtype is not None
    return Launch(
        "hc_project",
        inputs=("streams", "fn", "y", "post", "comb") if writes else ("streams", "fn"),
        outputs={"shares": ((rows, n * (2 + n) + 1, slices), mx.float32)}
        | ({"written": (shape, dtype)} if writes else {}),
        constants={
            **_sizes(shape, dtype),
            "Y": y_dtype or dtype,
            "WRITES": writes,
            "MAX_DECODE_TOKENS": MAX_DECODE_TOKENS,
            "THREADS": 256,
        },
        threadgroups=(slices, math.ceil(rows / MAX_DECODE_TOKENS), 1),
        threads=256,
    )


def _plan_input(
    shape: Shape, dtype: mx.Dtype, y_dtype: mx.Dtype | None, given: bool, norm_eps: float, eps: float
) -> Launch:
    rows, _, dim = shape
    threads = threads_for(dim // 4)
    writes = y_dtype is not None
    reading = ("pre",) if given else ("shares", "scale", "base")
    return Launch(
        "hc_input",
        inputs=("streams", "norm", *reading) + (("y", "post", "comb") if writes else ()),
        outputs={"x": ((rows, dim), dtype)} | ({"written": (shape, dtype)} if writes else {}),
        constants={
            **_sizes(shape, dtype),
            "Y": y_dtype or dtype,
            "WRITES": writes,
            "READ_GIVEN": given,
            "NORM_EPS": norm_eps,
            "EPS": eps,
            "THREADS": threads,
        },
        threadgroups=(rows, 1, 1),
        threads=threads,
    )


def _plan_coefficients(shape: Shape, dtype: mx.Dtype, norm_eps: float, eps: float, iterations: int) -> Launch:
    rows, n, dim = shape
    threads = threads_for(dim // 4)
    constants = {"NORM_EPS": norm_eps, "EPS": eps, "ITERATIONS": iterations, "THREADS": threads}
    return Launch(
        "hc_coefficients",
        inputs=("shares", "scale", "base"),
        outputs={
            "next_read": ((rows, n), mx.float32),
            "next_gain": ((rows, n), mx.float32),
            "next_carry": ((rows, n, n), mx.float32),
        },
        constants=_sizes(shape, dtype) | constants,
        threadgroups=(rows, 1, 1),
        threads=threads,
    )


def _plan_write(shape: Shape, dtype: mx.Dtype, y_dtype: mx.Dtype) -> Launch:
    inputs = ("streams", "y", "post", "comb")
    constants = _sizes(shape, dtype) | {"Y": y_dtype}
    return Launch("hc_write", inputs, {"written": (shape, dtype)}, constants, *spread(shape[2] // 4, shape[0]))


def _plan_read(shape: Shape, dtype: mx.Dtype) -> Launch:
    rows, _, dim = shape
    constants = _sizes(shape, dtype)
    return Launch("hc_read", ("streams", "pre"), {"x": ((rows, dim), dtype)}, constants, *spread(dim // 4, rows))


def _write_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    n = config.hc_mult
    dim = config.hidden_size
    for y_dtype in dict.fromkeys((dtype, mx.float32)):
        streams = draw.normal(rows, n, dim, dtype=dtype)
        y = draw.normal(rows, dim, dtype=y_dtype)
        yield streams, y, 2 * draw.shares(rows, n), draw.shares(rows, n, n)


def _read_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    yield draw.normal(rows, config.hc_mult, config.hidden_size, dtype=dtype), draw.shares(rows, config.hc_mult)


def _input_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs(1)
    n = config.hc_mult
    dim = config.hidden_size
    mixer = Mixer(
        fn=draw.normal(n * (2 + n), n * dim, spread=(n * dim) ** -0.5),
        scale=0.5 + draw.shares(3),
        base=draw.normal(n * (2 + n)),
        norm=draw.normal(dim, dtype=dtype, mean=1, spread=0.2),
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        iterations=config.hc_sinkhorn_iters,
    )
    pre = draw.shares(rows, n) if config.generation.stream_read == "previous" else None
    for write in _write_examples(config, rows, dtype):
        yield *write, pre, mixer
    yield write[0], None, None, None, pre, mixer


HC_INPUT = Op(
    hc_input,
    row_args=5,
    launch=_launch_input,
    examples=_input_examples,
    agrees=_input_agrees,
    both_phases=True,
    activations=(0, 1),
    batch_invariant=True,
    version=2,
)
HC_WRITE = Op(
    hc_write,
    row_args=4,
    launch=_launch_write,
    examples=_write_examples,
    both_phases=True,
    activations=(0, 1),
    batch_invariant=True,
    version=2,
)
HC_READ = Op(
    hc_read,
    row_args=2,
    launch=_launch_read,
    examples=_read_examples,
    both_phases=True,
    batch_invariant=True,
    version=2,
)
