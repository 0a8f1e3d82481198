"""Whatever is asked of a cache, a slot that it hands out holds that expert's bytes."""

import os
import random
import time

import mlx.core as mx
import pytest

from ds4mlx.checkpoint.files import Folder
from ds4mlx.errors import CheckpointError
from ds4mlx.offload.disk_queue import Priority
from ds4mlx.offload.mirrors import Mirror
from ds4mlx.offload.staging import ActivePrefill, Staging
from tests.offload.disks import EXPERTS, LAYERS, fetched, holds, layer_of, marked_layers, opened


def staged(staging, prefill, band, keys, last=True):
    area = staging.stage(prefill, band, keys, last)
    slots = {key: area[key - band.start] for key in keys}
    assert holds(staging.cache, slots)
    return slots


def random_call(draw, cache, staging, prefills):
    """A part of a decode step, of a short prompt or of one of two long ones. Each slot that it uses is checked."""
    layer = cache.keys[str(draw.randrange(LAYERS))]
    prefill = draw.choice(prefills)
    move = draw.random()
    if move < 0.4:
        staging.make_room(2)
        keys = draw.sample(layer, draw.randint(1, min(cache.capacity, EXPERTS)))
        ages = {key: draw.randrange(9) for key in keys}
        assert fetched(cache, keys) if move < 0.25 else holds(cache, cache.fetch_for_prompt(layer, ages))
    elif move < 0.65:
        band = layer[draw.randrange(0, EXPERTS, staging.size) :][: staging.size]
        slots = staged(staging, prefill, band, draw.sample(band, draw.randint(0, len(band))), move < 0.55)
        cache.keep(layer, slots, {key: draw.randrange(3) for key in slots})
        if move < 0.55:
            staging.done(prefill, band)
    elif move < 0.75:
        staging.read_ahead(prefill, layer, draw.sample(layer, 4))
    elif move < 0.87:
        cache.guess(layer, draw.sample(layer, 3), 2, draw.choice([Priority.GUESS, Priority.AHEAD]))
    elif move < 0.92:
        cache.prefetch(draw.sample(layer, 2))
    elif move < 0.98:
        prefill.finished = True
        prefills[prefills.index(prefill)] = ActivePrefill([])
        cache.begin_prompt(20)
    else:
        staging.reset()
        cache.drain()


@pytest.mark.parametrize("count", [2, 5, 6, 7, 12, 15, 18])
def test_any_run_of_calls(tmp_path, count):
    draw = random.Random(count)
    with opened(marked_layers(tmp_path), count) as (cache, _):
        staging = Staging(cache)
        prefills = [ActivePrefill([]), ActivePrefill([])]
        for _ in range(600):
            random_call(draw, cache, staging, prefills)


@pytest.mark.parametrize("count", [5, 8, 15])
def test_any_run_of_calls_on_slow_disks_that_fail(tmp_path, monkeypatch, count):
    """Experts come in several pieces, each slowly, so slots are half written when they are dropped or taken over."""
    draw = random.Random(count)
    luck = random.Random(count)
    preadv = os.preadv

    def read(descriptor, buffers, offset):
        buffers[0][0] = 0xFF
        time.sleep(luck.choice([0, 1e-4, 2e-3]))
        if luck.random() < 0.005:
            raise OSError(5, "Input/output error")
        return preadv(descriptor, buffers, offset)

    layers = marked_layers(tmp_path)
    marked_layers(copy := tmp_path / "mirror")
    mirror = Mirror(copy, {layers["0"][0].w1.parts[0].shard: Folder(copy).shard("shard")})
    monkeypatch.setattr("ds4mlx.offload.disk_queue.PIECE_BYTES", 300)
    monkeypatch.setattr(os, "preadv", read)
    failures = 0
    with opened(layers, count, [mirror]) as (cache, loader):
        staging = Staging(cache)
        prefills = [ActivePrefill([]), ActivePrefill([])]
        for _ in range(400):
            try:
                random_call(draw, cache, staging, prefills)
            except CheckpointError:
                failures += 1
                staging.reset()
                cache.drain()
                loader.reconnect()
    assert 0 < failures < 100


@pytest.mark.parametrize("start", [2**32 - 2000, 2**36 - 2000])
def test_experts_past_2_to_the_32_and_36_bytes(tmp_path, start):
    with opened(marked_layers(tmp_path, start), 6) as (cache, _):
        assert fetched(cache, [0, 1, 2]) and fetched(cache, [17])


def test_the_least_recently_used_goes(tmp_path):
    with opened(marked_layers(tmp_path), 3) as (cache, _):
        for key in 0, 1, 2, 0, 3:
            assert fetched(cache, [key])
        assert [key in cache for key in range(4)] == [True, False, True, True]
        assert (cache.hits, cache.misses) == (1, 4)


def test_staging_moves_what_is_in_its_way_and_copies_what_the_cache_holds(tmp_path):
    with opened(marked_layers(tmp_path), 9) as (cache, loader):
        for key in range(9):
            assert fetched(cache, [key])
        staging = Staging(cache)
        prefill = ActivePrefill([])
        staged(staging, prefill, layer_of(6), [6, 7, 8, 9])  # the last three keys lay where the area now is
        assert loader.bytes_read == 10 * cache.experts[0].nbytes
        prefill.finished = True
        staging.make_room(1)
        assert cache.capacity == 9 and fetched(cache, [6, 7, 8]) and cache.hits == 3


def test_steps_and_other_prompts_leave_a_prefill_its_staged_experts(tmp_path):
    with opened(marked_layers(tmp_path), 15) as (cache, loader):
        staging = Staging(cache)
        long, short = ActivePrefill([]), ActivePrefill([])
        staged(staging, long, layer_of(0), range(6))
        staging.read_ahead(long, layer_of(6), range(6, 12))
        staging.done(long, layer_of(0))
        for key in 0, 12:
            staged(staging, short, layer_of(key), [key])
            staging.read_ahead(short, layer_of(key ^ 12), [key ^ 12])
            staging.done(short, layer_of(key))
            staging.make_room(3)
            assert fetched(cache, [key + 1, key + 2, key + 3])
        staged(staging, long, layer_of(6), range(6, 12))
        assert loader.bytes_read == (12 + 1 + 6) * cache.experts[0].nbytes


def test_a_slot_is_not_refilled_under_queued_work(tmp_path):
    with opened(marked_layers(tmp_path), 1) as (cache, _):
        assert fetched(cache, [4])
        slow = (mx.ones((700, 700)) @ mx.ones((700, 700))).sum().astype(mx.uint8) * 0
        cache.slots.pin([0], work := cache.slots.stack.w1.arrays[1] + slow)
        assert fetched(cache, [9]) and (work == 5).all()


def test_a_wrong_guess_is_the_first_to_go(tmp_path):
    with opened(marked_layers(tmp_path), 4) as (cache, _):
        assert fetched(cache, [0, 1])
        cache.guess(layer_of(6), [6], 1, Priority.GUESS)
        assert fetched(cache, [7]) and fetched(cache, [8])
        assert [key in cache for key in (0, 1, 6)] == [True, True, False]
