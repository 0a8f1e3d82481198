"""Rows of an Engram table or of the embedding, read from disk as they are needed."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.checkpoint.shard import OpenShard
from ds4mlx.checkpoint.stored import StoredMatrix, layout
from ds4mlx.disk_wait import waiting_for_disk
from ds4mlx.quant.host import Floats, dequantize
from ds4mlx.quant.matrix import Matrix

# A batch is announced to the system, which reads its rows all at once, and then collected. That keeps the disk's queue
# full with far fewer threads, and so far less waiting for the GIL, than a thread for each row would.
_SMALLEST_BATCH = 12
_LARGEST_BATCH = 512


class PendingRows:
    """Reads in flight. Each batch fills its own part of `values`."""

    def __init__(self, batches: Sequence[Future[None]], values: Floats, order: NDArray[np.intp]) -> None:
        self._batches = batches
        self._values = values
        self._order = order

    def result(self) -> Floats:
        """float32 [*ids.shape, width]."""
        try:
            with waiting_for_disk():
                for batch in self._batches:
                    batch.result()
        finally:
            for batch in self._batches:
                batch.cancel()
        return self._values[self._order]


class RowReader:
    """A reader of one table's rows, which `threads` fetch in the background."""

    def __init__(self, table: StoredMatrix, threads: Executor) -> None:
        self._table = table
        self._threads = threads

    def read(self, ids: NDArray[np.integer[Any]]) -> PendingRows:
        """Starts to read the rows `ids`, of any shape."""
        table = self._table
        rows, order = np.unique(ids.astype(np.int64), return_inverse=True)
        if rows.size and not 0 <= rows[0] <= rows[-1] < table.rows:
            raise IndexError(f"rows {rows[0]} to {rows[-1]} of a table of {table.rows}")
        files = {shard: shard.open() for shard in {part.shard for part in table.parts}}
        parts = [(files[part.shard], part.offset + rows * part.row_bytes, part.row_bytes) for part in table.parts]
        values = np.empty((len(rows), table.columns), np.float32)
        size = min(max(len(rows) // 8, _SMALLEST_BATCH), _LARGEST_BATCH)
        batches = [
            self._threads.submit(self._fill, parts, values, slice(start, start + size))
            for start in range(0, len(rows), size)
        ]
        return PendingRows(batches, values, order.reshape(ids.shape))

    def _fill(self, parts: list[tuple[OpenShard, NDArray[np.int64], int]], values: Floats, batch: slice) -> None:
        wanted = [(file, offsets[batch].tolist(), size) for file, offsets, size in parts]
        for file, offsets, size in wanted:
            file.announce(offsets, size)
        packed = [
            np.frombuffer(file.gather(offsets, size), np.uint8).reshape(-1, size) for file, offsets, size in wanted
        ]
        values[batch] = dequantize(self._table.format, self._table.parts[-1].dtype, *packed)


def read_rows(stored: StoredMatrix, ids: NDArray[np.integer[Any]]) -> Matrix:
    """The rows `ids` of a matrix, as they would be in memory. The calling thread reads them."""
    rows, order = np.unique(ids.astype(np.int64), return_inverse=True)
    arrays = []
    for index, (part, (_, dtype)) in enumerate(zip(stored.parts, layout(stored.form), strict=True)):
        tall, wide = stored.tile if index else (1, 1)
        offsets = (part.offset + rows // tall * part.row_bytes).tolist()
        with waiting_for_disk():
            file = part.shard.open()
            file.announce(offsets, part.row_bytes)
            data = np.frombuffer(file.gather(offsets, part.row_bytes), np.uint8).reshape(len(rows), -1)
        if wide > 1:
            data = data.repeat(wide, axis=1)[:, : stored.columns // stored.format.group]
        arrays.append(mx.array(data[order]).view(dtype))
    return Matrix(stored.format, *arrays)
