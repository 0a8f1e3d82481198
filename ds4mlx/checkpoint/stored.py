"""Where tensors and matrices lie in their files, and how they map onto MLX's buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.checkpoint.shard import Read, Shard
from ds4mlx.quant.matrix import DENSE, Form, Format, Matrix

Bytes = NDArray[np.uint8]

# By safetensors' names. MLX holds 8-bit floats as plain bytes.
DTYPES = {
    "BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32, "I64": mx.int64, "I32": mx.int32, "U32": mx.uint32,
    "U8": mx.uint8, "I8": mx.uint8, "F8_E4M3": mx.uint8, "F8_E8M0": mx.uint8,
}  # fmt: skip
ITEM_BYTES = {name: dtype.size for name, dtype in DTYPES.items()}


class Tensor(NamedTuple):
    """A tensor's place in its shard, with its dtype by safetensors' name."""

    shard: Shard
    offset: int  # from the start of the file
    nbytes: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.shape[0]

    def band(self, start: int, stop: int) -> Tensor:
        """A range of the first axis."""
        step = self.row_bytes
        count = stop - start
        return Tensor(self.shard, self.offset + start * step, count * step, self.dtype, (count, *self.shape[1:]))

    def into(self, target: Bytes) -> Read:
        """The read that fills `target`, which is contiguous and as large as the tensor."""
        assert target.nbytes == self.nbytes
        return Read(self.shard, self.offset, [target.data.cast("B")])


class StoredMatrix(NamedTuple):
    """A matrix on disk. Its `parts` answer to the `arrays` of a `Matrix`: the weights, then any scales and biases."""

    format: Format
    rows: int
    columns: int
    parts: tuple[Tensor, ...]
    tile: tuple[int, int] = (1, 1)  # each stored scale serves this many rows, and this many groups of a row
    exceptions: Tensor | None = None  # of packed scales: the table that a layer's experts share

    @property
    def form(self) -> Form:
        return Form(self.format, self.rows, self.columns, DTYPES[self.parts[-1].dtype])

    @property
    def nbytes(self) -> int:
        """In memory, where every row has scales of its own."""
        return form_bytes(self.form)

    @property
    def file_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def reads(self, targets: Sequence[Bytes]) -> list[Read]:
        """What fills one target for each part, byte for byte. Experts and tables are never tiled, so need no more."""
        return [part.into(target) for part, target in zip(self.parts, targets, strict=True)]


class StoredExpert(NamedTuple):
    """One routed expert. Within a layer, each projection has the same form in every expert."""

    w1: StoredMatrix
    w2: StoredMatrix
    w3: StoredMatrix

    @property
    def nbytes(self) -> int:
        return sum(matrix.file_bytes for matrix in self)


def layout(form: Form) -> list[tuple[tuple[int, int], mx.Dtype]]:
    """The shape and dtype of each array of a matrix."""
    format, rows, columns, dtype, _ = form
    if format == DENSE:
        return [((rows, columns), dtype)]
    scales = (rows, form.blocks if form.packed else form.groups)
    scaling = [(scales, dtype)] * (2 if format.mode == "affine" else 1)
    return [((rows, columns * format.bits // 32), mx.uint32), *scaling]


def form_bytes(form: Form) -> int:
    return sum(math.prod(shape) * dtype.size for shape, dtype in layout(form))


def allocate(form: Form, *count: int) -> Matrix:
    """A matrix of zeros to read into, or a stack of `count` of them."""
    arrays = [mx.zeros((*count, *shape), dtype) for shape, dtype in layout(form)]
    mx.eval(arrays)
    matrix = Matrix(form.format, *arrays)
    return matrix.bound_by_first() if count else matrix


def bytes_of(arrays: Iterable[mx.array]) -> list[Bytes]:
    """Writable views of contiguous arrays' own memory, in their shapes but with the last axis counted in bytes.

    MLX keeps every array in memory that the CPU and the GPU share, and taking the view waits for the array to be
    computed. So work that is submitted after a write sees it. MLX does not know of the write, though: nothing that is
    already queued may still be reading. A view keeps its array alive, and may be handed to any thread.
    """
    return [np.frombuffer(memoryview(a).cast("B"), np.uint8).reshape(*a.shape[:-1], -1) for a in arrays]  # type: ignore[arg-type]
