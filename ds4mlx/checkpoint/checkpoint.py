"""A model in a folder: its checked catalog, and the threads that read from it."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.shard import Read, read_all

_THREADS = 16  # an SSD needs about this many reads in flight to reach its speed
_SAMPLE = 4096


class Checkpoint(Catalog):
    """Opening one reads and checks the config and all headers, and no weight."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        files = Folder(Path(folder))
        super().__init__(files)
        self.folder = files.path
        self.threads = ThreadPoolExecutor(_THREADS, "ds4mlx-read")

    @cached_property
    def identity(self) -> str:
        """Tells models apart, wherever they lie and however they are sharded.

        Releases share their config and headers, so it digests weights too: the start of every tensor but the routed
        experts, and of each layer's last expert.
        """
        sampled = [*self.matrices.values(), *self.tables.values(), *(m for e in self.experts.values() for m in e[-1])]
        tensors = [*self.arrays.values(), *(part for matrix in sampled for part in matrix.parts)]
        samples = np.zeros((len(tensors), _SAMPLE), np.uint8)
        reads = (Read(t.shard, t.offset, [row[: t.nbytes].data]) for t, row in zip(tensors, samples, strict=True))
        read_all(reads, self.threads)
        digest = hashlib.sha256(repr((self.config, [matrix.format for matrix in sampled])).encode())
        digest.update(samples.data)
        return digest.hexdigest()[:32]

    def close(self) -> None:
        """Drops the reads that have not begun, and waits for the others."""
        self.threads.shutdown(cancel_futures=True)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
