"""`ds4mlx doctor`: a report to paste into a bug report."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ds4mlx.tools.doctor import Finding

_ROW = "{:<15}{:>10}{:>10}{:>10}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--sizes", choices=("v4.1", "v4", "demo"), default="v4.1", help="whose sizes to check kernels at; default: v4.1"
    )
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    import ds4mlx
    from ds4mlx.cli.ui.display import print_json
    from ds4mlx.tools import doctor

    def say(line: str = "") -> None:
        if not args.json:
            print(line, flush=True)  # line by line, so that a crash shows where it was

    facts = doctor.describe()
    findings = []
    for name, value in facts.items():
        say(f"{name:<8}{value}")
    with ds4mlx.load(kernels="ops") as demo:
        answers = "DeepSeek" in ds4mlx.generate(demo, "What is ds4mlx?", temperature=0, think=False, max_tokens=48).text
        config = doctor.RELEASES.get(args.sizes, demo.config)
    say(f"{'demo':<8}{'answers' if answers else 'FAILS to answer'} without kernels\n")
    if doctor.can_run_kernels():
        say(_ROW.format(f"{args.sizes} kernels", "us a row", "tuned", "reference", "result"))
        for finding in doctor.examine(config):
            findings.append(finding)
            times = (
                f"{1e6 * s:,.0f}" if s else "" for s in (finding.seconds, finding.tuned_seconds, finding.twin_seconds)
            )
            say(_ROW.format(finding.kernel, *times, _verdict(finding)))
    else:
        say("There is no Metal here, so no kernel was checked, and plain MLX would do their work.")
    if gain := _gain(findings):
        say(f"\nWith --no-exact, matrix products would take {1 / gain:.0%} of the time; drafts could change a reply.")
    healthy = answers and all(finding.independent and not finding.fault for finding in findings)
    if args.json:
        print_json({**facts, "healthy": healthy, "kernels": list(map(asdict, findings)), "no_exact_speedup": gain})
    return int(not healthy)


def _verdict(finding: Finding) -> str:
    if finding.fault:
        return f"FAILS: {finding.fault}"
    return "ok" if finding.independent else "FAILS: a row's bits depend on the other rows"


def _gain(findings: list[Finding]) -> float | None:
    inexact = sum(finding.inexact_seconds for finding in findings)
    return sum(finding.tuned_seconds for finding in findings) / inexact if inexact else None
