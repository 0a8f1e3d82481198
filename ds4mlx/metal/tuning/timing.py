"""Timing operations as a step runs them: each waits for the last, while the host builds the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import mlx.core as mx

from ds4mlx.metal.op import Arguments, arrays

_BATCH_SECONDS = 0.008  # forty times the wait for a result
_MOST_CALLS = 256
_CALLS_A_COMMIT = 8


def race(runs: Mapping[str, Callable[..., Any]], trials: Sequence[Arguments]) -> dict[str, float]:
    """Each run's best time for a call, in seconds. Calls take their arguments from `trials` in turn.

    The runs alternate, so that all meet the same clocks and the same disturbances. The first rounds also warm the GPU
    and find how many calls make a batch. A CPU, where this only tries the code out, gets one round.
    """
    best = dict.fromkeys(runs, math.inf)
    supply = cycle(trials)
    for _ in range(6 if mx.default_device() == mx.gpu else 1):
        for name, run in runs.items():
            calls = min(1 + int(_BATCH_SECONDS / best[name]), _MOST_CALLS)
            best[name] = min(best[name], _seconds(run, islice(supply, calls)) / calls)
    return best


def _seconds(run: Callable[..., Any], batch: Iterator[Arguments]) -> float:
    mx.synchronize()
    start = perf_counter()
    results = list[Sequence[mx.array]]()
    for x, *rest in batch:
        if results:
            # Unrelated calls would overlap, which hides just what layouts differ in: how soon the GPU fills and drains.
            x = mx.where(results[-1][0].flatten()[:1].view(mx.bool_)[:1], x, x)
        results.append(arrays(run(x, *rest)))
        if len(results) % _CALLS_A_COMMIT == 0:
            mx.async_eval(results[-_CALLS_A_COMMIT:])
    mx.eval(results)
    return perf_counter() - start
