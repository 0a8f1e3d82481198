"""One job's layouts and MLX's own operations, tested and timed against each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ds4mlx.config import STEP_ROWS
from ds4mlx.metal.checks import FAILURES, fault_of, independent, reason, steady_twin
from ds4mlx.metal.launch import BY_ROW, NATIVE, Launcher, Options
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.tuning.timing import race
from ds4mlx.metal.tuning.trials import cold, delicate

TIMED_ROWS = 1, 6
"""A plain step, and the verification of a drafted block. One choice serves both, or their bits would differ."""

_MARGIN = 0.97  # what is closer than this to the untimed default is noise, and would only make machines differ


class Entry(NamedTuple):
    """How one contender did."""

    seconds: Sequence[float] = ()  # for each of TIMED_ROWS; none after a fault
    independent: bool = False
    fault: str | None = None


Standings = Mapping[str, Entry]
"""By contender. The first is the default layout."""


def contest(op: Op[..., Any], options: Options, args: Arguments) -> Standings:
    """`args` are those of any call that does the job."""
    assert op.launch
    runs: dict[str, Callable[..., Any]] = {
        layout: partial(op.launch, Launcher({options.job: layout})) for layout in options.launches
    }
    runs |= {NATIVE: op.native or op.twin, BY_ROW: steady_twin(op)}
    entries = _qualify(op, runs, args)
    sound = {name: run for name, run in runs.items() if not entries[name].fault}
    trials = cold(op, args, options.nbytes)
    times = [race(sound, [op.select(trial, slice(rows)) for trial in trials]) for rows in TIMED_ROWS]
    return entries | {name: entries[name]._replace(seconds=[seconds[name] for seconds in times]) for name in sound}


def winner(standings: Standings, exact: bool) -> str:
    """The fastest, by the geometric mean over TIMED_ROWS, of those that are right and, if `exact`, independent."""
    default = next(iter(standings))
    if all(entry.fault for name, entry in standings.items() if name not in (NATIVE, BY_ROW)):
        return default  # for the self-check to drop, with a notice

    def cost(name: str) -> float:
        seconds = standings[name].seconds
        return math.prod(seconds) ** (1 / len(seconds)) * (_MARGIN if name == default else 1)

    eligible = (name for name, entry in standings.items() if not entry.fault and (entry.independent or not exact))
    return min(eligible, key=cost, default=BY_ROW)


def _qualify(op: Op[..., Any], runs: Mapping[str, Callable[..., Any]], args: Arguments) -> dict[str, Entry]:
    row, probe, entries = op.select(args, slice(1)), delicate(op, args), {}
    for name, run in runs.items():
        # MLX may change kernel at any row count. A layout has one source for all, and each count costs it a compile.
        *fewer, most = range(1, STEP_ROWS + 1) if name == NATIVE else TIMED_ROWS
        step = op.select(probe, slice(most))
        try:
            fault = fault_of(op, run(*row), row)
            entries[name] = Entry(fault=fault) if fault else Entry((), independent(op, run, step, run(*step), fewer))
        except FAILURES as error:
            entries[name] = Entry(fault=reason(error))
    return entries
