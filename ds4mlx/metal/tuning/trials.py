"""From the arguments of one real call, others of the same sizes on which to time and to test a product."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS, MAX_SHORT_TOKENS
from ds4mlx.metal.examples import random_matrix, random_rows, random_slots
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.quant.matrix import ExpertStack, Matrix

PAST_CACHE = 256 << 20
"""Bytes to read before any is read again. A step finds no weight in the GPU's cache, of 96 MB on an Ultra."""

_MOST_TRIALS = 128
_CHUNK_EXPERTS = 64
_ROWS_PER_EXPERT = 24, 64  # what the release's experts get in a short chunk of a prompt, and in a whole one


def workloads(op: Op[..., Any], args: Arguments, nbytes: int) -> list[list[Arguments]]:
    """What a job is timed on: for each kind of use, calls that read `nbytes` or more each, and PAST_CACHE together.

    Dense weights are copied to make up that much, so a larger matrix never is. Experts are read where they lie, once
    by rows that share many of them, as a draft's do, and once by rows that share none, as a batch's do.
    """
    if op.prefill_rows:
        return [[_chunk(args, rows)] for rows in _ROWS_PER_EXPERT]
    x, *rest = args
    step = random_rows(x.shape, x.dtype), *rest
    count = min(math.ceil(PAST_CACHE / nbytes), _MOST_TRIALS)
    if op.routed:
        routings = [_shared_slots, _distinct_slots] if len(x) > 1 else [_distinct_slots]
        kinds = [[_with_slots(step, routing, trial) for trial in range(count)] for routing in routings]
    else:
        kinds = [[step, *(_with_matrices(step, _copy) for _ in range(count - 1))]]
    mx.eval([trial[: op.row_args] for trials in kinds for trial in trials])
    return kinds


def _chunk(args: Arguments, rows_per_expert: int) -> Arguments:
    """A long prompt's call of its routed experts, on a part of the stack so that it takes only milliseconds."""
    x, slots, stack, *rest = args
    chosen = slots.shape[1]
    experts = min(stack.w1.shape[0], _CHUNK_EXPERTS)
    rows = max(rows_per_expert * experts // chosen, MAX_SHORT_TOKENS + 1)
    trial = random_rows((rows, x.shape[1]), x.dtype), random_slots(rows, chosen, max(experts, chosen)) % experts
    mx.eval(trial)
    return *trial, ExpertStack(*(matrix[:experts] for matrix in stack)), *rest


def order_sensitive_inputs(op: Op[..., Any], args: Arguments, rows: int = MAX_DECODE_TOKENS) -> Arguments:
    """A call of `rows` rows whose results change with the order of its sums.

    Ordinary ones hardly do: rounding to bfloat16 hides the difference in all but about one of 20,000. Here each matrix
    repeats one group of columns, and the groups of x are large and cancel, so a product is nothing but rounding errors.
    A matrix too large to duplicate stays as it is. That is the head, whose float32 results hide nothing.
    """
    x, *rest = op.select(args, mx.zeros(rows, mx.int32))
    matrices = _matrices(args)
    columns = matrices[0].shape[-1]
    group = max(matrix.format.group or 32 for matrix in matrices)
    period = math.gcd(columns, group)
    if op.routed:
        rest[0] = random_slots(rows, rest[0].shape[1], rest[0].shape[1])

    def repeating(matrix: Matrix) -> Matrix:
        *leading, height, width = matrix.shape
        if not op.routed and matrix.nbytes > PAST_CACHE:
            return matrix
        shape = *([rest[0].shape[1]] if op.routed else leading), height, math.gcd(width, group)
        piece = random_matrix(matrix.format, shape, dtype=matrix.form.dtype, tiled=matrix.form.scale_rows > 1)
        whole = _mapped(piece, lambda array: mx.tile(array, width // shape[-1]))
        return whole.packed() if matrix.form.packed else whole

    values = _cancelling(x.size // columns, columns // period, period)
    return _with_matrices((mx.array(values, x.dtype).reshape(x.shape), *rest), repeating)


def _cancelling(count: int, groups: int, width: int) -> np.ndarray:
    """[count, groups, width] that sums to zero over the groups, in any float format, unless they are odd in number."""
    random = np.random.default_rng(0)
    shape = (count, (groups + 1) // 2, width)
    half = np.ldexp(random.standard_normal(shape, np.float32), random.integers(20, size=shape))
    half[:, groups // 2 :] *= 2**-20  # the odd one out must not drown the errors
    return random.permuted(np.concatenate([half, -half], axis=1)[:, :groups], axis=1)


def _with_slots(step: Arguments, routing: Callable[[int, int, int], mx.array], trial: int) -> Arguments:
    x, slots, *rest = step
    rows, chosen = slots.shape
    return x, routing(rows, chosen, trial) % _matrices(step)[0].shape[0], *rest


def _shared_slots(rows: int, chosen: int, trial: int) -> mx.array:
    """As neighbouring tokens choose: rows of six choose among 24 experts. Each trial has others."""
    return random_slots(rows, chosen, 4 * chosen, trial) + 4 * chosen * trial


def _distinct_slots(rows: int, chosen: int, trial: int) -> mx.array:
    return mx.arange(rows * chosen).reshape(rows, chosen) + rows * chosen * trial


def _copy(matrix: Matrix) -> Matrix:
    copy = _mapped(matrix, lambda array: array * 1)
    mx.eval(copy.arrays, copy.step_arrays)
    return copy


def _mapped(matrix: Matrix, change: Callable[[mx.array], mx.array]) -> Matrix:
    """With tile scales if it had them, so that it meets the same kernel variant."""
    result = Matrix(matrix.format, *map(change, matrix.arrays))
    return result.with_tile_scales(change(matrix.step_arrays[1])) if matrix.form.scale_rows > 1 else result


def _matrices(args: Arguments) -> list[Matrix]:
    parts = (part for arg in args for part in (arg if isinstance(arg, ExpertStack) else (arg,)))
    return [part for part in parts if isinstance(part, Matrix)]


def _with_matrices(args: Arguments, change: Callable[[Matrix], Matrix]) -> Arguments:
    def changed(arg: Any) -> Any:
        if isinstance(arg, ExpertStack):
            return ExpertStack(*map(change, arg))
        return change(arg) if isinstance(arg, Matrix) else arg

    return tuple(map(changed, args))
