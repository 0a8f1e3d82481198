"""The reference's results, and ways to compare with them."""

from itertools import accumulate, pairwise
from pathlib import Path

import mlx.core as mx

from ds4mlx.metal.ops import attention, indexer, packing
from ds4mlx.quant.rows import RowFormat

DATA = Path(__file__).parent / "data"


def golden(name):
    arrays = mx.load(str(DATA / f"{name}.safetensors"))
    mx.eval(arrays)
    return arrays


V41, V4 = golden("v41-tiny-golden/f32"), golden("v4-tiny-golden/golden_f32")
V41_IDS, V4_IDS = V41["input_ids"].tolist(), V4["input_ids"].tolist()


def feed(session, ids, sizes):
    """The logits of `ids`, given to the session in pieces of these sizes."""
    return mx.concatenate([session.logits(ids[a:b]) for a, b in pairwise([0, *accumulate(sizes)])])


def worst(got, expected):
    assert got.shape == expected.shape
    return mx.abs(got - expected).max().item()


def relative(got, expected):
    """V4's measure: for each position, the norm of the error over the norm of the golden."""
    assert got.shape == expected.shape
    return mx.linalg.norm(got - expected, axis=-1) / mx.linalg.norm(expected, axis=-1)


def stop_rounding(monkeypatch):
    """Make the references keep float32 rows in the cache. Then no code can flip, so any ids compare closely."""
    monkeypatch.setattr(RowFormat, "nbytes", property(lambda format: 4 * format.width))
    monkeypatch.setattr(packing, "pack", lambda x, _: mx.contiguous(x).view(mx.uint8))
    for module in attention, indexer:
        monkeypatch.setattr(module, "unpack", lambda rows, _: mx.contiguous(rows).view(mx.float32))
        monkeypatch.setattr(module, "dots", _unrounded_dots)


def _unrounded_dots(x, rows, _, transpose=True):
    rows = mx.contiguous(rows).view(mx.float32)
    return x @ (rows.swapaxes(-1, -2) if transpose else rows)
