import os

import numpy as np
import pytest

from ds4mlx import CheckpointError
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.weights import Weights
from tests.checkpoint.editing import read_tensors, released_values
from tests.checkpoint.small import small_config
from tests.support.make_checkpoint import make_checkpoint

TABLE = "layers.1.engram.embed"


@pytest.fixture
def weights(scratch_copy):
    with Checkpoint(scratch_copy) as checkpoint:
        yield Weights(checkpoint)


@pytest.mark.parametrize("shape", [(1, 6), (8, 6), (700, 6), (0, 6), (5,)])
def test_rows_come_in_the_shape_and_order_of_their_ids(weights, shape):
    table = released_values(read_tensors(weights.checkpoint.folder), TABLE)
    ids = np.random.default_rng(0).integers(len(table), size=shape, dtype=np.int32)
    rows = weights.rows(TABLE).read(ids).result()
    assert rows.dtype == np.float32 and np.array_equal(rows, table[ids])


def test_a_repeated_row_is_read_once(weights, monkeypatch):
    pread, offsets = os.pread, []
    monkeypatch.setattr(os, "pread", lambda *call: offsets.append(call[2]) or pread(*call))
    weights.rows(TABLE).read(np.tile([7, 3, 7], 100)).result()
    assert len(offsets) == 4  # the codes and the scales of two rows


def test_an_id_outside_the_table_never_reads_a_neighbouring_tensor(weights):
    for row in -1, weights.checkpoint.tables[TABLE].rows:
        with pytest.raises(IndexError):
            weights.rows(TABLE).read(np.array([0, row]))


def test_a_table_that_is_cut_off_is_an_error(weights):
    reader = weights.rows(TABLE)
    os.truncate(weights.checkpoint.tables[TABLE].parts[0].shard.path, 100)
    with pytest.raises(CheckpointError, match="model-00008"):
        reader.read(np.arange(50)).result()


def test_marked_rows_are_found_past_2_to_the_32_and_36_bytes(tmp_path):
    config = small_config(engram_vocab_size=48_000_000, engram_head_dim=256)
    make_checkpoint(config, tmp_path, hollow=r"engram\.embed")
    (path,) = tmp_path.glob("model-00008*")
    ids = np.array([0, (1 << 24) - 1, 1 << 24, (1 << 28) - 1, (1 << 28) + 1, 288_000_000], np.int32)
    try:
        with path.open("r+b") as file:
            start = 8 + int.from_bytes(file.read(8), "little")  # the codes come first, then the scales
            rows = Checkpoint(tmp_path).tables[TABLE].rows
            for mark, row in enumerate(ids.tolist()):
                os.pwrite(file.fileno(), bytes([0x38 + mark]) * 256, start + row * 256)  # 1 + mark / 8
                os.pwrite(file.fileno(), bytes(range(127 + mark, 135 + mark)), start + rows * 256 + row * 8)
        found = Weights(Checkpoint(tmp_path)).rows(TABLE).read(np.append(ids, np.int32(1 << 28))).result()
    finally:
        path.unlink()  # it takes no space, but would alarm a backup
    marks = np.arange(len(ids))[:, None]
    assert np.array_equal(found[:-1], (1 + marks / 8) * 2.0 ** (marks + np.arange(256) // 32))
    assert not found[-1].any()
