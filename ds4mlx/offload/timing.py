"""Times a model's disks the way that the expert cache reads them."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ds4mlx.checkpoint.stored import Bytes, StoredExpert
from ds4mlx.offload.disk_queue import Priority, Transfer
from ds4mlx.offload.loader import ExpertLoader

SAMPLE_BYTES = 2 * 10**9

BUSY = 8
"""Misses at once that are sure to keep every thread of a loader at work."""


class ReadTiming(NamedTuple):
    """The result of `time_reads`."""

    seconds: float
    by_disk: list[int]  # the bytes that each of the loader's disks gave

    @property
    def nbytes(self) -> int:
        return sum(self.by_disk)

    @property
    def bytes_per_second(self) -> float:
        return self.nbytes / self.seconds


def time_reads(
    experts: Sequence[StoredExpert], loader: ExpertLoader, at_once: int = BUSY, nbytes: int = SAMPLE_BYTES
) -> ReadTiming:
    """Read about `nbytes` of experts as misses, `at_once` at a time, through a loader that has no other work.

    The sample is new each time, as macOS serves what its file cache holds even to a loader that bypasses the cache.
    """
    sample = random.sample(experts, min(len(experts), 1 + nbytes // experts[0].nbytes))
    buffers = np.ones((at_once, max(expert.nbytes for expert in sample)), np.uint8)  # ones, so its pages exist
    before = [disk.bytes_read for disk in loader.disks]
    started = time.perf_counter()
    for first in range(0, len(sample), at_once):
        transfers = list(map(_transfer, sample[first : first + at_once], buffers))
        for transfer in transfers:
            loader.submit(transfer)
        for transfer in transfers:
            loader.wait(transfer)
        for transfer in transfers:
            if transfer.error:
                raise transfer.error
    seconds = time.perf_counter() - started
    return ReadTiming(seconds, [disk.bytes_read - earlier for disk, earlier in zip(loader.disks, before, strict=True)])


def _transfer(expert: StoredExpert, buffer: Bytes) -> Transfer:
    reads = []
    start = 0
    for matrix in expert:
        for tensor in matrix.parts:
            reads.append(tensor.into(buffer[start : start + tensor.nbytes]))
            start += tensor.nbytes
    return Transfer.of_reads(reads, Priority.MISS)
