"""For long transfers: whether the bytes will fit, and how many have gone."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.utils import tqdm

from ds4mlx.errors import ResourceError
from ds4mlx.units import format_bytes

ProgressCallback = Callable[[str, int, int], None]
"""Called with a stage's name, its bytes done and its bytes in all."""


class Meter:
    """Adds up one stage's bytes for a `ProgressCallback`."""

    def __init__(self, stage: str, total: int, progress: ProgressCallback | None, done: int = 0) -> None:
        self._stage = stage
        self._total = total
        self._progress = progress
        self._done = done
        self.advance(0)

    def advance(self, count: int) -> None:
        self._done = min(self._done + count, self._total)
        if self._progress:
            self._progress(self._stage, self._done, self._total)

    def finish(self) -> None:
        self.advance(self._total)


@contextmanager
def console_progress() -> Iterator[ProgressCallback]:
    """A bar on standard error for one stage. It is the Hub's own, so HF_HUB_DISABLE_PROGRESS_BARS hides it."""
    with tqdm(unit="B", unit_scale=True, name="ds4mlx") as bar:

        def report(stage: str, done: int, total: int) -> None:
            if bar.total != total:
                bar.reset(total)
            bar.update(done - bar.n)

        yield report


def nearest_folder(path: Path) -> Path:
    """`path`, or if it does not exist yet, the folder in which it would be made."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_folder(path)).free


def require_space(path: Path, needed: int, job: str, remedy: str) -> None:
    if needed > (free := free_bytes(path)):
        raise ResourceError(
            f"{job} needs {format_bytes(needed, round_up=True)} more in {path}, and that disk has "
            f"{format_bytes(free)} free. Make room, or {remedy}."
        )
