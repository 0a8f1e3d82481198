"""Time the reads of Engram rows from a table of the released width, against one `pread` after another.

    python scripts/bench_rows.py [--folder DIR] [--gigabytes 2]

The table is written to DIR, so name a folder on the disk in question. Before each trial its pages are dropped from the
page cache. macOS has no call for that: there, make the table larger than the memory.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.rows import RowReader
from ds4mlx.checkpoint.stored import StoredMatrix
from ds4mlx.checkpoint.writer import Declared, Header, writing
from ds4mlx.quant.matrix import FP8

WIDTH = 256
CASES = {"a decode step": (24, 30), "a step of 8 rows": (8 * 24, 10), "a 4,096-token chunk": (4096 * 24, 2)}
TABLES = 2


def make_table(folder, rows):
    header = Header([Declared("weight", "F8_E4M3", (rows, WIDTH)), Declared("scale", "F8_E8M0", (rows, WIDTH // 32))])
    block = np.random.default_rng(0).integers(100, 126, 1 << 24, np.uint8)
    with writing(folder / "table.safetensors", folder) as write:
        write(0, header.encode({}))
        for offset in range(header.offsets["weight"], header.file_size, len(block)):
            write(offset, block[: header.file_size - offset].data)
    return StoredMatrix(FP8, rows, WIDTH, tuple(Folder(folder).tensors("table.safetensors").values()))


def forget(table):
    if hasattr(os, "posix_fadvise"):
        with table.parts[0].shard.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def trial(table, reader, count, random, cold):
    """Milliseconds: to start the reads, until their results, and for as many serial reads."""
    ids = random.integers(table.rows, size=(TABLES, count))
    forget(table) if cold else reader.read(ids).result()
    start = time.perf_counter()
    pending = [reader.read(row) for row in ids]
    started = time.perf_counter()
    for rows in pending:
        rows.result()
    done = time.perf_counter()
    if cold:
        forget(table)
    file = table.parts[0].shard.open()
    serial = time.perf_counter()
    for part in table.parts:
        file.gather((part.offset + ids.ravel() * part.row_bytes).tolist(), part.row_bytes)
    return [1000 * span for span in (started - start, done - start, time.perf_counter() - serial)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=2)
    args = parser.parse_args()
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, ThreadPoolExecutor(16) as threads:
        table = make_table(Path(folder), int(args.gigabytes * 1e9) // WIDTH)
        reader = RowReader(table, threads)
        print(f"{'median ms':44} {'to start':>9} {'to result':>10} {'serial pread':>13}")
        for name, (count, repeats) in CASES.items():
            for cold in True, False:
                trials = [trial(table, reader, count, random, cold) for _ in range(repeats)]
                start, result, serial = map(statistics.median, zip(*trials, strict=True))
                label = f"{name}, {TABLES * count:,} rows, {'cold' if cold else 'cached'}"
                print(f"{label:44} {start:9.2f} {result:10.2f} {serial:13.2f}", flush=True)


if __name__ == "__main__":
    main()
