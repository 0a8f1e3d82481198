"""Weights for a config that has no files: random ones to time, and placeholders to trace."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.checkpoint.rows import PendingRows, RowReader
from ds4mlx.checkpoint.schema import projection_shapes, schema, vision_schema
from ds4mlx.checkpoint.stored import DTYPES, allocate, bytes_of, layout
from ds4mlx.checkpoint.weights import ALL, Weights, compact_scales
from ds4mlx.config import Config
from ds4mlx.quant.matrix import DENSE, FP4, FP8, SCALE_TILE, ExpertStack, Form, Matrix

_RELEASED = {"BF16": (DENSE, mx.bfloat16), "FP8": (FP8, mx.uint8), "FP4": (FP4, mx.uint8)}
_PATTERN = 1_000_003  # items, repeated to fill a matrix; a prime, so that rows and experts differ


class PlaceholderWeights(Weights):
    """Every array is one number broadcast to the released shape and dtype, so a whole model takes no memory."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._schema = schema(config) | vision_schema(config)

    def array(self, name: str) -> mx.array:
        entry = self._schema[self.prefix + name]
        return _broadcast(entry.shape, DTYPES[entry.released])

    def matrix(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Matrix:
        entry = self._schema[self.prefix + name]
        height, width = (len(range(size)[part]) for size, part in zip(entry.shape, (rows, columns), strict=True))
        format, dtype = _RELEASED[entry.released]
        return self._matrix(entry.name, Form(format, height, width, dtype))

    def quantized(self, matrix: Matrix, form: Form) -> Matrix:
        return self._matrix("quantized", form)

    def experts(self, name: str, ids: Sequence[int] | None = None) -> ExpertStack:
        entry = self._schema[self.prefix + name]
        count = entry.shape[0] if ids is None else len(ids)
        forms = (Form(FP4, *shape, mx.uint8) for shape in projection_shapes(entry))
        return ExpertStack(*(self._matrix(f"{entry.name}.{i}", form, count) for i, form in enumerate(forms)))

    def rows(self, name: str) -> RowReader:
        return _MadeUpRows(self._schema[self.prefix + name].shape[1])

    def _matrix(self, name: str, form: Form, *count: int) -> Matrix:
        matrix = Matrix(form.format, *(_broadcast((*count, *shape), dtype) for shape, dtype in layout(form)))
        if form.format == FP8 and form.rows % SCALE_TILE == 0:
            return matrix.with_tile_scales(_broadcast((form.rows // SCALE_TILE, form.columns // FP8.group), mx.uint8))
        return matrix.bound_by_first() if count else matrix


class RandomWeights(PlaceholderWeights):
    """Real memory in the released formats, scaled so that activations stay near 1 and routing is spread out."""

    quantized = Weights.quantized

    def array(self, name: str) -> mx.array:
        entry = self._schema[self.prefix + name]
        random = _generator(entry.name)
        if entry.released == "I64":  # each token's experts, all different
            count = self._config.layers[0].experts
            return mx.array((random.integers(count, size=(entry.shape[0], 1)) + np.arange(entry.shape[1])) % count)
        mean = float(name.endswith(("weight", "_scale")))
        spread = entry.shape[-1] ** -0.5 if name.endswith("_fn") else 0.1
        array = mx.array(random.normal(mean, spread, entry.shape).astype(np.float32)).astype(DTYPES[entry.released])
        mx.eval(array)
        return array

    def _matrix(self, name: str, form: Form, *count: int) -> Matrix:
        matrix = allocate(form, *count)
        random = _generator(name)
        weights, *scales = (view.reshape(-1) for view in bytes_of(matrix.arrays))
        size = min(_PATTERN, len(weights))
        if form.format == DENSE:
            values = random.standard_normal(size, np.float32) * np.float32(form.columns**-0.5)
            pattern = (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        else:
            # Any byte is two FP4 codes, with an RMS of 2.9. The mask keeps FP8 codes below 2, with an RMS of 0.6.
            mask, rms = (0xFF, 2.9) if form.format == FP4 else (0xBF, 0.6)
            pattern = random.integers(256, size=size, dtype=np.uint8) & np.uint8(mask)
            scales[0][:] = 127 - round(math.log2(rms * math.sqrt(form.columns)))
        for start in range(0, len(weights), len(pattern)):
            weights[start : start + len(pattern)] = pattern[: len(weights) - start]
        return compact_scales(matrix)


class _MadeUpRows(RowReader):
    """A table of a few random rows, which every row number wraps around."""

    def __init__(self, width: int) -> None:
        self._values = _generator("rows").standard_normal((251, width), np.float32)

    def read(self, ids: NDArray[np.integer[Any]]) -> PendingRows:
        return PendingRows([], self._values, ids.astype(np.intp) % len(self._values))


def _broadcast(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    array = mx.broadcast_to(mx.array(1, dtype), shape)
    mx.eval(array)
    return array


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))
