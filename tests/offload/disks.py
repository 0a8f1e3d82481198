"""Experts whose bytes say which they are, and a slowed disk to read them from."""

import os
import threading
import time
from contextlib import closing, contextmanager

import numpy as np

from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.stored import StoredExpert, StoredMatrix, Tensor
from ds4mlx.offload.cache import ExpertCache, Usage
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.slots import Slots
from ds4mlx.quant.matrix import FP4

LAYERS, EXPERTS = 3, 6
RELEASED = 2304, 5120


def marked_layers(folder, start=0, shape=(32, 32), marked=True):
    """In a sparse file. Every byte of an expert is its key plus one, or zero if it is not `marked`."""
    rows, columns = shape
    codes, scales = rows * columns // 2, rows * columns // 32
    size = 3 * (codes + scales)
    starts = range(start, start + LAYERS * EXPERTS * size, size)
    folder.mkdir(exist_ok=True)
    with (folder / "shard").open("wb") as file:
        file.truncate(starts.stop)
        for key, offset in enumerate(starts if marked else ()):
            file.seek(offset)
            file.write(bytes([key + 1]) * size)
    shard = Folder(folder).shard("shard")

    def matrix(offset):
        weights = Tensor(shard, offset, codes, "I8", (rows, columns // 2))
        scaling = Tensor(shard, offset + codes, scales, "F8_E8M0", (rows, columns // 32))
        return StoredMatrix(FP4, rows, columns, (weights, scaling))

    experts = [StoredExpert(*map(matrix, range(first, first + size, size // 3))) for first in starts]
    return {str(layer): experts[layer * EXPERTS :][:EXPERTS] for layer in range(LAYERS)}


def new_cache(usage, count, loader):
    return ExpertCache(usage, Slots((matrix.form for matrix in usage.experts[0]), count, loader))


@contextmanager
def opened(layers, count, mirrors=()):
    """A cache and its loader."""
    with closing(ExpertLoader(mirrors)) as loader:
        cache = new_cache(Usage(layers), count, loader)
        with closing(cache.slots):
            yield cache, loader


def layer_of(key):
    return range(key - key % EXPERTS, key - key % EXPERTS + EXPERTS)


def holds(cache, slots):
    """Waits for each key's slot, and says whether all hold the right bytes."""
    for slot in slots.values():
        cache.slots.wait(slot)
    arrays = [np.asarray(array).view(np.uint8) for matrix in cache.slots.stack for array in matrix.arrays]
    return all((array[slot] == key + 1).all() for key, slot in slots.items() for array in arrays)


def fetched(cache, keys):
    return holds(cache, cache.fetch(layer_of(keys[0]), keys))


class HeldDisk:
    """In place of `os.preadv`: a disk that finishes a read only when the test lets it, so no test depends on timing."""

    def __init__(self, monkeypatch):
        self.started = []  # the offset and size of each read
        self._permits = threading.Semaphore(0)
        monkeypatch.setattr(os, "preadv", self._read)

    def _read(self, descriptor, buffers, offset):
        size = sum(map(len, buffers))
        self.started.append((offset, size))
        assert self._permits.acquire(timeout=20)
        return size

    def finish(self, count=10_000):
        self._permits.release(count)

    def wait_for(self, count):
        """Until this many reads have started, and a little longer, for any that should not."""
        deadline = time.monotonic() + 10
        while len(self.started) < count:
            assert time.monotonic() < deadline, f"{len(self.started)} of {count} reads have started"
            time.sleep(0.001)
        time.sleep(0.03)

    def sizes(self, expert):
        """Of the reads of one expert that have started."""
        first = expert.w1.parts[0].offset
        return [size for offset, size in self.started if first <= offset < first + expert.nbytes]
