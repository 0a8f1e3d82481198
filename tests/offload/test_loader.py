"""What reaches the disk, and in which order, for experts of the released size."""

import os
import threading
import time

import pytest

from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.shard import OpenShard
from ds4mlx.disk_wait import is_waiting_for_disk
from ds4mlx.errors import CheckpointError
from ds4mlx.offload.disk_queue import PIECE_BYTES, THREADS, Priority
from ds4mlx.offload.mirrors import Mirror
from ds4mlx.tools.disks import read_speeds
from tests.offload.disks import RELEASED, HeldDisk, fetched, layer_of, marked_layers, opened


@pytest.fixture
def layers(tmp_path):
    return marked_layers(tmp_path, shape=RELEASED, marked=False)


@pytest.fixture
def disk(monkeypatch):
    return HeldDisk(monkeypatch)


def test_one_miss_has_nine_reads_in_flight(layers, disk):
    with opened(layers, 1) as (cache, _):
        cache.fetch(layer_of(0), [0])
        disk.wait_for(9)
        disk.finish()
        cache.slots.wait(0)
        assert max(disk.sizes(cache.usage.experts[0])) <= PIECE_BYTES
        assert sum(disk.sizes(cache.usage.experts[0])) == cache.usage.experts[0].nbytes


def test_a_miss_waits_behind_at_most_one_piece_a_thread(layers, disk):
    with opened(layers, 8) as (cache, _):
        cache.guess(layer_of(6), range(6, 10), 4, Priority.AHEAD)
        disk.wait_for(1)
        ahead = len(disk.started)
        cache.fetch(layer_of(0), [0])
        disk.wait_for(THREADS)
        assert ahead <= THREADS and len(disk.sizes(cache.usage.experts[0])) == THREADS - ahead
        while sum(disk.sizes(cache.usage.experts[0])) < cache.usage.experts[0].nbytes:
            count = len(disk.started)
            disk.finish(1)
            disk.wait_for(count + 1)
        assert len(disk.started) == ahead + len(disk.sizes(cache.usage.experts[0]))  # nothing else has started since
        disk.finish()


def test_a_read_that_is_waited_for_overtakes_all_other_guesses(layers, disk):
    with opened(layers, 8) as (cache, _):
        cache.guess(layer_of(0), [0, 1, 2], 3, Priority.GUESS)
        disk.wait_for(1)
        assert not disk.sizes(cache.usage.experts[2])
        waiter = threading.Thread(target=cache.slots.wait, args=[2])
        guessed = len(disk.started)
        waiter.start()
        disk.wait_for(guessed + 9)
        _, passed, awaited = cache.usage.experts[:3]
        assert sum(disk.sizes(awaited)) == awaited.nbytes and not disk.sizes(passed)
        assert is_waiting_for_disk(waiter)
        disk.finish()
        waiter.join()
        assert not is_waiting_for_disk(waiter)


def test_a_wrong_guess_reads_under_half_of_its_bytes_and_a_right_one_is_read_once(layers, disk):
    with opened(layers, 4) as (cache, _):
        cache.guess(layer_of(0), [0, 1], 2, Priority.GUESS)
        disk.wait_for(1)
        found = cache.fetch(layer_of(0), [1])
        disk.finish()
        cache.slots.wait(found[1])
        time.sleep(0.03)
        wrong, right = cache.usage.experts[:2]
        assert 0 < sum(disk.sizes(wrong)) < wrong.nbytes / 2 and 0 not in cache
        assert sum(disk.sizes(right)) == right.nbytes


def test_a_slow_mirror_gets_little_but_is_tried_again(layers, tmp_path, monkeypatch):
    marked_layers(tmp_path / "mirror", shape=RELEASED, marked=False)
    experts = [expert for layer in layers.values() for expert in layer]
    mirror = Mirror(tmp_path / "mirror", {experts[0].w1.parts[0].shard: Folder(tmp_path / "mirror").shard("shard")})
    delay = 0.3
    monkeypatch.setattr(
        OpenShard, "read", lambda file, *_: time.sleep(delay * (file.path.parent == mirror.folder) + 1e-3)
    )
    with opened(layers, 1, [mirror]) as (_, loader):
        own, mirrored = read_speeds(experts, loader, at_once=1, nbytes=2 * 10**9)
        assert 0 < mirrored < own / 4
        delay = 0
        own, mirrored = read_speeds(experts * 30, loader, at_once=1, nbytes=5 * 10**9)
        assert mirrored > 0


def test_a_descriptor_that_has_failed_is_not_used_again(tmp_path, monkeypatch):
    """As after a disk is unplugged and plugged in again, while someone still holds the error."""
    preadv = os.preadv
    dead = []

    def read(descriptor, buffers, offset):
        if dead in ([], [descriptor]):
            dead[:] = [descriptor]
            raise OSError(6, "Device not configured")
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", read)
    with opened(marked_layers(tmp_path), 2) as (cache, _):
        with pytest.raises(CheckpointError) as held:
            fetched(cache, [0])
        cache.drain()
        assert fetched(cache, [0]) and "Device not configured" in str(held.value)
