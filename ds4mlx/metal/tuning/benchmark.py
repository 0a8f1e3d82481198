"""One job's layouts and MLX's own operations, tested and timed against each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.launch import BY_ROW, NATIVE, Launcher, LaunchOptions
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.selfcheck import FAILURES, batch_invariant_reference, fault_of, independent, reason
from ds4mlx.metal.tuning.timing import race
from ds4mlx.metal.tuning.trials import chunk, cold, order_sensitive_inputs

TIMED_ROWS = 1, 6
"""A plain step, and the verification of a drafted block. One choice serves both, or their bits would differ."""

TIMED_ROWS_PER_EXPERT = 24, 64
"""For long prompts: what the release's experts get in a short chunk, and in a whole one."""

_MARGIN = 0.97  # what is closer than this to the untimed default is noise, and would only make machines differ


class Timing(NamedTuple):
    """One candidate's times, and whether it is right and batch-invariant."""

    seconds: Sequence[float] = ()  # for each of the two timed sizes; none after a fault
    independent: bool = False
    fault: str | None = None


Timings = Mapping[str, Timing]
"""By candidate. The first is the default."""


def benchmark(op: Op[..., Any], options: LaunchOptions, args: Arguments) -> Timings:
    """`args` are those of any call that does the job."""
    assert op.launch
    runs: dict[str, Callable[..., Any]] = {
        layout: partial(op.launch, Launcher({options.job: layout})) for layout in options.launches
    }
    runs |= {NATIVE: op.native or op.reference, BY_ROW: batch_invariant_reference(op)}
    runs = {name: runs[name] for name in options.candidates}
    if options.prefill:
        trials = [[chunk(args, rows)] for rows in TIMED_ROWS_PER_EXPERT]
        entries = {name: _qualify_for_prefill(op, run, trials[0][0]) for name, run in runs.items()}
    else:
        entries = _qualify(op, runs, args)
        steps = cold(op, args, options.nbytes)
        trials = [[op.select(step, slice(rows)) for step in steps] for rows in TIMED_ROWS]
    sound = {name: run for name, run in runs.items() if not entries[name].fault}
    times = [race(sound, each) for each in trials]
    return entries | {name: entries[name]._replace(seconds=[seconds[name] for seconds in times]) for name in sound}


def winner(timings: Timings, exact: bool) -> str:
    """The fastest, by the geometric mean of its times, of those that are right and, if `exact`, batch-invariant."""
    default = next(iter(timings))
    if all(entry.fault for name, entry in timings.items() if name not in (NATIVE, BY_ROW)):
        return default  # for the self-check to drop, with a notice

    def cost(name: str) -> float:
        seconds = timings[name].seconds
        return math.prod(seconds) ** (1 / len(seconds)) * (_MARGIN if name == default else 1)

    eligible = (name for name, entry in timings.items() if not entry.fault and (entry.independent or not exact))
    return min(eligible, key=cost, default=BY_ROW)


def _qualify_for_prefill(op: Op[..., Any], run: Callable[..., Any], args: Arguments) -> Timing:
    """A prompt's bits may depend on how it is cut, so being right is enough."""
    try:
        return Timing(independent=True, fault=fault_of(op, run(*args), args))
    except FAILURES as error:
        return Timing(fault=reason(error))


def _qualify(op: Op[..., Any], runs: Mapping[str, Callable[..., Any]], args: Arguments) -> dict[str, Timing]:
    row = op.select(args, slice(1))
    probe = order_sensitive_inputs(op, args)
    entries = {}
    for name, run in runs.items():
        # MLX may change kernel at any row count. A layout has one source for all, and each count costs it a compile.
        *fewer, most = range(1, MAX_DECODE_TOKENS + 1) if name == NATIVE else TIMED_ROWS
        step = op.select(probe, slice(most))
        try:
            fault = fault_of(op, run(*row), row)
            entries[name] = Timing(fault=fault) if fault else Timing((), independent(op, run, step, run(*step), fewer))
        except FAILURES as error:
            entries[name] = Timing(fault=reason(error))
    return entries
