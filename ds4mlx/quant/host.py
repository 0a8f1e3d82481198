"""Dequantizing in NumPy, for reader threads, which must not touch MLX."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ds4mlx.quant.matrix import DENSE, FP8, Format

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


def dequantize(format: Format, dtype: str, *parts: Bytes) -> Floats:
    """float32 [rows, columns] from the bytes [rows, size] of a matrix's arrays. `dtype` is the last one's."""
    if format == DENSE:
        return _floats(parts[0], dtype)
    codes = _unpack(parts[0], format.bits).reshape(len(parts[0]), -1, format.group)
    if format.mode == "affine":
        scales, biases = (_floats(part, dtype)[..., None] for part in parts[1:])
        values = codes * scales + biases
    else:
        values = (_minifloats(4, 3) if format == FP8 else _minifloats(2, 1)).take(codes)
        values *= np.ldexp(np.float32(1), parts[1].astype(np.int32) - 127)[..., None]
    return values.reshape(len(values), -1)


def _floats(data: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)


def _unpack(data: Bytes, bits: int) -> Bytes:
    """Codes follow each other with no gaps, lowest bit first, so one may straddle two bytes."""
    if bits == 8:
        return data
    byte, shift = np.divmod(np.arange(0, data.shape[1] * 8, bits), 8)
    pairs = data[:, byte] | data.take(byte + 1, axis=1, mode="clip").astype(np.uint16) << 8
    return ((pairs >> shift.astype(np.uint16)) & (1 << bits) - 1).astype(np.uint8)


@cache
def _minifloats(exponent_bits: int, mantissa_bits: int) -> Floats:
    """The value of each code of a small float that has subnormals and no infinities."""
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    magnitudes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
