"""Fills one output file, a band of rows at a time, so that memory does not depend on the size of any tensor."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.shard import PIECE, Shard
from ds4mlx.checkpoint.stored import Bytes, StoredMatrix, Tensor, bytes_of, layout
from ds4mlx.checkpoint.writer import Header, Write
from ds4mlx.errors import CheckpointError
from ds4mlx.quant import packed_scales
from ds4mlx.quant.lowbit import search
from ds4mlx.quant.matrix import Format, Matrix
from ds4mlx.tools.convert.calibration import Calibration
from ds4mlx.tools.convert.layout import OutputShard, Piece

READ_AHEAD = 8
_BAND = 1 << 22  # weights that are quantized together: enough to fill a GPU, and 16 MB for each float32 temporary

ERRORS = "squared_errors"  # in a shard's metadata, so that a resumed run still knows them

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
    _source_tables: dict[Tensor, mx.array] = field(default_factory=dict)  # of a source whose scales are packed

    def copy(self, source: Shard, write: Write) -> None:
        for band, data in self._read_ahead(_copies(Tensor(source, 0, source.size, "U8", (source.size,)), 0)):
            self._write(band, data, write)

    def fill(self, shard: OutputShard, write: Write) -> None:
        """Writes the tensors, and then the header, which records their errors and the sizes of their tables."""
        errors: Errors = {}
        tables = {name: bytearray() for name in shard.tables}
        for band, data in self._read_ahead(_bands(shard)):
            if band.piece and band.piece.table:
                data = [_pack_scales(data[0], tables[band.piece.table])]
            elif band.piece:
                data = self._quantize(band.piece, data, errors.setdefault(band.piece.part, [0.0, 0.0]))
            self._write(band, data, write)
        self._source_tables.clear()
        mx.clear_cache()

        for table in tables.values():
            if not table:  # no tensor may be empty
                table += bytes(packed_scales.BLOCK)
        written = shard.with_tables({name: len(table) // packed_scales.BLOCK for name, table in tables.items()})
        header = Header(written.tensors, shard.header.data_start)
        for name, table in tables.items():
            write(header.offsets[name], memoryview(table))
        write(0, header.encode({ERRORS: json.dumps(errors)}))

    def _write(self, band: _Band, data: list[Bytes], write: Write) -> None:
        for offset, buffer in zip(band.offsets, data, strict=True):
            write(offset, buffer.data)
        self.advance(sum(tensor.nbytes for tensor in band.sources))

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
        weights = Matrix(piece.matrix.format, *arrays, exceptions=self._source_table(piece.matrix)).dequantize()
        importance = self.calibration.of(*piece.importance) if self.calibration and piece.importance else None
        packed = _quantized(weights, piece.format, importance)
        error, energy = (mx.square(x).sum(-1).sum() for x in (packed.dequantize() - weights, weights))
        mx.eval(packed.arrays, error, energy)
        if not mx.isfinite(energy):
            raise CheckpointError(
                f"{piece.sources[0].shard.path} has values that are not finite in {piece.targets[0].name}. "
                "`ds4mlx pull --verify SOURCE` finds the damaged files and has them replaced."
            )
        sums[:] = sums[0] + float(error), sums[1] + float(energy)
        return bytes_of(mx.contiguous(array) for array in packed.arrays)

    def _source_table(self, matrix: StoredMatrix) -> mx.array | None:
        tensor = matrix.exceptions
        if tensor is None:
            return None
        if tensor not in self._source_tables:
            exceptions = np.empty(tensor.shape, np.uint8)
            self.read(tensor, exceptions)
            self._source_tables[tensor] = packed_scales.exception_table(exceptions)
        return self._source_tables[tensor]


def _pack_scales(scales: Bytes, table: bytearray) -> Bytes:
    """The bytes of a matrix's packed scales. Their exceptions are added to `table`."""
    words, exceptions = packed_scales.pack(scales, len(table) // packed_scales.BLOCK)
    table += exceptions.tobytes()
    return words.view(np.uint8)


def _quantized(weights: mx.array, format: Format, importance: mx.array | None) -> Matrix:
    if format.mode == "affine":
        return search(weights, format, importance)
    return Matrix(format, *mx.quantize(weights, format.group, format.bits, format.mode))


def _bands(shard: OutputShard) -> Iterator[_Band]:
    offsets = shard.header.offsets
    for piece in shard.pieces:
        if piece.table:
            weight, scales = piece.sources
            yield from _copies(weight, offsets[piece.targets[0].name])
            yield _Band([scales], [offsets[piece.targets[1].name]], piece)
        elif piece.matrix:
            yield from _row_bands(piece, piece.matrix, offsets)
        elif piece.sources:
            for source, target in zip(piece.sources, piece.targets, strict=True):
                yield from _copies(source, offsets[target.name])


def _row_bands(piece: Piece, matrix: StoredMatrix, offsets: dict[str, int]) -> Iterator[_Band]:
    weights, *scaling = matrix.parts
    tall = matrix.tile[0]  # rows that share their stored scales
    step = tall * max(1, _BAND // matrix.columns // tall)
    for start in range(0, matrix.rows, step):
        stop = min(start + step, matrix.rows)
        sources = [weights.band(start, stop), *(part.band(start // tall, -(-stop // tall)) for part in scaling)]
        yield _Band(sources, [offsets[t.name] + start * (t.nbytes // matrix.rows) for t in piece.targets], piece)


def _copies(source: Tensor, offset: int) -> Iterator[_Band]:
    flat = source._replace(shape=(source.nbytes,))
    for start in range(0, source.nbytes, PIECE):
        yield _Band([flat.band(start, min(start + PIECE, source.nbytes))], [offset + start])
