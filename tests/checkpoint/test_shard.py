import errno
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ds4mlx import CheckpointError
from ds4mlx.checkpoint import shard as module
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.shard import Read, coalesce, read_all

DATA = random.Random(0).randbytes(20_000)


@pytest.fixture
def shard(tmp_path):
    (tmp_path / "shard").write_bytes(DATA)
    return Folder(tmp_path).shard("shard")


def buffers(*sizes):
    return [memoryview(bytearray(size)) for size in sizes]


def test_reads_keep_to_the_limits_of_macos_and_survive_short_counts(shard, monkeypatch):
    preadv, rng = os.preadv, random.Random(0)

    def strict(descriptor, batch, offset):
        assert len(batch) <= 1024 and sum(map(len, batch)) <= 4096
        return rng.randint(1, preadv(descriptor, batch, offset))

    monkeypatch.setattr(module, "_CALL_BYTES", 4096)
    monkeypatch.setattr(os, "preadv", strict)
    for targets in buffers(*[1] * 3000), buffers(9000, 0, 5, 4096, 700):
        Read(shard, 3, targets).run()
        assert b"".join(targets) == DATA[3 : 3 + sum(map(len, targets))]


@pytest.mark.parametrize("seed", range(20))
def test_coalesced_reads_fill_the_same_buffers(shard, seed):
    rng = random.Random(seed)
    reads = [Read(shard, 100 * rng.randrange(20), buffers(40, rng.choice([60, 160, 7]))) for _ in range(15)]
    limit = rng.choice([50, 250, 10_000])
    for read in coalesce(reads, limit):
        assert read.nbytes <= limit
        read.run(cached=bool(seed % 2))
    assert all(b"".join(read.buffers) == DATA[read.offset : read.offset + read.nbytes] for read in reads)


def test_neighbours_become_one_read(shard):
    assert [(r.offset, r.nbytes) for r in coalesce(Read(shard, at, buffers(10)) for at in (20, 0, 10, 31))] == [
        (0, 30),
        (31, 10),
    ]


def test_a_file_that_vanishes_is_an_error_until_it_is_back(shard):
    read, away = Read(shard, 0, buffers(10)), shard.path.rename(shard.path.with_name("away"))
    with pytest.raises(CheckpointError, match="disk is connected"):
        read.run()
    away.rename(shard.path)
    read.run()
    assert read.buffers[0] == DATA[:10]


def test_a_file_that_changes_is_not_read(shard):
    file = shard.open()
    os.truncate(shard.path, 100)
    for attempt in lambda: file.read(90, buffers(20)), lambda: file.gather([0, 90], 20):
        with pytest.raises(CheckpointError, match="ends early"):
            attempt()
    shard.path.write_bytes(DATA[::-1])
    os.utime(shard.path, (0, 0))
    with pytest.raises(CheckpointError, match="has changed"):
        shard.open()


def test_no_read_outlives_a_failure(shard, monkeypatch):
    began, finished = threading.Event(), []

    def failing(descriptor, batch, offset):
        if offset == 0:
            began.wait()
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        began.set()
        threading.Event().wait(0.05)
        finished.append(offset)
        return len(batch[0])

    monkeypatch.setattr(os, "preadv", failing)
    with ThreadPoolExecutor(2) as threads:
        with pytest.raises(CheckpointError, match=f"{shard.path}: Input/output error"):
            read_all([Read(shard, 100 * i, buffers(10)) for i in range(50)], threads)
        seen = list(finished)
    assert 100 in seen and seen == finished and len(seen) < 49
