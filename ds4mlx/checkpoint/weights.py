"""What layers are built from: a checkpoint's tensors by name, read straight into MLX's buffers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.rows import RowReader
from ds4mlx.checkpoint.shard import Read, read_all
from ds4mlx.checkpoint.stored import DTYPES, Bytes, StoredMatrix, Tensor, allocate, bytes_of
from ds4mlx.quant.matrix import FP8, SCALE_TILE, ExpertStack, Form, Matrix
from ds4mlx.quant.packed_scales import exception_table

ALL = slice(None)


class Weights:
    """Each method has finished reading when it returns, so no GPU work ever waits on a disk.

    Names are those of `schema`, less `prefix`. `advance` is told of bytes as they arrive, on the calling thread.
    """

    prefix = ""

    def __init__(self, checkpoint: Checkpoint, advance: Callable[[int], None] | None = None) -> None:
        self.checkpoint = checkpoint
        self._advance = advance

    def under(self, name: str) -> Self:
        """The same weights, with names relative to `name`. A shallow copy, so a subclass's state is shared."""
        view = copy.copy(self)
        view.prefix = f"{self.prefix}{name}."
        return view

    def array(self, name: str) -> mx.array:
        name = self.prefix + name
        tensor = self.checkpoint.vision.get(name) or self.checkpoint.arrays[name]
        array = mx.zeros(tensor.shape, DTYPES[tensor.dtype])
        self._read([tensor.into(*bytes_of([array]))])
        entry = self.checkpoint.schema.get(name)
        if entry and entry.released == "F32":  # mlx-vlm narrows these; kernels expect not
            array = array.astype(mx.float32)
            mx.eval(array)
        return array

    def matrix(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Matrix:
        """A matrix, or a block of it whose columns start and end between scale groups."""
        stored = self.checkpoint.matrices[self.prefix + name]
        down = range(stored.rows)[rows]
        across = range(stored.columns)[columns]
        assert down.step == across.step == 1
        assert across.start % (stored.format.group or 1) == across.stop % (stored.format.group or 1) == 0
        matrix = allocate(stored.form._replace(rows=len(down), columns=len(across)))
        for index, target in enumerate(bytes_of(matrix.arrays)):
            self._read_block(stored, index, down, across, target)
        return compact_scales(matrix)

    def quantized(self, matrix: Matrix, form: Form) -> Matrix:
        """A copy of a dense matrix in an affine form."""
        arrays = mx.quantize(matrix.arrays[0], form.format.group, form.format.bits)
        mx.eval(arrays)
        return Matrix(form.format, *arrays)

    def held(self, count: int) -> range:
        """Which of a layer's `count` experts this process works with."""
        return range(count)

    def experts(self, name: str, ids: Sequence[int] | None = None) -> ExpertStack:
        """A layer's routed experts, or those with the given ids in that order."""
        layer = self.checkpoint.experts[self.prefix + name]
        chosen = layer if ids is None else [layer[i] for i in ids]
        stack = ExpertStack(*(allocate(matrix.form, len(chosen)) for matrix in layer[0]))
        views = [bytes_of(matrix.arrays) for matrix in stack]
        self._read(
            read
            for slot, expert in enumerate(chosen)
            for matrix, targets in zip(expert, views, strict=True)
            for read in matrix.reads([target[slot] for target in targets])
        )
        return stack.with_exceptions(self.scale_exceptions(name))

    def scale_exceptions(self, name: str) -> list[mx.array | None]:
        """For each projection of a layer's routed experts, its table of exceptions if its scales are packed."""
        first = self.checkpoint.experts[self.prefix + name][0]
        return [self._exception_table(matrix.exceptions) if matrix.exceptions else None for matrix in first]

    def rows(self, name: str) -> RowReader:
        return RowReader(self.checkpoint.tables[self.prefix + name], self.checkpoint.threads)

    def _exception_table(self, tensor: Tensor) -> mx.array:
        exceptions = np.empty(tensor.shape, np.uint8)
        self._read([tensor.into(exceptions)])
        return exception_table(exceptions)

    def _read_block(self, stored: StoredMatrix, index: int, down: range, across: range, target: Bytes) -> None:
        tall, wide = stored.tile if index else (1, 1)
        band: Tensor = stored.parts[index].band(down.start // tall, -(-down.stop // tall))
        if tall == 1 and len(across) == stored.columns:
            self._read([band.into(target)])
            return
        staged = np.empty((band.shape[0], band.row_bytes), np.uint8)
        self._read([band.into(staged)])
        if tall > 1:
            staged = staged.repeat(wide, axis=1).repeat(tall, axis=0)[down.start % tall :][: len(down)]
        first = across.start * target.shape[1] // len(across)
        target[:] = staged[:, first : first + target.shape[1]]

    def _read(self, reads: Iterable[Read]) -> None:
        # Past the page cache: a second copy of the weights would only push something useful out of memory.
        read_all(reads, self.checkpoint.threads, self._advance, cached=False)


def compact_scales(matrix: Matrix) -> Matrix:
    """The matrix, with tile scales if its rows repeat theirs. The values decide, as conversions store each row's."""
    if matrix.format != FP8 or matrix.form.rows % SCALE_TILE:
        return matrix
    (scales,) = bytes_of(matrix.arrays[1:])
    tiles = scales.reshape(-1, SCALE_TILE, scales.shape[-1])
    return matrix.with_tile_scales(mx.array(tiles[:, 0])) if (tiles == tiles[:, :1]).all() else matrix
