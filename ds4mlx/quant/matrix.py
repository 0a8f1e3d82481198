"""Weight matrices as MLX holds them: packed, with their scales beside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.quant import packed_scales


class Format(NamedTuple):
    """A quantization format, as MLX describes one: its mode, the bits of a weight, and the weights under one scale."""

    mode: Literal["dense", "mxfp8", "mxfp4", "affine"]
    bits: int = 0
    group: int = 0


DENSE = Format("dense")
FP8 = Format("mxfp8", 8, 32)
FP4 = Format("mxfp4", 4, 32)

SCALE_TILE = 32
"""The releases scale FP8 weights by blocks of at least this many rows, where MLX wants scales for each row."""


class Matrix:
    """A matrix [rows, columns], or a stack of them [count, rows, columns].

    `arrays` is (weight,) when dense, (uint32 codes, uint8 E8M0 scales) for FP8 and FP4, and (uint32 codes, scales,
    biases) when affine. Every row has scales of its own. FP4 scales that are uint32 are packed, and need the table of
    `exceptions` that `with_exceptions` adds; see packed_scales.py.

    Our kernels bind `step_arrays`. Those end with any exceptions, and are smaller after `with_tile_scales` or
    `bound_by_first`.
    """

    __slots__ = ("arrays", "exceptions", "form", "format", "shape", "step_arrays")

    def __init__(self, format: Format, *arrays: mx.array, exceptions: mx.array | None = None) -> None:
        *leading, stored = arrays[0].shape
        self.format = format
        self.arrays = arrays
        self.exceptions = exceptions
        self.step_arrays = arrays if exceptions is None else (*arrays, exceptions)
        self.shape = (*leading, stored * 32 // format.bits if format.bits else stored)
        self.form = Form(format, self.shape[-2], self.shape[-1], arrays[-1].dtype)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def packing(self) -> dict[str, Any]:
        """The keyword arguments with which MLX's quantized products read `arrays[0]`."""
        mode, bits, group = self.format
        return dict(zip(("scales", "biases"), self.arrays[1:], strict=False), group_size=group, bits=bits, mode=mode)

    def __getitem__(self, index: int | slice | mx.array) -> Matrix:
        """Some of the rows, or of the stack's matrices. A slice copies nothing."""
        return Matrix(self.format, *(array[index] for array in self.arrays), exceptions=self.exceptions)

    def split(self, count: int) -> Matrix:
        """The rows cut into a stack of `count` equal bands."""
        stack = Matrix(self.format, *(array.reshape(count, -1, array.shape[-1]) for array in self.arrays))
        if self.form.scale_rows > 1 and stack.form.rows % SCALE_TILE == 0:
            return stack.with_tile_scales(self.step_arrays[1])
        return stack

    def with_tile_scales(self, scales: mx.array) -> Matrix:
        """The same FP8 matrix, of which a step reads `scales`: those of every 32nd row, which the others repeat."""
        matrix = Matrix(self.format, *self.arrays)
        matrix.step_arrays = self.arrays[0], scales
        matrix.form = self.form._replace(scale_rows=SCALE_TILE)
        return matrix

    def bound_by_first(self) -> Matrix:
        """The same contiguous stack, of which a step binds a view of the first matrix and reads on past its end.

        Metal is given the whole buffer either way. But MLX ends a command buffer once the arrays that it binds have
        enough elements between them, and a stack of experts has that many by itself.
        """
        stack = Matrix(self.format, *self.arrays, exceptions=self.exceptions)
        stack.step_arrays = self[:1].step_arrays
        mx.eval(stack.step_arrays)
        return stack

    def with_exceptions(self, table: mx.array | None) -> Matrix:
        """The same stack, whose packed scales refer to this table. Other scales have none."""
        if table is None:
            return self
        stack = Matrix(self.format, *self.arrays, exceptions=table)
        stack.step_arrays = *self.step_arrays[: len(self.arrays)], table
        return stack

    def packed(self) -> Matrix:
        """The same FP4 matrix with its scales packed."""
        codes, scales = self.arrays
        words, exceptions = packed_scales.pack(np.array(scales).reshape(-1, self.form.groups))
        words = words.reshape(*scales.shape[:-1], -1)
        return Matrix(self.format, codes, mx.array(words), exceptions=packed_scales.exception_table(exceptions))

    def unpacked(self) -> Matrix:
        """The same matrix with a byte for each scale, as MLX's products need it."""
        if not self.form.packed:
            return self
        assert self.exceptions is not None
        codes, words = self.arrays
        return Matrix(self.format, codes, packed_scales.unpack(words, self.exceptions, self.form.groups))

    def dequantize(self, dtype: mx.Dtype = mx.float32) -> mx.array:
        if self.format == DENSE:
            return self.arrays[0].astype(dtype)
        packing = self.unpacked().packing
        if self.format.mode == "affine":  # MLX would otherwise round each weight to the scales' own dtype
            packing |= {name: packing[name].astype(dtype) for name in ("scales", "biases")}
        return mx.dequantize(self.arrays[0], **packing, dtype=dtype)


class Form(NamedTuple):
    """A matrix's format and shape, without its data. A stack has the form of one of its matrices."""

    format: Format
    rows: int
    columns: int
    dtype: mx.Dtype  # of the weights when dense, else of the scales
    scale_rows: int = 1  # how many rows share the scales that a step reads

    @property
    def packed(self) -> bool:
        """Whether its scales are packed."""
        return self.dtype == mx.uint32

    @property
    def groups(self) -> int:
        """The scales of one row."""
        return self.columns // self.format.group

    @property
    def blocks(self) -> int:
        """The words of one row's scales, once they are packed."""
        return packed_scales.blocks_in(self.groups)


class ExpertStack(NamedTuple):
    """Routed experts, stacked along the first axis: gate (w1), down (w2) and up (w3) projections."""

    w1: Matrix
    w2: Matrix
    w3: Matrix

    def with_exceptions(self, tables: Sequence[mx.array | None]) -> ExpertStack:
        """The same experts with a layer's tables of exceptions: one for each projection whose scales are packed."""
        return ExpertStack(*map(Matrix.with_exceptions, self, tables))
