"""Seeded random arguments on which a kernel is compared with its twin."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from ds4mlx.quant.rows import RowFormat, Rows, pack


class Samples:
    def __init__(self, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)

    def normal(self, *shape: int, dtype: mx.Dtype = mx.float32, mean: float = 0, spread: float = 1) -> mx.array:
        return mx.array(mean + spread * self._random.standard_normal(shape, np.float32), dtype)

    def shares(self, *shape: int) -> mx.array:
        """float32, between 0 and 1."""
        return mx.array(self._random.random(shape, np.float32))

    def turn(self, rows: int, dims: int) -> mx.array:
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
