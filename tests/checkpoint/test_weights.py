import random

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.shard import Read
from ds4mlx.checkpoint.stored import allocate, bytes_of
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.quant.matrix import FP8, Form
from tests.checkpoint.editing import all_values, read_tensors, released_values


@pytest.fixture(params=["small", "v4_tiny"])
def checkpoint(request):
    with Checkpoint(request.getfixturevalue(request.param)) as checkpoint:
        yield checkpoint


def test_everything_has_its_released_value_and_every_byte_is_counted(checkpoint):
    counts, tensors = [], read_tensors(checkpoint.folder)
    values = all_values(Weights(checkpoint, counts.append))
    for name in (*checkpoint.matrices, *checkpoint.tables):
        assert np.array_equal(values[name], released_values(tensors, name, checkpoint.config.scale_tile)), name
    for name, experts in checkpoint.experts.items():
        for projection in "w1", "w2", "w3":
            expected = [released_values(tensors, f"{name}.{e}.{projection}") for e in range(len(experts))]
            assert np.array_equal(values[f"{name}.{projection}"], expected), name
    for name in checkpoint.arrays:
        assert bytes(Weights(checkpoint).array(name)) == tensors[name][2], name
    on_disk = sum(table.file_bytes for table in checkpoint.tables.values())
    assert sum(counts) == sum(tensor.nbytes for tensor in checkpoint.tensors()) - on_disk


@pytest.mark.parametrize("name", ["layers.1.attn.wo_a", "layers.1.attn.wq_b", "head"])
def test_a_block_equals_that_part_of_the_whole(checkpoint, name):
    weights, rng = Weights(checkpoint), random.Random(0)
    whole = weights.matrix(name).dequantize()
    for _ in range(10):
        rows = slice(*sorted(rng.sample(range(whole.shape[0] + 1), 2)))
        columns = slice(*sorted(rng.sample(range(0, whole.shape[1] + 1, 32), 2)))
        assert mx.array_equal(weights.matrix(name, rows, columns).dequantize(), whole[rows, columns])


def test_chosen_experts_come_in_the_order_asked(checkpoint):
    ffn = Weights(checkpoint).under("layers").under("2.ffn")
    for some, every in zip(ffn.experts("experts", [3, 0]), ffn.experts("experts"), strict=True):
        assert mx.array_equal(some.dequantize(), every.dequantize()[mx.array([3, 0])])


@pytest.mark.slow
def test_one_buffer_of_more_than_2_gib_is_filled_to_its_end(tmp_path):
    size = 33 << 26
    with (tmp_path / "sparse").open("wb") as file:
        file.seek(size - 4)
        file.write(b"\1\2\3\4")
    stack = allocate(Form(FP8, 8192, 8192, mx.uint8), 33)
    Read(Folder(tmp_path).shard("sparse"), 0, [bytes_of(stack.arrays)[0].data.cast("B")]).run(cached=False)
    assert stack.arrays[0][32:, -1:, -1:].item() == 0x04030201
