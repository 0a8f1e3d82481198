"""From a projection to a row of the cache: norm, RoPE, rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import Constant, Launch, Launcher, Shape, spread
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.quant.rows import E2M1_MAX, E4M3_MAX, RowFormat, attention_formats, pack, q4p, unpack


def pack_rows(
    x: mx.array, cos_sin: mx.array, norm: mx.array | None, eps: float, hadamard: bool, format: RowFormat
) -> mx.array:
    """x [rows, count * width] to uint8 [rows, count * nbytes]. Each piece is normed, if there is a `norm` [width],
    rotated by its row's `cos_sin`, put through the Hadamard transform, if asked, and rounded; all in float32.
    """
    x = mx.unflatten(x, 1, (-1, format.width)).astype(mx.float32)
    if norm is not None:
        x = mx.fast.rms_norm(x, norm.astype(mx.float32), eps)
    x = rotate(x, cos_sin)
    return pack(mx.hadamard_transform(x) if hadamard else x, format).flatten(1)


def rotate(x: mx.array, cos_sin: mx.array, back: bool = False) -> mx.array:
    """RoPE on the last channels of float32 x [rows, count, width]. `cos_sin` [rows, dims] is cos, sin, cos, sin..."""
    dims = cos_sin.shape[1]
    turns = cos_sin.view(mx.complex64)[:, None]
    rotated = x[..., -dims:].view(mx.complex64) * (turns.conj() if back else turns)
    return mx.concatenate([x[..., :-dims], rotated.view(mx.float32)], axis=-1)


def format_constants(name: str, format: RowFormat) -> dict[str, Constant]:
    """A format as formats.h's `FORMAT(name)` expects it."""
    return {
        f"{name}_BITS": format.bits,
        f"{name}_BLOCK": format.block,
        f"{name}_E4M3_SCALE": format.scale == "e4m3",
        f"{name}_TAIL_OFFSET": format.tail_offset,
        f"{name}_SCALE_OFFSET": format.scale_offset,
        f"{name}_BYTES": format.nbytes,
    }


def _launch(
    gpu: Launcher, x: mx.array, cos_sin: mx.array, norm: mx.array | None, eps: float, hadamard: bool, format: RowFormat
) -> mx.array:
    launch = gpu(_plan, x.shape, x.dtype, cos_sin.shape[1], None if norm is None else eps, hadamard, format)
    return launch([x, cos_sin] if norm is None else [x, cos_sin, norm])[0]


def _plan(
    shape: Shape, dtype: mx.Dtype, rotary: int, eps: float | None, hadamard: bool, format: RowFormat
) -> Launch | None:
    if hadamard and format.width not in (32, 64, 128, 256):  # the kernel's butterflies stay inside one SIMD group
        return None
    rows = shape[0]
    pieces = shape[1] // format.width
    constants = format_constants("ROW", format)
    constants |= {"T": dtype, "WIDTH": format.width, "ROTARY": rotary}
    constants |= {"FLOOR": format.floor, "TOP": E4M3_MAX if format.bits == 8 else E2M1_MAX}
    if eps is not None:
        constants["NORM_EPS"] = eps
    if hadamard:
        constants["HADAMARD_SCALE"] = format.width**-0.5
    inputs = ("x", "cos_sin") if eps is None else ("x", "cos_sin", "norm")
    outputs = {"packed": ((rows, pieces * format.nbytes), mx.uint8)}
    return Launch("pack_rows", inputs, outputs, constants, *spread(format.width // 8, pieces, rows))


def _agrees(got: mx.array, expected: mx.array, args: Arguments) -> bool:
    """A last bit can tip a code or a scale, so a few blocks may differ, by no more than the grid's widest step."""
    format: RowFormat = args[-1]
    size = math.gcd(format.block, format.width)
    ours, theirs = (unpack(packed.reshape(-1, format.nbytes), format).reshape(-1, size) for packed in (got, expected))
    step = mx.maximum(mx.abs(theirs).max(axis=1, keepdims=True), format.floor) / (2 if format.bits == 4 else 8)
    tipped = (ours != theirs).any(axis=1)
    return bool((mx.abs(ours - theirs) <= step).all()) and bool(tipped.sum() <= 1 + tipped.size // 100)


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    eps = config.rms_norm_eps
    generation = config.generation
    cos_sin = draw.cos_sin(rows, config.layers[0].rope.dims)
    window, compressed = attention_formats(config)
    key = q4p(config.index_head_dim)
    for format, pieces, normed, hadamard in (
        (window, 1, True, False),
        (compressed, 1, False, False),
        (key, 1, generation.index_keys == "projected", generation.index_hadamard),
        (key, config.index_n_heads, False, generation.index_hadamard),
    ):
        norm = draw.normal(format.width, dtype=dtype, mean=1, spread=0.2) if normed else None
        yield draw.normal(rows, pieces * format.width, dtype=dtype), cos_sin, norm, eps, hadamard, format


PACK_ROWS = Op(
    pack_rows,
    row_args=2,
    launch=_launch,
    examples=_examples,
    agrees=_agrees,
    both_phases=True,
    batch_invariant=True,
)
