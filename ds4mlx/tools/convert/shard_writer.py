"""Fills one output file, a band of rows at a time, so that memory does not depend on the size of any tensor."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.shard import PIECE, Shard
from ds4mlx.checkpoint.stored import Bytes, Tensor, bytes_of, layout
from ds4mlx.checkpoint.writer import Write
from ds4mlx.errors import CheckpointError
from ds4mlx.quant.lowbit import search
from ds4mlx.quant.matrix import Format, Matrix
from ds4mlx.tools.convert.calibration import Calibration
from ds4mlx.tools.convert.layout import OutputShard, Piece

READ_AHEAD = 8
_BAND = 1 << 22  # weights that are quantized together: enough to fill a GPU, and 16 MB for each float32 temporary

Errors = dict[str, list[float]]
"""For each part with quantized matrices, their sum of squared errors and their sum of squares."""


class _Band(NamedTuple):
    """Some rows of a matrix, or a run of bytes to copy: the unit that is read, converted and written."""

    sources: Sequence[Tensor]
    offsets: list[int]  # in the output, for each tensor that it becomes
    piece: Piece | None = None  # None for a plain copy


@dataclass
class ShardWriter:
    """The writer of output shards, which reads ahead on `threads` while it quantizes."""

    threads: Executor
    read: Callable[[Tensor, Bytes], None]
    advance: Callable[[int], None]
    calibration: Calibration | None

    def copy(self, source: Shard, write: Write) -> None:
        self._run(_copies(Tensor(source, 0, source.size, "U8", (source.size,)), 0), write)

    def fill(self, shard: OutputShard, write: Write) -> Errors:
        """Writes all but the header."""
        return self._run(_bands(shard), write)

    def _run(self, bands: Iterable[_Band], write: Write) -> Errors:
        errors: Errors = {}
        for band, data in self._read_ahead(bands):
            if band.piece:
                data = self._quantize(band.piece, data, errors.setdefault(band.piece.part, [0.0, 0.0]))
            for offset, buffer in zip(band.offsets, data, strict=True):
                write(offset, buffer.data)
            self.advance(sum(tensor.nbytes for tensor in band.sources))
        mx.clear_cache()
        return errors

    def _read_ahead(self, bands: Iterable[_Band]) -> Iterator[tuple[_Band, list[Bytes]]]:
        window: deque[Future[tuple[_Band, list[Bytes]]]] = deque()
        for band in bands:
            window.append(self.threads.submit(self._read, band))
            if len(window) > READ_AHEAD:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()

    def _read(self, band: _Band) -> tuple[_Band, list[Bytes]]:
        data = [np.empty((tensor.shape[0], tensor.row_bytes), np.uint8) for tensor in band.sources]
        for tensor, buffer in zip(band.sources, data, strict=True):
            self.read(tensor, buffer)
        return band, data

    def _quantize(self, piece: Piece, data: list[Bytes], sums: list[float]) -> list[Bytes]:
        assert piece.matrix and piece.format
        tall, wide = piece.matrix.tile
        codes, *scaling = data
        data = [codes, *(part.repeat(wide, axis=1).repeat(tall, axis=0)[: len(codes)] for part in scaling)]
        arrays = (mx.array(raw).view(dtype) for raw, (_, dtype) in zip(data, layout(piece.matrix.form), strict=True))
        weights = Matrix(piece.matrix.format, *arrays).dequantize()
        importance = self.calibration.of(*piece.importance) if self.calibration and piece.importance else None
        packed = _pack(weights, piece.format, importance)
        error, energy = (mx.square(x).sum(-1).sum() for x in (packed.dequantize() - weights, weights))
        mx.eval(packed.arrays, error, energy)
        if not mx.isfinite(energy):
            raise CheckpointError(
                f"{piece.sources[0].shard.path} has values that are not finite in {piece.targets[0].name}. "
                "`ds4mlx pull --verify SOURCE` finds the damaged files and has them replaced."
            )
        sums[:] = sums[0] + float(error), sums[1] + float(energy)
        return bytes_of(mx.contiguous(array) for array in packed.arrays)


def _pack(weights: mx.array, format: Format, importance: mx.array | None) -> Matrix:
    if format.mode == "affine":
        return search(weights, format, importance)
    return Matrix(format, *mx.quantize(weights, format.group, format.bits, format.mode))


def _bands(shard: OutputShard) -> Iterator[_Band]:
    offsets = shard.header.offsets
    for piece in shard.pieces:
        if not piece.matrix:
            for source, target in zip(piece.sources, piece.targets, strict=True):
                yield from _copies(source, offsets[target.name])
            continue
        rows = piece.matrix.rows
        weights, *scaling = piece.matrix.parts
        tall = piece.matrix.tile[0]  # rows that share their stored scales
        step = tall * max(1, _BAND // piece.matrix.columns // tall)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            sources = [weights.band(start, stop), *(part.band(start // tall, -(-stop // tall)) for part in scaling)]
            yield _Band(sources, [offsets[t.name] + start * (t.nbytes // rows) for t in piece.targets], piece)


def _copies(source: Tensor, offset: int) -> Iterator[_Band]:
    flat = source._replace(shape=(source.nbytes,))
    for start in range(0, source.nbytes, PIECE):
        yield _Band([flat.band(start, min(start + PIECE, source.nbytes))], [offset + start])
