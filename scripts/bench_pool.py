"""The expert pool: its reads against plain parallel `pread`, the host's bookkeeping, and what its guesses are worth.

    python scripts/bench_pool.py [--folder DIR]

It writes 2.4 GB to DIR, so name a folder on the disk in question. Both readers go past the page cache.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

import ds4mlx
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.stored import StoredExpert, StoredMatrix, Tensor
from ds4mlx.offload.cache import ExpertCache
from ds4mlx.offload.slots import THREADS
from ds4mlx.quant.matrix import FP4

LAYERS = 40
EXPERTS = 384
CHOSEN = 6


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


def reads(folder):
    experts = write_experts(folder / "released-size", 128, 2304, 5120)
    shard = experts[0].w1.parts[0].shard
    size = experts[0].nbytes
    pool = ExpertCache({"": experts}, THREADS, page_cache=False)
    buffers = np.ones((THREADS, size), np.uint8)
    file = shard.open(False)

    scattered = random.Random(0).sample(range(len(experts)), len(experts))  # as misses are

    def pooled(batch):
        for slot in pool.fetch(batch).values():
            pool.slots.wait(slot)

    def plain(batch):
        list(threads.map(lambda key, buffer: file.read(key * size, [buffer.data]), batch, buffers))

    with closing(pool.slots), ThreadPoolExecutor(THREADS) as threads:
        for count in 1, CHOSEN, THREADS:
            speeds = {pooled: [], plain: []}
            for reader in [plain, pooled] * 4:
                started = time.perf_counter()
                for first in range(0, 96, count):
                    reader(scattered[first : first + count])
                speeds[reader].append(96 * size / (time.perf_counter() - started) / 1e9)
            ours, theirs = (statistics.median(each[1:]) for each in speeds.values())
            print(f"{count:2} at once: pool {ours:.2f} GB/s, pread {theirs:.2f} GB/s, {ours / theirs:.0%}")


def bookkeeping(folder):
    """At the released count of experts, each tiny, with a skew in demand that gives a realistic hit rate."""
    experts = write_experts(folder / "tiny", LAYERS * EXPERTS, 32, 32)
    draw = random.Random(0)
    pool = ExpertCache({str(layer): experts[layer * EXPERTS :][:EXPERTS] for layer in range(LAYERS)}, 4500)
    demand = [(rank + 2) ** -1.4 for rank in range(EXPERTS)]
    seconds = []
    with closing(pool.slots):
        for token in range(1200):
            if token == 800:
                pool.hits = 0
                pool.misses = 0
                seconds = []
            choices = [list(dict.fromkeys(draw.choices(keys, demand, k=40)))[:CHOSEN] for keys in pool.keys.values()]
            started = time.thread_time()
            for keys in choices:
                for slot in pool.fetch(keys).values():
                    pool.slots.wait(slot)
                pool.guess(keys)
            seconds.append(time.thread_time() - started)
    rate = pool.hits / (pool.hits + pool.misses)
    print(f"bookkeeping: {1e3 * statistics.mean(seconds):.2f} ms a token at {rate:.0%} hits")


def guesses():
    """On the demo, the only trained router at hand."""
    with ds4mlx.load(expert_slots=8) as engine:
        for question in "What is ds4mlx?", "How do I get started?", "What is DSpark?":
            ds4mlx.generate(engine, question, temperature=0, draft=False)
        print(f"next-router guesses on the demo: {engine.pools.all[0].trust:.0%} came true")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path)
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
        os.environ["XDG_CACHE_HOME"] = name
        reads(Path(name))
        bookkeeping(Path(name))
        guesses()
