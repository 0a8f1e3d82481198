"""From the gate's logits to each row's experts and their weights."""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.metal.op import Op


def route(
    logits: mx.array, given: mx.array | None, bias: mx.array | None, k: int, scale: float
) -> tuple[mx.array, mx.array]:
    """For float32 logits [rows, experts]: the experts, int32 [rows, k], and their weights, float32 [rows, k].

    The experts are those `given`, or else the k best by score plus `bias`, in ascending order. The lower id wins a tie.
    """
    scores = mx.sqrt(mx.logaddexp(logits, 0))
    if given is None:
        assert bias is not None
        given = mx.sort(mx.argsort(-(scores + bias), axis=1)[:, :k], axis=1).astype(mx.int32)
    weights = mx.take_along_axis(scores, given, axis=1)
    if k > 1:
        weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-20)
    return given, weights * scale


ROUTE = Op(route, row_args=2)
