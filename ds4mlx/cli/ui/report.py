"""The output of `plan`, `bench` and `doctor`: text and tables, or one JSON object."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from ds4mlx.cli.ui.wording import printable


class Column(NamedTuple):
    """One column of a table. `layout` is a format such as ">9", and `cell` gives a record's text."""

    header: str
    layout: str
    cell: Callable[[Any], str]


class Report:
    """Text is printed as soon as it is known, so that a crash shows where it happened. JSON is printed by `finish`."""

    def __init__(self, as_json: bool) -> None:
        self.fields: dict[str, Any] = {}
        self._as_json = as_json

    def line(self, text: str = "", style: str | None = None) -> None:
        """Print text that is never wrapped, such as a command to copy."""
        self._print(text, style=style, soft_wrap=True)

    def paragraph(self, text: str) -> None:
        """Print a blank line, and then text that is wrapped to the terminal."""
        self._print(f"\n{text}")

    def table(self, field: str | None, columns: Sequence[Column], records: Iterable[Any]) -> list[Any]:
        """Print a row for each record as it comes, and return them. In JSON, these dataclasses are `field`."""
        seen: list[Any] = []
        for record in records:
            if not seen:
                self.line()
                if any(column.header for column in columns):
                    self.line(_row(columns, [column.header for column in columns]), "bold")
            self.line(_row(columns, [column.cell(record) for column in columns]))
            seen.append(record)
        if field:
            self.fields[field] = [asdict(record) for record in seen]
        return seen

    def finish(self) -> None:
        from ds4mlx.cli.ui.display import print_json

        if self._as_json:
            print_json(self.fields)

    def _print(self, text: str, **options: Any) -> None:
        from ds4mlx.cli.ui.display import console  # rich is slow to import, and `--help` imports this module

        if not self._as_json:
            console().print(printable(text), **options)


def _row(columns: Sequence[Column], cells: Sequence[str]) -> str:
    return "  ".join(format(cell, column.layout) for column, cell in zip(columns, cells, strict=True)).rstrip()
