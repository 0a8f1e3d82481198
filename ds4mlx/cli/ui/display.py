"""Consoles, tables and progress bars. Importing this imports rich, so commands do it inside `run`."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)
from rich.table import Table
from rich.text import Text

from ds4mlx.cli.ui.wording import printable
from ds4mlx.outputs import Reply


class _Console(Console):
    """A rich console that leaves a closed pipe to its caller."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # for `main`, where rich would exit on the spot


def console(*, stderr: bool = False) -> Console:
    """A console that takes strings literally: style with `Text` or `style=`, as there is no markup."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def note(text: str) -> None:
    """Print a dim line on standard error."""
    console(stderr=True).print(printable(text), style="dim", soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[int] = ()) -> Table:
    """Cells are `Text`, or anything with a `str`. Columns numbered in `right` align right; blank headers are hidden."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headers))
    for index, header in enumerate(headers):
        result.add_column(header, justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else Text(printable(str(cell))) for cell in row))
    return result


def reply_document(reply: Reply) -> dict[str, Any]:
    """A reply as `--json` and `--batch` write it."""
    speeds = {name: getattr(reply.stats, name) for name in ("tokens_per_second", "prefill_tokens_per_second")}
    document: dict[str, Any] = asdict(reply) | {"stats": asdict(reply.stats) | speeds}
    for entry in document["logprobs"] or ():
        for token in entry, *entry["top"]:
            token.update(token=token["bytes"].decode(errors="replace"), bytes=list(token["bytes"]))
    return document


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, default=str))


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A `progress(stage, done, total)` callback, in bytes, that draws a bar for each stage on standard error.

    The bars vanish at the end, and nothing is drawn unless standard error is a terminal.
    """
    errors = console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=not errors.is_interactive,
    )
    stages: dict[str, TaskID] = {}

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            stages[stage] = bars.add_task(printable(stage), total=total, completed=done)
        bars.update(stages[stage], completed=done, total=total)

    with bars:
        yield progress
