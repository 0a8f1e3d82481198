"""Packed scales come back exactly, whatever they are, and the released ones take a sixth of the room."""

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.checkpoint.stored import form_bytes
from ds4mlx.quant.matrix import FP4, Form
from ds4mlx.quant.packed_scales import exception_table, pack, unpack


@pytest.mark.parametrize("seed", range(40))
def test_any_scales_come_back(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 9), random.choice([1, 2, 23, 24, 25, 48, 72, 160])
    matrices = []
    for share in random.choice([0, 0.002, 0.05, 1], 3):
        bases = random.choice([0, 1, 119, 253, 254, 255], (shape[0], 1))
        usual = np.minimum(bases + random.integers(2, size=shape), 255)
        matrices.append(np.where(random.random(shape) < share, random.integers(256, size=shape), usual).astype("u1"))
    words, exceptions = [], np.empty((0, 24), np.uint8)
    for scales in matrices:  # as the experts of a layer share a table
        packed, more = pack(scales, len(exceptions))
        words.append(packed)
        exceptions = np.concatenate([exceptions, more])
    assert np.array_equal(unpack(mx.array(np.stack(words)), exception_table(exceptions), shape[1]), matrices)


def test_the_stored_bits():
    scales = np.full((2, 26), 120, np.uint8)
    scales[0, [0, 9, 25]] = 121
    scales[1, 23] = 118
    words, exceptions = pack(scales, 7)
    assert words.tolist() == [[0x78000201, 0x78FFFFFE], [0xFF000007, 0x78000000]]
    assert exceptions.tolist() == [[120] * 23 + [118]]


def test_a_released_expert_takes_at_most_17_9_mb():
    forms = (Form(FP4, *shape, mx.uint32) for shape in [(2304, 5120), (5120, 2304), (2304, 5120)])
    assert sum(map(form_bytes, forms)) == 17_885_184
