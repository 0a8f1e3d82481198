"""The expert cache: its reads against plain `pread`, their CPU time, two slowed disks against one, and a turn's cost.

    python scripts/bench_pool.py [--folder DIR]

It writes 2.4 GB to DIR, so name a folder on the disk in question. Both readers go past the page cache.
"""

import argparse
import os
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np

from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.shard import OpenShard
from ds4mlx.checkpoint.stored import StoredExpert, StoredMatrix, Tensor
from ds4mlx.offload.cache import ExpertCache
from ds4mlx.offload.disk_queue import PIECE_BYTES, THREADS, Priority
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.mirrors import Mirror
from ds4mlx.offload.slots import Slots
from ds4mlx.offload.timing import time_reads
from ds4mlx.quant.matrix import FP4
from tests.support.costs.conversation import CHOSEN, EXPERTS, LAYERS, imitated_routing, mean_turn


def write_experts(path, count, rows, columns):
    codes = rows * columns // 2
    scales = rows * columns // 32
    block = np.random.default_rng(0).bytes(3 * (codes + scales))
    with path.open("wb") as file:
        file.writelines([block] * count)
        file.flush()
        os.fsync(file)
    shard = Folder(path.parent).shard(path.name)

    def matrix(offset):
        weight = Tensor(shard, offset, codes, "I8", (rows, columns // 2))
        scale = Tensor(shard, offset + codes, scales, "F8_E8M0", (rows, columns // 32))
        return StoredMatrix(FP4, rows, columns, (weight, scale))

    matrices = [matrix(offset) for offset in range(0, shard.size, codes + scales)]
    return [StoredExpert(*matrices[first : first + 3]) for first in range(0, len(matrices), 3)]


def reads(experts):
    """Against plain reads of whole experts and of our pieces. The two differ only by what the system does."""
    size = experts[0].nbytes
    buffers = np.ones((THREADS, size), np.uint8)
    file = experts[0].w1.parts[0].shard.open(False)

    def plain(count, piece):
        scattered = random.sample(range(len(experts)), 96)
        started = time.perf_counter()
        for first in range(0, len(scattered), count):
            batch = zip(scattered[first : first + count], buffers, strict=False)
            calls = [
                threads.submit(file.read, key * size + start, [buffer.data[start : start + piece]])
                for key, buffer in batch
                for start in range(0, size, piece)
            ]
            for call in calls:
                call.result()
        return len(scattered) * size / (time.perf_counter() - started)

    with closing(ExpertLoader(page_cache=False)) as loader, ThreadPoolExecutor(THREADS) as threads:
        for count in 1, CHOSEN, THREADS:
            rounds = [
                (time_reads(experts, loader, count).bytes_per_second, plain(count, PIECE_BYTES), plain(count, size))
                for _ in range(3)
            ]
            ours, pieces, whole = np.median(rounds, axis=0) / 1e9
            print(
                f"{count:2} at once: ours {ours:.2f} GB/s, which is {ours / pieces:.0%} of pread in pieces "
                f"and {ours / whole:.0%} of pread of whole experts"
            )


def overhead(experts):
    """The loader's own CPU time, which other load on the machine does not add to. Each read is a sleep."""

    def sleep(descriptor, buffers, offset):
        time.sleep(1e-3)
        return sum(map(len, buffers))

    with mock.patch.object(os, "preadv", sleep), closing(ExpertLoader()) as loader:
        slots = Slots((matrix.form for matrix in experts[0]), CHOSEN, loader)
        for count in 1, CHOSEN:
            misses = 100 * CHOSEN
            engine_before = time.thread_time()
            all_before = time.process_time()
            for _ in range(misses // count):
                for slot in range(count):
                    slots.read(slot, random.choice(experts), Priority.MISS)
                for slot in range(count):
                    slots.wait(slot)
            engine = (time.thread_time() - engine_before) / misses
            total = (time.process_time() - all_before) / misses
            print(
                f"{count:2} at once: {1e3 * total:.2f} ms of CPU an expert, {1e3 * engine:.2f} of it on the engine's "
                f"thread; one core would feed {experts[0].nbytes / total / 1e9:.0f} GB/s"
            )


class SlowedDisks:
    """Mock disks, one for each folder, that serve reads one after another at a fixed rate and move no bytes."""

    def __init__(self, rates):
        self._rates = rates
        self._free_at = defaultdict(float)
        self._lock = threading.Lock()

    def read(self, file, offset, buffers):
        disk = file.path.parent
        with self._lock:
            done = max(self._free_at[disk], time.perf_counter()) + sum(map(len, buffers)) / self._rates[disk]
            self._free_at[disk] = done
        time.sleep(max(0, done - time.perf_counter()))


def two_disks(experts, folder):
    shard = experts[0].w1.parts[0].shard
    folder.mkdir()
    os.link(shard.path, folder / shard.path.name)
    mirror = Mirror(folder, {shard: Folder(folder).shard(shard.path.name)})

    def speed(mirrors, rate, misses):
        disks = SlowedDisks({shard.path.parent: 1e9, folder: rate})
        with (
            mock.patch.object(OpenShard, "read", lambda *call: disks.read(*call)),
            closing(ExpertLoader(mirrors)) as loader,
        ):
            return time_reads(experts, loader, misses).bytes_per_second

    for misses in 1, 3:
        alone = speed([], 1e9, misses)
        equal, half = (speed([mirror], rate, misses) / alone for rate in (1e9, 0.5e9))
        print(f"{misses} at once: {equal:.2f} times as fast with an equal mirror, {half:.2f} with one half as fast")


def bookkeeping(folder, routing):
    """The engine thread's time in the cache, at the released count of experts, each tiny."""
    experts = write_experts(folder / "tiny", LAYERS * EXPERTS, 32, 32)
    layers = {str(layer): experts[layer * EXPERTS :][:EXPERTS] for layer in range(LAYERS)}
    seconds = []
    with closing(ExpertLoader()) as loader:
        cache = ExpertCache(layers, 4444, loader)
        for token in routing[:1200].tolist():
            started = time.thread_time()
            for layer, keys in zip(cache.keys.values(), token, strict=True):
                for slot in cache.fetch(layer, keys).values():
                    cache.slots.wait(slot)
            seconds.append(time.thread_time() - started)
    rate = cache.hits / (cache.hits + cache.misses)
    print(f"bookkeeping: {1e3 * statistics.mean(seconds[800:]):.2f} ms a token at {rate:.0%} hits")


def turns(routing):
    for slots in 1767, 4444, 10_804:
        turn = mean_turn(routing, slots, prompt=50, reply=60)
        print(f"{slots:6,} slots: a prompt reads {turn.prompt:,.0f} experts, its reply {turn.reply:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path)
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
        folder = Path(name)
        experts = write_experts(folder / "released-size", 128, 2304, 5120)
        reads(experts)
        overhead(experts)
        two_disks(experts, folder / "mirror")
        routing = imitated_routing(3500)
        bookkeeping(folder, routing)
        turns(routing)


if __name__ == "__main__":
    main()
