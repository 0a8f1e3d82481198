"""`ds4mlx doctor`: checks of the installation or of a model, as a report to paste into a bug report."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.options import add_model_arguments, load_options, named_model
from ds4mlx.cli.ui.report import Column, Report
from ds4mlx.errors import InputError

if TYPE_CHECKING:
    from ds4mlx import Engine
    from ds4mlx.cli.opening import ChosenModel
    from ds4mlx.tools.doctor.checks import Check
    from ds4mlx.tools.doctor.kernels import Finding

_STATUS = {"ok": "ok", "skipped": "skipped", "warning": "WARNING", "failed": "FAILS"}
_LEAST_CONTEXT = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--soak",
        type=minutes,
        metavar="MINUTES",
        help="also repeat long prompts beside short ones, and watch memory and speed",
    )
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
    from ds4mlx.cli.opening import choose_model
    from ds4mlx.engine.machine import awake
    from ds4mlx.tools.doctor.checks import describe_machine, guarded, without_paths
    from ds4mlx.tools.doctor.kernels import check_demo

    chosen = choose_model(args) if named_model(args) or args.soak or load_options(args) else None
    if chosen and chosen.load_options.get("context", _LEAST_CONTEXT) < _LEAST_CONTEXT:
        raise InputError(f"The checks need a context of at least {_LEAST_CONTEXT} tokens.")
    folder = chosen.model.folder if chosen else None
    checks = _check_model(chosen, args.soak or 0) if chosen else guarded("demo", check_demo())

    report = Report(args.json)
    for name, value in describe_machine().items():
        report.line(f"{name:<8}{value}")
        report.fields[name] = value
    columns = [
        Column("", "<20", lambda check: check.name),
        Column("", "<7", lambda check: _STATUS[check.status]),
        Column("", "", lambda check: check.detail),
    ]
    with awake():
        public_checks = (replace(check, detail=without_paths(check.detail, folder)) for check in checks)
        failures = [check.name for check in report.table("checks", columns, public_checks) if check.status == "failed"]
        report.fields["kernels"] = []
        if args.sizes or not chosen:
            failures += _check_kernels(report, args.sizes or "v4.1")

    report.fields["healthy"] = not failures
    if failures:
        report.paragraph(f"Failed: {', '.join(dict.fromkeys(failures))}. Please report this.")
    else:
        report.paragraph("No check failed.")
    report.finish()
    return 1 if failures else 0


def _check_model(chosen: ChosenModel, soak_minutes: float) -> Iterator[Check]:
    from ds4mlx.cli.ui.display import progress_bars
    from ds4mlx.tools.doctor.checks import guarded
    from ds4mlx.tools.doctor.model import check_files, check_model

    def load(**overrides: Any) -> Engine:
        options = chosen.load_options | overrides | {"remember_experts": False}
        with progress_bars() as progress:
            return replace(chosen, load_options=options).load(progress)

    chosen.announce()
    with progress_bars() as progress:
        files = check_files(chosen.model.folder, progress)
    yield files
    yield from guarded("model", check_model(load, soak_minutes))


def _check_kernels(report: Report, sizes: str) -> list[str]:
    """Report on each kernel, and return the names of those that fail."""
    from ds4mlx.tools.doctor.kernels import can_run_kernels, examine

    if not can_run_kernels():
        report.paragraph("There is no Metal here, so no kernel was checked, and plain MLX would do their work.")
        return []
    columns = [
        Column(f"{sizes} kernels", "<30", lambda finding: finding.kernel),
        Column("us a token", ">10", lambda finding: _microseconds(finding.seconds)),
        Column("tuned", ">9", lambda finding: _microseconds(finding.tuned_seconds)),
        Column("reference", ">9", lambda finding: _microseconds(finding.reference_seconds)),
        Column("result", "", _verdict),
    ]
    return [finding.kernel for finding in report.table("kernels", columns, examine(sizes)) if finding.failed]


def _microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:,.0f}" if seconds else ""


def _verdict(finding: Finding) -> str:
    if not finding.failed:
        return "ok"
    return f"FAILS: {finding.fault or 'the bits of a token depend on the other tokens'}"
