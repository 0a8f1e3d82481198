"""The autotuner: it times each job's layouts at the model's real shapes, and keeps the winners between runs."""

from __future__ import annotations

import hashlib
import json
import logging
import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx

from ds4mlx.files import atomic_write
from ds4mlx.folders import cache_folder
from ds4mlx.metal.launch import Declined, Launcher, LaunchOptions, environment
from ds4mlx.metal.op import Arguments, Op, same_bits
from ds4mlx.metal.selfcheck import FAILURES, reason
from ds4mlx.metal.tuning.timing import race
from ds4mlx.metal.tuning.trials import order_sensitive_inputs, workloads

LEAST_BYTES = 2 << 20
"""Fewer weights than this are read in less time than a launch takes, whatever the layout."""

BUDGET_SECONDS = 240  # mostly for compiling

_MARGIN = 0.97  # a gain over the default that is smaller than this is noise
_VERSION = 2

log = logging.getLogger("ds4mlx")


class Tuner:
    """Fills `choices`, the table from job to layout that launchers read, from stored results or by a benchmark.

    It starts no benchmark once it has spent `seconds` on them. The other jobs keep their default until another run.
    """

    def __init__(self, choices: dict[str, str], seconds: float = BUDGET_SECONDS) -> None:
        self._choices = choices
        self._budget = seconds
        self._spent = 0.0
        self._records = Records()

    def tune(self, op: Op[..., Any], args: Arguments) -> None:
        """Choose the layout of this call's job, unless it has one. It is timed with as many rows as the call has."""
        options = options_of(op, args)
        if options is None or options.job in self._choices or options.nbytes < LEAST_BYTES:
            return
        choice = self._records.read().get(options.job, "")
        if choice not in options.launches:
            if self._spent >= self._budget:
                return
            if not self._spent:
                log.warning("Tuning the kernels for this Mac and model. That is done once, and may take a few minutes.")
            mx.eval(args[: op.row_args])  # the model's own work is neither timed nor blamed on a layout
            start = perf_counter()
            choice = winner(options, benchmark(op, options, args))
            self._spent += perf_counter() - start
            self._records.add(options.job, choice)
            mx.clear_cache()  # the copies of the weights
        self._choices[options.job] = choice


def options_of(op: Op[..., Any], args: Arguments) -> LaunchOptions | None:
    """The layouts among which a call can choose, or None if it has no choice."""
    if not op.is_matmul:
        return None
    launcher = Launcher()
    try:
        with suppress(Declined):
            op.launch(launcher, *args)  # lazy, and never evaluated
    except FAILURES as error:
        reason(error)  # raises again if the GPU failed; the self-check reports a kernel that did
    return launcher.offered


def benchmark(op: Op[..., Any], options: LaunchOptions, args: Arguments) -> dict[str, float]:
    """The seconds of each layout that runs and gives the default's bits: the geometric mean over the workloads."""
    runs = {layout: partial(op.launch, Launcher({options.job: layout})) for layout in options.launches}
    trials = workloads(op, args, options.nbytes)
    probe = trials[0][0] if op.prefill_rows else order_sensitive_inputs(op, args, len(args[0]))
    results = {}
    for layout, run in runs.items():
        try:
            result = run(*probe)
            mx.eval(result)  # Metal compiles here
            results[layout] = result
        except FAILURES as error:
            log.debug("The layout %s of %s cannot run: %s", layout, options.job, reason(error))
    if options.default not in results:
        return {}
    sound = {layout: runs[layout] for layout in results if same_bits(results[layout], results[options.default])}
    times = [race(sound, each) for each in trials]
    return {layout: math.prod(each[layout] for each in times) ** (1 / len(times)) for layout in sound}


def winner(options: LaunchOptions, seconds: dict[str, float]) -> str:
    """The fastest layout. If none ran it is the default, which the self-check then drops with a notice."""

    def cost(layout: str) -> float:
        return seconds[layout] * _MARGIN if layout == options.default else seconds[layout]

    return min(seconds, key=cost, default=options.default)


class Records:
    """The stored winners, by job: one JSON file for each chip, OS, MLX version and kernel source."""

    def __init__(self) -> None:
        self.setting = setting()
        digest = hashlib.sha256(json.dumps(self.setting).encode()).hexdigest()[:16]
        self.path = cache_folder() / "tuning" / f"{digest}.json"
        self._writable = True

    def read(self) -> dict[str, str]:
        """A file that is missing, damaged or of another version holds nothing: tuning makes it again."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            document = json.loads(self.path.read_bytes())
            if document["version"] == _VERSION:
                return {job: str(layout) for job, layout in document["jobs"].items()}
        return {}

    def add(self, job: str, layout: str) -> None:
        if not self._writable:
            return
        jobs = self.read() | {job: layout}  # read again, as another process may be tuning too
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path) as file:
                file.write(json.dumps({"version": _VERSION, "setting": self.setting, "jobs": jobs}, indent=1).encode())
        except OSError as error:
            self._writable = False
            log.warning(
                "Tuning cannot be saved in %s (%s), so each run will repeat it. Set XDG_CACHE_HOME to another folder.",
                self.path.parent,
                error.strerror,
            )


def setting() -> dict[str, str]:
    """All that a timing depends on, besides the job."""
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*")):
        if file.name.endswith((".metal", ".h", ".py")):
            source.update(file.read_bytes())
    return environment() | {"source": source.hexdigest()[:16]}
