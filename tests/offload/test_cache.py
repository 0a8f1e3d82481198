"""Whatever is asked of a cache, a slot that it hands out holds that expert's bytes."""

import os
import random
import time

import mlx.core as mx
import pytest

from ds4mlx.checkpoint.files import Folder
from ds4mlx.errors import CheckpointError
from ds4mlx.offload.cache import ActivePrompt
from ds4mlx.offload.disk_queue import Priority
from ds4mlx.offload.mirrors import Mirror
from tests.offload.disks import EXPERTS, LAYERS, HeldDisk, fetched, holds, layer_of, marked_layers, new_cache, opened


@pytest.fixture
def queued(monkeypatch):
    """For `use`. Queued work runs as late as it can, which is when it is waited for, and must see the right bytes."""
    monkeypatch.setattr(mx, "async_eval", lambda *_: None)
    works = []
    yield works
    assert works and all(work.tolist() == [key + 1 for key in keys] for work, keys in works)


def use(cache, slots, queued):
    """Check each key's slot now, and queue work that reads a byte of each."""
    assert holds(cache, slots)
    work = cache.slots.stack.w2.arrays[1][mx.array(list(slots.values()), mx.int32), 0, 0]
    cache.slots.pin(slots.values(), work)
    queued.append((work, list(slots)))


def random_call(draw, caches, queued):
    """A part of a decode step or of a prompt, or a move between two caches. Each slot that it uses is checked."""
    cache, other = draw.sample(caches, 2)
    usage = cache.usage
    layer = usage.layers[str(draw.randrange(LAYERS))]
    keys = draw.sample(layer, draw.randint(1, min(cache.slots.count, EXPERTS)))
    if len(usage.prompts) < 2:
        usage.begin(ActivePrompt(draw.choice([20, 2000])))
    prompt = draw.choice(usage.prompts)
    move = draw.random()
    if move < 0.25:
        use(cache, cache.fetch(layer, keys), queued)
    elif move < 0.45:
        use(cache, cache.fetch_for_prompt(prompt, layer, {key: draw.randrange(60) for key in keys}), queued)
    elif move < 0.6:  # as a step that runs ahead, which waits for no read
        ready = {key: slot for key, slot in zip(layer, cache.table(layer).array.tolist(), strict=True) if slot >= 0}
        assert all(map(cache.slots.is_whole, ready.values()))
        use(cache, ready, queued)
    elif move < 0.8:
        cache.guess(
            layer, draw.sample(layer, 4), 3, draw.choice([Priority.GUESS, Priority.AHEAD]), draw.choice([None, prompt])
        )
    elif move < 0.85:
        prompt.held ^= set(keys)
    elif move < 0.9:
        cache.prefetch(keys[:2])
    elif move < 0.93:
        usage.end(prompt)
    elif move < 0.98:
        other.move_to(cache, [layer])
    else:
        cache.drain()


@pytest.mark.parametrize("count", [2, 5, 6, 7, 12, 18])
def test_any_run_of_calls(tmp_path, queued, count):
    draw = random.Random(count)
    with opened(marked_layers(tmp_path), count) as (cache, loader):
        caches = [cache, new_cache(cache.usage, 4, loader)]
        for _ in range(600):
            random_call(draw, caches, queued)


@pytest.mark.parametrize("count", [5, 8, 15])
def test_any_run_of_calls_on_slow_disks_that_fail(tmp_path, monkeypatch, queued, count):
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
        caches = [cache, new_cache(cache.usage, 4, loader)]
        for _ in range(400):
            try:
                random_call(draw, caches, queued)
            except CheckpointError:
                failures += 1
                for each in caches:
                    each.drain()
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
        assert (cache.usage.hits, cache.usage.misses) == (1, 4)


def test_the_table_leaves_out_an_expert_until_it_is_whole(tmp_path, monkeypatch):
    disk = HeldDisk(monkeypatch)
    with opened(marked_layers(tmp_path), 4) as (cache, _):
        (slot,) = cache.fetch(layer_of(7), [7]).values()
        assert cache.table(layer_of(7)).array.tolist() == [-1] * EXPERTS
        disk.finish()
        cache.slots.wait(slot)
        assert cache.table(layer_of(7)).array.tolist() == [-1, slot, -1, -1, -1, -1]


def test_a_move_keeps_the_most_recently_used_of_both_caches_and_reads_nothing(tmp_path):
    with opened(marked_layers(tmp_path), 3) as (cache, loader):
        other = new_cache(cache.usage, 3, loader)
        for key in 0, 6, 7, 1, 8, 2:
            assert fetched(other if key < 6 else cache, [key])
        other.move_to(cache, [layer_of(0)])
        assert [key for key in range(12) if key in cache or key in other] == [1, 2, 8]
        assert fetched(cache, [1, 2]) and loader.bytes_read == 6 * cache.usage.experts[0].nbytes


def test_a_long_prompt_passes_through_a_few_slots_and_keeps_only_its_last_tokens_experts(tmp_path):
    with opened(marked_layers(tmp_path), 9) as (cache, _):
        assert fetched(cache, [0]) and fetched(cache, [12])
        cache.usage.begin(prompt := ActivePrompt(2000))
        for layer in layer_of(0), layer_of(6), layer_of(12):
            ages = dict.fromkeys(layer[1:], 1500) | {layer[1]: 3}
            assert holds(cache, cache.fetch_for_prompt(prompt, layer, ages))
        assert all(key in cache for key in (0, 12, 1, 7, 13))


def test_steps_leave_a_prompt_the_experts_that_it_has_read_ahead(tmp_path):
    with opened(marked_layers(tmp_path), 8) as (cache, loader):
        cache.usage.begin(prompt := ActivePrompt(2000, held={6, 7, 8}))
        cache.guess(layer_of(6), [6, 7, 8], 3, Priority.AHEAD, prompt)
        for key in *range(6), *range(9, 18):
            assert fetched(cache, [key])
        assert holds(cache, cache.fetch_for_prompt(prompt, layer_of(6), dict.fromkeys([6, 7, 8], 0)))
        assert loader.bytes_read == 18 * cache.usage.experts[0].nbytes


def test_a_wrong_guess_is_the_first_to_go(tmp_path):
    with opened(marked_layers(tmp_path), 4) as (cache, _):
        assert fetched(cache, [0, 1])
        cache.guess(layer_of(6), [6], 1, Priority.GUESS)
        assert fetched(cache, [7]) and fetched(cache, [8])
        assert [key in cache for key in (0, 1, 6)] == [True, True, False]
