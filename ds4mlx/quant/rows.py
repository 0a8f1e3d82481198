"""The cache's row formats. The model was trained with this rounding, so packing loses nothing that it expects.

`mx.quantize` has the same grids but not the floors under the scales, so the encoders are our own.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import mlx.core as mx

from ds4mlx.config import Config

E4M3_MAX = 448.0
E2M1_MAX = 6.0


class RowFormat(NamedTuple):
    """The layout of a KV cache row of `width` channels: codes, a BF16 tail, scales, and padding to 4 bytes.

    Codes are E4M3 (8 bits) or E2M1 (4 bits; the even channel in the low nibble), with one scale for each `block`.
    """

    width: int
    bits: Literal[4, 8]
    block: int
    scale: Literal["e8m0", "e4m3"]
    floor: float  # a block's largest magnitude counts as at least this
    tail: int = 0  # the last channels are not coded but kept as BF16

    @property
    def coded(self) -> int:
        return self.width - self.tail

    @property
    def tail_offset(self) -> int:
        return self.coded * self.bits // 8

    @property
    def scale_offset(self) -> int:
        return self.tail_offset + 2 * self.tail

    @property
    def nbytes(self) -> int:
        return -(-(self.scale_offset + self.coded // self.block) // 4) * 4


def q8(width: int, block: int = 32, tail: int = 0) -> RowFormat:
    return RowFormat(width, 8, block, "e8m0", 1e-4, tail)


def q4p(width: int) -> RowFormat:
    return RowFormat(width, 4, 32, "e8m0", E2M1_MAX * 2.0**-126)


def q4e(width: int) -> RowFormat:
    return RowFormat(width, 4, 16, "e4m3", E2M1_MAX * 2.0**-9)


class AttentionFormats(NamedTuple):
    """The formats of a model's sliding-window rows and of its compressed rows."""

    window: RowFormat
    compressed: RowFormat


def attention_formats(config: Config) -> AttentionFormats:
    if config.generation.kv_format == "fp8 window, fp4 compressed":
        return AttentionFormats(q8(config.head_dim), q4e(config.head_dim))
    both = q8(config.head_dim, block=64, tail=config.layers[0].rope.dims)
    return AttentionFormats(both, both)


class Rows(NamedTuple):
    """Quantized KV cache rows with their format: uint8 [count, format.nbytes]."""

    data: mx.array
    format: RowFormat


def pack(x: mx.array, format: RowFormat) -> mx.array:
    """Round float32 [..., width] to uint8 [..., nbytes]."""
    blocks = mx.unflatten(x[..., : format.coded], -1, (-1, format.block))
    peak = mx.maximum(mx.abs(blocks).max(axis=-1, keepdims=True), format.floor)
    top = E4M3_MAX if format.bits == 8 else E2M1_MAX
    scales = _exponent_above(peak, top) if format.scale == "e8m0" else mx.to_fp8(peak / top)
    scaled = mx.clip(blocks / _scale_values(scales, format), -top, top).flatten(-2)
    parts = [mx.to_fp8(scaled) if format.bits == 8 else _to_fp4(scaled), scales.squeeze(-1)]
    if format.tail:
        parts.insert(1, x[..., format.coded :].astype(mx.bfloat16).view(mx.uint8))
    if padding := format.nbytes - sum(part.shape[-1] for part in parts):
        parts.append(mx.zeros((*x.shape[:-1], padding), mx.uint8))
    return mx.concatenate(parts, axis=-1)


def unpack(rows: mx.array, format: RowFormat) -> mx.array:
    """The float32 [..., width] values of uint8 [..., nbytes]."""
    codes = rows[..., : format.tail_offset]
    scales = rows[..., format.scale_offset :][..., : format.coded // format.block, None]
    values = mx.from_fp8(codes, mx.float32) if format.bits == 8 else _from_fp4(codes)
    values = (mx.unflatten(values, -1, (-1, format.block)) * _scale_values(scales, format)).flatten(-2)
    if not format.tail:
        return values
    tail = mx.contiguous(rows[..., format.tail_offset : format.scale_offset]).view(mx.bfloat16)
    return mx.concatenate([values, tail.astype(mx.float32)], axis=-1)


def dots(x: mx.array, rows: mx.array, format: RowFormat, transpose: bool = True) -> mx.array:
    """float32 x [..., n, width] times 4-bit rows [..., count, nbytes], left packed: they are MLX's mxfp4 or nvfp4.

    Without `transpose`, x is [..., n, count], and weights a sum of the rows.
    """
    codes = rows.view(mx.uint32)[..., : format.tail_offset // 4]
    scales = rows[..., format.scale_offset :][..., : format.width // format.block]
    return mx.quantized_matmul(
        x, codes, scales, transpose=transpose, mode="mxfp4" if format.scale == "e8m0" else "nvfp4"
    )


def _exponent_above(peak: mx.array, top: float) -> mx.array:
    """The E8M0 code of the smallest power of two that is at least peak / top. A log2 would not be exact."""
    one = 0x3F800000
    top_bits = {E4M3_MAX: 0x43E00000, E2M1_MAX: 0x40C00000}[top]
    return ((peak.view(mx.int32) + (one - top_bits + 0x7FFFFF)) >> 23).astype(mx.uint8)


def _scale_values(scales: mx.array, format: RowFormat) -> mx.array:
    if format.scale == "e4m3":
        return mx.from_fp8(scales, mx.float32)
    return (scales.astype(mx.uint32) << 23).view(mx.float32)


def _to_fp4(x: mx.array) -> mx.array:
    # E2M1 steps by 0.5 up to 2, by 1 up to 4, then by 2. `round` ties to even, and each offset is even.
    size = mx.abs(x)
    codes = mx.where(size < 2, mx.round(size * 2), mx.where(size < 4, mx.round(size) + 2, mx.round(size / 2) + 4))
    codes = (codes + 8 * (x < 0)).astype(mx.uint8)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def _from_fp4(codes: mx.array) -> mx.array:
    # Moved to the matching bits of an E4M3 byte, a nibble reads as 2^-6 of its value, subnormals included.
    low = ((codes & 0x07) << 2) | ((codes & 0x08) << 4)
    high = ((codes & 0x70) >> 2) | (codes & 0x80)
    pairs = low.astype(mx.uint16) | (high.astype(mx.uint16) << 8)
    return mx.from_fp8(pairs.view(mx.uint8), mx.float32) * 64
