"""`ds4mlx ps`: this user's processes that hold a model."""

import argparse
from typing import Any

from ds4mlx import processes
from ds4mlx.cli.ui.wording import duration
from ds4mlx.processes import Process
from ds4mlx.units import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It lists servers, and other processes that hold 2 GB or more. `ds4mlx stop` ends the servers."
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: argparse.Namespace) -> None:
    from ds4mlx.cli.ui.display import console, print_json, table

    reports = [_report(process) for process in processes.running()]
    if args.json:
        print_json(reports)
    elif reports:
        headers = "Model", "Memory", "Context", "State", "Port", "PID"
        console().print(table(headers, map(_row, reports), right=(1, 2)))
    else:
        print("No model is in memory.")


def _report(process: Process) -> dict[str, Any]:
    idle = processes.idle_seconds(process.lease) if process.url else None
    state = "in use" if idle is None else "idle"
    exits_in = None
    if process.is_loading:
        state = "loading"
    elif idle is not None and process.idle_minutes is not None:
        exits_in = max(round(60 * process.idle_minutes - idle), 0)
    return {
        "pid": process.pid,
        "command": process.command,
        "model": process.model,
        "memory": process.memory or None,
        "context": process.context or None,
        "url": process.url or None,
        "state": state,
        "exits_in_seconds": exits_in,
    }


def _row(report: dict[str, Any]) -> tuple[str, ...]:
    """A report's cells, which fit 80 columns."""
    state = report["state"] if report["url"] else report["command"]
    if report["exits_in_seconds"] is not None:
        state += f", {duration(report['exits_in_seconds'])} left"
    memory = format_bytes(report["memory"]) if report["memory"] else ""
    context = f"{report['context']:,}" if report["context"] else ""
    port = (report["url"] or "").rpartition(":")[2]
    return report["model"], memory, context, state, port, str(report["pid"])
