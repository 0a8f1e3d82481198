"""The result of a check, and how it is made fit to publish."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ds4mlx.errors import Error

Status = Literal["ok", "warning", "failed", "skipped"]

_PATH = re.compile(r"(?<![\w.:/])(?:/[^\s/'\"]+)+/")


@dataclass(frozen=True)
class Check:
    """One line of the report. A timing can only be a warning, because other programs affect it."""

    name: str
    status: Status
    detail: str
    figures: dict[str, float] = field(default_factory=dict)  # the numbers in `detail`, for programs


def guarded(name: str, checks: Iterable[Check]) -> Iterator[Check]:
    """Lazy `checks`, ended by a failed one if they raise an error. The checks after them can then go on."""
    try:
        yield from checks
    except Error as error:
        yield Check(name, "failed", str(error))


def without_paths(text: str, folder: Path | None = None) -> str:
    """`text` with only the last name left of each path. The model's `folder` and the home folder may hold spaces."""
    known = [folder.resolve(), folder.absolute()] if folder else []
    if folder and len(folder.parts) > 1:
        known.append(folder)
    for path in known:
        text = text.replace(str(path), "MODEL")
    if Path.home().name:
        text = text.replace(str(Path.home()), "/home")
    return _PATH.sub(".../", text)
