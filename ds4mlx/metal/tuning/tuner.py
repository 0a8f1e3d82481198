"""Deciding each job when it is first met, which is what makes the timings those of the model's real shapes."""

from __future__ import annotations

import logging
from functools import cached_property
from time import perf_counter
from typing import Any

import mlx.core as mx

from ds4mlx.metal.launch import LaunchOptions
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.tuning.benchmark import benchmark, winner
from ds4mlx.metal.tuning.records import Records

LEAST_BYTES = 2 << 20
"""Fewer weights than this are read in less time than a launch takes, whatever the layout."""

BUDGET_SECONDS = 240  # mostly for compiling: some 150 variants for V4.1-Flash


class Tuner:
    """The autotuner: it benchmarks a job's candidates, or reads their stored timings, and picks the fastest.

    It starts no benchmark once it has spent `seconds` on them. The other jobs keep their default until another run.
    """

    def __init__(self, exact: bool, seconds: float = BUDGET_SECONDS) -> None:
        self._exact = exact
        self._budget = seconds
        self._spent = 0.0

    @cached_property
    def _records(self) -> Records:
        return Records()

    def choose(self, op: Op[..., Any], options: LaunchOptions, args: Arguments) -> str:
        """A layout's name, NATIVE or BY_ROW."""
        default = options.candidates[0]
        if options.nbytes < LEAST_BYTES:
            return default
        timings = self._records.read().get(options.job, {})
        if list(timings) != options.candidates:
            if self._spent >= self._budget:
                return default
            if not self._spent:
                logging.getLogger("ds4mlx").warning(
                    "Tuning the kernels for this Mac and model. That is done once, and may take a few minutes."
                )
            mx.eval(args[: op.row_args])  # the model's own work is neither timed nor blamed on a candidate
            start = perf_counter()
            timings = benchmark(op, options, args)
            self._spent += perf_counter() - start
            self._records.add(options.job, timings)
            mx.clear_cache()  # the copies of the weights
        return winner(timings, self._exact)
