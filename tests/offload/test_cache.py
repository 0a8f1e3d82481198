"""Whatever is asked of a pool, a slot that it hands out holds that expert's bytes."""

import random
from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.stored import StoredExpert, StoredMatrix, Tensor
from ds4mlx.offload.cache import ExpertCache
from ds4mlx.quant.matrix import FP4

LAYERS, EXPERTS, SIDE = 3, 6, 32
CODES, SCALES = SIDE * SIDE // 2, SIDE


def marked_layers(folder, start=0, stride=4096):
    """In a sparse file. Every byte of an expert is its number plus one."""
    size = 3 * (CODES + SCALES)
    with (folder / "shard").open("wb") as file:
        for number in range(LAYERS * EXPERTS):
            file.seek(start + number * stride)
            file.write(bytes([number + 1]) * size)
    shard = Folder(folder).shard("shard")

    def matrix(offset):
        codes = Tensor(shard, offset, CODES, "I8", (SIDE, SIDE // 2))
        return StoredMatrix(FP4, SIDE, SIDE, (codes, Tensor(shard, offset + CODES, SCALES, "F8_E8M0", (SIDE, 1))))

    starts = range(start, start + LAYERS * EXPERTS * stride, stride)
    experts = [StoredExpert(*map(matrix, range(first, first + size, size // 3))) for first in starts]
    return {str(layer): experts[layer * EXPERTS :][:EXPERTS] for layer in range(LAYERS)}


def holds(stack, slot, key):
    return all((np.array(array[slot]).view(np.uint8) == key + 1).all() for m in stack for array in m.arrays)


def fetched(pool, keys):
    found = pool.fetch(keys)
    for slot in found.values():
        pool.slots.wait(slot)
    return all(holds(pool.slots.stack, found[key], key) for key in keys)


@pytest.mark.parametrize("count", [2, 5, 6, 12, 15, 18])
def test_any_run_of_calls(tmp_path, count):
    draw, pool = random.Random(count), ExpertCache(marked_layers(tmp_path), count)
    with closing(pool.slots):
        for _ in range(400):
            layer, move = pool.keys[str(draw.randrange(LAYERS))], draw.random()
            if move < 0.4:
                assert fetched(pool, draw.sample(layer, draw.randint(1, min(count, EXPERTS))))
            elif move < 0.7:
                band = layer[draw.randrange(0, EXPERTS, pool.staging_size) :][: pool.staging_size]
                needed = draw.sample(band, draw.randint(0, len(band)))
                stack = pool.stage(band, needed)
                assert all(holds(stack, key - band.start, key) for key in needed)
            elif move < 0.85:
                pool.expect(layer, 1000)
            elif move < 0.95:
                pool.prefetch(draw.sample(layer, 2))
            else:
                pool.rest()


@pytest.mark.parametrize("start", [2**32 - 6000, 2**36 - 6000])
def test_experts_past_2_to_the_32_and_36_bytes(tmp_path, start):
    pool = ExpertCache(marked_layers(tmp_path, start), 6)
    with closing(pool.slots):
        assert fetched(pool, [0, 1, 2, 17])


def test_the_least_recently_used_goes_and_prefill_spares_the_rest(tmp_path):
    pool = ExpertCache(marked_layers(tmp_path), 15)
    with closing(pool.slots):
        assert fetched(pool, [0, 1, 2]) and pool.misses == 3
        for layer in pool.keys.values():
            pool.stage(layer, layer)
        assert pool.slots.bytes_read == LAYERS * EXPERTS * pool.experts[0].nbytes  # those three were copied
        assert fetched(pool, [2, 1, 0]) and fetched(pool, range(3, 16)) and pool.hits == 3
        assert fetched(pool, [0, 1]) and pool.hits == 5


def test_a_slot_is_not_refilled_under_queued_work(tmp_path):
    pool = ExpertCache(marked_layers(tmp_path), 1)
    with closing(pool.slots):
        assert fetched(pool, [4])
        slow = (mx.ones((700, 700)) @ mx.ones((700, 700))).sum().astype(mx.uint8) * 0
        pool.slots.lend([0], reader := pool.slots.stack.w1.arrays[1] + slow)
        assert fetched(pool, [9]) and (reader == 5).all()


def test_guesses_are_acted_on_only_while_they_come_true(tmp_path):
    pool, reads = ExpertCache(marked_layers(tmp_path), 4), []
    with closing(pool.slots):
        for right in [True] * 60 + [False] * 60:
            before, key = pool.slots.bytes_read, len(reads) % 9
            pool.guess([key if right else 9 + key])
            reads.append(pool.slots.bytes_read > before)
            assert fetched(pool, [key])
    assert [reads[0], reads[59], reads[-1]] == [False, True, False]
