"""`ds4mlx doctor`: checks of the installation or of a model, as a report to paste into a bug report."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.options import DEMO, add_model_arguments, load_options, named_model
from ds4mlx.cli.ui.wording import duration, printable
from ds4mlx.errors import InputError
from ds4mlx.files import as_path

if TYPE_CHECKING:
    from ds4mlx import Engine
    from ds4mlx.tools.doctor import Check, Finding

_KERNEL_ROW = "{:<15}{:>10}{:>10}{:>10}  {}"
_STATUS = {"ok": "ok", "skipped": "skipped", "warning": "WARNING", "failed": "FAILS"}
_LEAST_CONTEXT = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--soak", type=minutes, metavar="MINUTES", help="also repeat long prompts, and watch memory and speed")
    add(
        "--sizes",
        choices=("v4.1", "v4", "demo"),
        help="whose sizes to check each kernel at; default: v4.1, or with a MODEL, no such check",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add_model_arguments(parser, default="none, to check only the installation and the kernels")


def minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def run(args: argparse.Namespace) -> int:
    from ds4mlx.tools import doctor

    model = named_model(args)
    if model is None and (args.soak or load_options(args)):  # these flags apply only to a model
        model = DEMO
    if args.context is not None and args.context < _LEAST_CONTEXT:
        raise InputError(f"The checks need a context of at least {_LEAST_CONTEXT} tokens.")
    report = _Report(args.json, as_path(model) if model and model != DEMO else None)
    if model:
        _check_model(model, args, report)
    else:
        report.add_facts(doctor.describe())
        report.add_checks(doctor.check_demo())
    if args.sizes or not model:
        _check_kernels(args.sizes or "v4.1", report)
    return report.finish()


def _check_model(model: str, args: argparse.Namespace, report: _Report) -> None:
    from ds4mlx.cli.commands.plan import plan_of
    from ds4mlx.cli.opening import open_engine
    from ds4mlx.engine.memory.budget import Budget
    from ds4mlx.tools import doctor

    def opened(**overrides: Any) -> Engine:
        return open_engine(argparse.Namespace(**vars(args) | overrides), remember_experts=False)

    facts = doctor.describe()
    compute = {name: value for name, value in load_options(args).items() if name in ("kernels", "dtype")}
    plan = plan_of(model, args, Budget.here(args.memory), **compute)
    seconds = doctor.checkup_seconds(plan, args.soak or 0)
    print(f"ds4mlx: The checks will take about {duration(seconds)} (projected).", file=sys.stderr)
    report.add_facts(facts | doctor.describe_plan(plan))
    report.add_checks(doctor.check_model(opened, args.soak or 0))


def _check_kernels(sizes: str, report: _Report) -> None:
    from ds4mlx.tools import doctor

    report.say()
    if not doctor.can_run_kernels():
        report.say("There is no Metal here, so no kernel was checked, and plain MLX would do their work.")
        return
    report.say(_KERNEL_ROW.format(f"{sizes} kernels", "us a token", "tuned", "reference", "result"))
    for finding in doctor.examine(sizes):
        report.add_finding(finding)


class _Report:
    """What has been found so far. Text is printed line by line, so that a crash shows where it was."""

    def __init__(self, as_json: bool, folder: Path | None) -> None:
        self._as_json = as_json
        self._folder = folder
        self._facts: dict[str, str] = {}
        self._checks: list[Check] = []
        self._findings: list[Finding] = []

    def say(self, line: str = "") -> None:
        if not self._as_json:
            print(printable(line), flush=True)

    def add_facts(self, facts: dict[str, str]) -> None:
        self._facts |= facts
        for name, value in facts.items():
            self.say(f"{name:<8}{value}")
        self.say()

    def add_checks(self, checks: Iterable[Check]) -> None:
        for check in checks:
            check = replace(check, detail=self._public(check.detail))
            self._checks.append(check)
            self.say(f"{check.name:<22}{_STATUS[check.status]:<9}{check.detail}")

    def add_finding(self, finding: Finding) -> None:
        finding.fault = finding.fault and self._public(finding.fault)
        self._findings.append(finding)
        seconds = finding.seconds, finding.tuned_seconds, finding.twin_seconds
        times = [f"{1e6 * each:,.0f}" if each else "" for each in seconds]
        verdict = "ok"
        if finding.failed:
            verdict = f"FAILS: {finding.fault or 'the bits of a token depend on the other tokens'}"
        self.say(_KERNEL_ROW.format(finding.kernel, *times, verdict))

    def finish(self) -> int:
        """Prints the verdict, or the JSON, and returns the exit status."""
        from ds4mlx.cli.ui.display import print_json

        failures = [check.name for check in self._checks if check.status == "failed"]
        failures += [finding.kernel for finding in self._findings if finding.failed]
        self.say()
        self.say(
            f"Failed: {', '.join(dict.fromkeys(failures))}. Please report this." if failures else "No check failed."
        )
        if self._as_json:
            print_json(
                {
                    **self._facts,
                    "healthy": not failures,
                    "checks": [asdict(check) for check in self._checks],
                    "kernels": [asdict(finding) for finding in self._findings],
                }
            )
        return 1 if failures else 0

    def _public(self, text: str) -> str:
        from ds4mlx.tools.doctor import without_paths

        return without_paths(text, self._folder)
