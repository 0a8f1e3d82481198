"""Seeded random arguments on which a kernel is compared with its reference."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ds4mlx.quant.matrix import DENSE, FP8, SCALE_TILE, Format, Matrix
from ds4mlx.quant.rows import RowFormat, Rows, pack

_OUTLIER = 400  # standard deviations, as in real activations
_OUTLIER_SHARE = 1 / 512


class RandomInputs:
    """A seeded source of arrays of the kinds that the operations take."""

    def __init__(self, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)

    def normal(self, *shape: int, dtype: mx.Dtype = mx.float32, mean: float = 0, spread: float = 1) -> mx.array:
        return mx.array(mean + spread * self._random.standard_normal(shape, np.float32), dtype)

    def heavy_tailed(self, *shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        """Like activations: normal but for a few large outliers, with a scale that differs from row to row."""
        values = self._random.standard_normal(shape, np.float32)
        values[self._random.random(shape, np.float32) < _OUTLIER_SHARE] *= _OUTLIER
        scales = 2 ** self._random.uniform(-6, 1, (shape[0], *[1] * (len(shape) - 1)))
        return mx.array((values * scales).astype(np.float32), dtype)

    def shares(self, *shape: int) -> mx.array:
        """float32, between 0 and 1."""
        return mx.array(self._random.random(shape, np.float32))

    def cos_sin(self, rows: int, dims: int) -> mx.array:
        """A rotation for each row: cos, sin, cos, sin..."""
        return mx.array(np.exp(2j * np.pi * self._random.random((rows, dims // 2))).astype("c8").view("f4"))

    def rows(self, count: int, format: RowFormat) -> Rows:
        return Rows(pack(self.normal(count, format.width), format), format)

    def ids(self, rows: int, count: int, among: int, padded: bool = True) -> mx.array:
        """int32 [rows, count], ascending in each row. If `padded`, rows end in different numbers of -1."""
        ids = np.sort(self._random.random((rows, among)).argsort()[:, :count]).astype(np.int32)
        if padded:
            ids[np.arange(count) >= count - (np.arange(rows)[:, None] + 1) * count // (rows + 2)] = -1
        return mx.array(ids)


def random_rows(shape: Sequence[int], dtype: mx.Dtype, seed: int = 0) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


def random_slots(rows: int, chosen: int, experts: int, seed: int = 0) -> mx.array:
    """Different experts within a row; rows may share some."""
    scores = np.random.default_rng(seed).random((rows, experts))
    return mx.array(scores.argsort()[:, :chosen].astype(np.int32))


def random_matrix(
    format: Format, shape: Sequence[int], seed: int = 0, dtype: mx.Dtype = mx.bfloat16, tiled: bool = False
) -> Matrix:
    """Every code occurs, but for FP8's NaNs. `dtype` is that of dense weights, or of affine scales.

    If `tiled`, FP8 rows share their scales as the releases' do, provided that they make whole tiles.
    """
    random = np.random.default_rng(seed)
    *leading, columns = shape
    codes = random.integers(256, size=(*leading, columns * (format.bits or 8) // 8), dtype=np.uint8)
    if format == DENSE:
        arrays = [mx.array(codes.view(np.int8)).astype(dtype) * (columns**-0.5 / 74)]
    elif format.mode == "affine":
        steps = random.uniform(-5, 5, (*leading, columns // format.group)) * columns**-0.5 / 2**format.bits
        scaling = (mx.array(steps * factor, dtype) for factor in (1, (1 - 2**format.bits) / 2))
        arrays = [mx.array(codes.view(np.uint32)), *scaling]
    else:
        if format == FP8:
            codes[codes & 0x7F == 0x7F] = 0
        middle = 127 - round(math.log2((100 if format == FP8 else 3) * math.sqrt(columns)))  # by the codes' RMS
        exponents = random.integers(middle - 1, middle + 2, (*leading, columns // format.group), dtype=np.uint8)
        arrays = [mx.array(codes.view(np.uint32)), mx.array(exponents)]
    if tiled and leading[-1] % SCALE_TILE == 0:
        tiles = mx.contiguous(arrays[1][..., ::SCALE_TILE, :])
        arrays[1] = mx.repeat(tiles, SCALE_TILE, axis=-2)
        mx.eval(arrays)
        return Matrix(format, *arrays).with_tile_scales(tiles)
    mx.eval(arrays)
    return Matrix(format, *arrays)
