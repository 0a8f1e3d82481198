"""Quantizing to MLX's affine format with a search for each group's scale and bias.

`mx.quantize` stretches the levels from a group's least weight to its greatest. With 4 or 8 levels that spends most of
them on the tails, where few weights are.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.quant.matrix import Format, Matrix

# In steps between levels: how far inside a group's extremes the outermost levels start, and how far they then move.
_OVERHANGS = (0.0, 0.6, 1.2)
_NUDGES = (*itertools.product((0.0, 0.15, -0.15), repeat=2), (0.0, 0.0))
_TINY = 1e-9


class _Fit(NamedTuple):
    """A candidate quantization: for each group, the levels scale × (code − centre), about the group's mean."""

    scale: mx.array
    centre: mx.array
    explained: mx.array  # the group's variance less its squared error: more is better


def search(weights: mx.array, format: Format, importance: mx.array | None = None) -> Matrix:
    """`weights` [rows, columns] in the affine `format` (2 to 6, or 8 bits), with BF16 scales and biases.

    The squared error of each column counts in proportion to `importance` [columns], which is positive. A pass rounds
    every weight to its nearest level, then refits the levels to those codes by least squares. Up to 4 bits there are
    20: nine from different starts, ten around each group's best so far, and a rounding to the levels as stored.
    """
    top = (1 << format.bits) - 1
    groups = weights.astype(mx.float32).reshape(len(weights), -1, format.group)
    share = mx.ones((1, format.group)) if importance is None else importance.reshape(-1, format.group)
    share = share / _total(share)
    mean = _total(share * groups)
    least = groups.min(-1, keepdims=True)
    greatest = groups.max(-1, keepdims=True)
    # In units of each group's range, so that neither tiny nor huge weights upset the sums of squares.
    span = mx.where(greatest > least, greatest - least, 1)
    values = (groups - mean) / span
    least = (least - mean) / span

    overhangs, nudges = (_OVERHANGS, _NUDGES) if format.bits <= 4 else (_OVERHANGS[:1], _NUDGES[:1])
    best = None
    for below, above in itertools.product(overhangs, repeat=2):
        scale = 1 / (top + below + above)
        best = _better(best, _refit(values, share, top, scale, -least / scale - below))
    assert best is not None
    for below, above in nudges:
        shrink = top / (top + below + above)
        best = _better(best, _refit(values, share, top, best.scale * shrink, best.centre / shrink - below))

    scales = (best.scale * span).astype(mx.bfloat16)
    biases = (mean - scales * best.centre).astype(mx.bfloat16)
    codes = mx.clip(mx.round((groups - biases) / mx.where(scales > 0, scales, 1)), 0, top)
    return Matrix(format, _pack(codes.astype(mx.uint32), format.bits), scales.squeeze(-1), biases.squeeze(-1))


def _refit(values: mx.array, share: mx.array, top: int, scale: mx.array | float, centre: mx.array) -> _Fit:
    codes = mx.clip(mx.round(values / scale + centre), 0, top)
    weighted = share * codes
    centre = _total(weighted)
    covariance = _total(weighted * values)  # as the values' mean is 0
    variance = _total(weighted * codes) - centre * centre
    # Where all the weight is on one code, the variance is rounding noise and any scale is as good as the last.
    scale = mx.where(variance > 1e-5 * (1 + centre * centre), mx.maximum(covariance / variance, _TINY), scale)
    return _Fit(scale, centre, covariance * scale)


def _better(best: _Fit | None, fit: _Fit) -> _Fit:
    if best is not None:
        improved = fit.explained > best.explained
        fit = _Fit(*(mx.where(improved, new, old) for new, old in zip(fit, best, strict=True)))
    mx.eval(fit)  # or the temporaries of many passes would be alive at once
    return fit


def _total(values: mx.array) -> mx.array:
    return values.sum(-1, keepdims=True)


def _pack(codes: mx.array, bits: int) -> mx.array:
    """Each row's codes end to end, lowest bit first, as uint32 words."""
    run = 8 // math.gcd(bits, 8)  # the fewest codes that fill whole bytes
    word = mx.uint64 if run * bits > 32 else mx.uint32
    joined = _total(codes.reshape(-1, run).astype(word) << mx.arange(0, run * bits, bits, dtype=word))
    return joined.view(mx.uint8)[:, : run * bits // 8].reshape(len(codes), -1).view(mx.uint32)
