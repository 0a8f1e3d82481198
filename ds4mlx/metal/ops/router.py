"""From the gate's logits to each row's experts and their weights."""

from __future__ import annotations

from collections.abc import Iterator

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import Launch, Launcher, Shape
from ds4mlx.metal.op import Arguments, Op, close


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


def _launch(
    gpu: Launcher, logits: mx.array, given: mx.array | None, bias: mx.array | None, k: int, scale: float
) -> tuple[mx.array, mx.array]:
    launch = gpu(_plan, logits.shape, given is not None, k, scale)
    experts, weights = launch([logits, bias if given is None else given])
    return experts, weights


def _plan(shape: Shape, given: bool, k: int, scale: float) -> Launch | None:
    rows, experts = shape
    if experts > 32 * 32:  # their scores would not fit in one SIMD group's registers
        return None
    return Launch(
        "route",
        inputs=("logits", "given" if given else "bias"),
        outputs={"experts": ((rows, k), mx.int32), "weights": ((rows, k), mx.float32)},
        constants={"EXPERTS": experts, "CHOSEN": k, "SCALE": float(scale), "GIVEN": given, "THREADS": 32},
        threadgroups=(rows, 1, 1),
        threads=32,
    )


def _agrees(got: tuple[mx.array, mx.array], expected: tuple[mx.array, mx.array], args: Arguments) -> bool:
    """A near-tie may go either way: the kernel's experts must be as good as the reference's, with the right weights."""
    logits, given, bias, k, scale = args
    experts = got[0]
    if given is not None:
        return close(got, expected, args)
    if not ((experts >= 0) & (experts < len(bias))).all() or not (experts[:, 1:] > experts[:, :-1]).all():
        return False
    merits = mx.sqrt(mx.logaddexp(logits, 0)) + bias
    ours, theirs = (mx.sort(mx.take_along_axis(merits, ids, axis=1), axis=1) for ids in (experts, expected[0]))
    return close(ours, theirs, args) and close(got, route(logits, experts, None, k, scale), args)


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    layers = (*config.layers, *(config.draft.stages if config.draft else ()))
    for experts, k, hashed in sorted({(layer.experts, layer.experts_per_token, layer.hashed) for layer in layers}):
        choice = (
            (draw.ids(rows, k, experts, padded=False), None) if hashed else (None, draw.normal(experts, spread=0.2))
        )
        yield draw.normal(rows, experts, spread=3), *choice, k, config.routed_scaling_factor


ROUTE = Op(route, row_args=2, launch=_launch, examples=_examples, agrees=_agrees, both_phases=True)
