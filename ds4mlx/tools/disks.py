"""The speed at which a model's disks give experts, for `plan`, `bench` and `doctor`."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.stored import Bytes, StoredExpert
from ds4mlx.offload.disk_queue import Priority, Transfer
from ds4mlx.offload.loader import ExpertLoader

SAMPLE_BYTES = 10**9

_MANY_MISSES = 8  # enough to keep every thread of a loader at work


@dataclass(frozen=True)
class Disks:
    """The speed of a model's disk and its mirrors together, in bytes a second."""

    one_miss: float  # reading one expert at a time
    many_misses: float
    shares: dict[str, float]  # of the bytes, by folder


def can_time_disks(catalog: Catalog) -> bool:
    """Whether the model is on this machine, and large enough that reading it times the disk and not Python."""
    nbytes = sum(len(layer) * layer[0].nbytes for layer in catalog.experts.values())
    return isinstance(catalog.files, Folder) and nbytes >= SAMPLE_BYTES


def time_disks(catalog: Catalog, loader: ExpertLoader | None = None) -> Disks:
    """Read random experts through an engine's idle `loader`, or else from the model's disk, past the file cache."""
    assert isinstance(catalog.files, Folder)
    experts = [expert for layer in catalog.experts.values() for expert in layer]
    with ExitStack() as held:
        loader = loader or held.enter_context(closing(ExpertLoader(page_cache=False)))
        one = read_speeds(experts, loader, 1, SAMPLE_BYTES // 4)
        many = read_speeds(experts, loader, _MANY_MISSES, SAMPLE_BYTES)
    folders = [disk.mirror.folder if disk.mirror else catalog.files.path for disk in loader.disks]
    shares = {str(folder): speed / sum(many) for folder, speed in zip(folders, many, strict=True)}
    return Disks(sum(one), sum(many), shares)


def read_speeds(experts: Sequence[StoredExpert], loader: ExpertLoader, at_once: int, nbytes: int) -> list[float]:
    """The bytes a second that each of the loader's disks gives when about `nbytes` are read as misses.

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
    return [(disk.bytes_read - earlier) / seconds for disk, earlier in zip(loader.disks, before, strict=True)]


def _transfer(expert: StoredExpert, buffer: Bytes) -> Transfer:
    reads = []
    start = 0
    for matrix in expert:
        for tensor in matrix.parts:
            reads.append(tensor.into(buffer[start : start + tensor.nbytes]))
            start += tensor.nbytes
    return Transfer.of_reads(reads, Priority.MISS)
