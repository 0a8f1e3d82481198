import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.quant import lowbit
from ds4mlx.quant.lowbit import search
from ds4mlx.quant.matrix import FP4, Format, Matrix


def fp4_weights(draw):
    """Trained weights are bell-shaped, with tails somewhat heavier than a normal's, before they are rounded to FP4."""
    values = mx.array(draw(np.random.default_rng(0), (32, 1024)).astype(np.float32)) * 0.02
    return Matrix(FP4, *mx.quantize(values, mode="mxfp4")).dequantize()


def squares(matrix, weights):
    return mx.square(matrix.dequantize() - weights)


@pytest.mark.parametrize(
    "draw", [lambda r, s: r.standard_normal(s), lambda r, s: r.standard_t(5, s)], ids=["normal", "t5"]
)
@pytest.mark.parametrize("group", [32, 64])
@pytest.mark.parametrize(("bits", "limit"), [(2, 0.7), (3, 0.8), (4, 0.8), (5, 1.0), (6, 1.0), (8, 1.0)])
def test_the_error_is_below_plain_roundings_at_the_same_size(draw, group, bits, limit):
    weights, format = fp4_weights(draw), Format("affine", bits, group)
    ours, plain = search(weights, format), Matrix(format, *mx.quantize(weights.astype(mx.bfloat16), group, bits))
    assert [(a.shape, a.dtype) for a in ours.arrays] == [(a.shape, a.dtype) for a in plain.arrays]
    assert squares(ours, weights).sum() <= limit * squares(plain, weights).sum()


def test_importance_moves_the_error_to_the_columns_that_matter_least():
    weights, format = fp4_weights(lambda r, s: r.standard_normal(s)), Format("affine", 2, 64)
    importance = mx.array(np.random.default_rng(1).lognormal(0, 1.5, 1024).astype(np.float32))
    guided, blind = ((squares(search(weights, format, i), weights) * importance).sum() for i in (importance, None))
    assert guided < 0.8 * blind


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**40])
def test_groups_with_one_or_two_values_are_kept(bits, scale):
    spike = np.where(np.arange(64) == 5, 6.0, 0.0)
    weights = mx.array(np.stack([spike * 0, spike * 0 + 1.5, spike, -spike, np.tile([-3, 3], 32)]) * scale, mx.float32)
    restored = search(weights, Format("affine", bits, 64)).dequantize()
    assert mx.abs(restored - weights).max() <= 0.05 * scale
    assert not restored[0].any()


def test_the_search_makes_20_passes(monkeypatch):
    refit, calls = lowbit._refit, []
    monkeypatch.setattr(lowbit, "_refit", lambda *arguments: calls.append(1) or refit(*arguments))
    search(mx.ones((1, 64)), Format("affine", 2, 64))
    assert len(calls) + 1 == 20  # and the last rounding
