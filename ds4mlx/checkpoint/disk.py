"""For long transfers: whether the bytes will fit, and how many have gone."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.utils import tqdm

from ds4mlx.errors import ResourceError
from ds4mlx.units import format_bytes

_CORE_FOUNDATION = "/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation"
_CF_NUMBER_INT64 = 4  # kCFNumberSInt64Type

ProgressCallback = Callable[[str, int, int], None]
"""Called with a stage's name, its bytes done and its bytes in all."""


class Meter:
    """Adds up one stage's bytes for a `ProgressCallback`."""

    def __init__(self, stage: str, total: int, progress: ProgressCallback | None, done: int = 0) -> None:
        self._stage = stage
        self._total = total
        self._progress = progress
        self.done = done
        self.advance(0)

    def advance(self, count: int) -> None:
        self.done = min(self.done + count, self._total)
        if self._progress:
            self._progress(self._stage, self.done, self._total)

    def finish(self) -> None:
        self.advance(self._total)


@contextmanager
def console_progress() -> Iterator[ProgressCallback]:
    """A bar on standard error for each stage in turn. HF_HUB_DISABLE_PROGRESS_BARS hides it."""
    with tqdm(unit="B", unit_scale=True, name="ds4mlx") as bar:

        def report(stage: str, done: int, total: int) -> None:
            if (bar.desc, bar.total) != (stage, total):
                bar.set_description_str(stage, refresh=False)
                bar.reset(total)
            bar.update(done - bar.n)

        yield report


def nearest_folder(path: Path) -> Path:
    """`path`, or if it does not exist yet, the folder in which it would be made."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def free_bytes(path: Path) -> int:
    """The room on a path's disk. On a Mac this is the Finder's figure, with the space that macOS purges on demand."""
    folder = nearest_folder(path)
    free = shutil.disk_usage(folder).free
    if sys.platform == "darwin":
        free = max(free, _capacity_for_important_usage(folder))
    return free


def _capacity_for_important_usage(folder: Path) -> int:
    """Core Foundation's count of a volume's free and purgeable bytes. It is 0 on exFAT and on network disks."""
    try:
        library = ctypes.CDLL(_CORE_FOUNDATION)
    except OSError:
        return 0
    key = ctypes.c_void_p.in_dll(library, "kCFURLVolumeAvailableCapacityForImportantUsageKey")
    create_url = library.CFURLCreateFromFileSystemRepresentation
    create_url.restype = ctypes.c_void_p
    name = os.fsencode(folder)
    url = ctypes.c_void_p(create_url(None, name, ctypes.c_long(len(name)), True))
    if not url:
        return 0
    number = ctypes.c_void_p()
    capacity = ctypes.c_int64()
    library.CFURLCopyResourcePropertyForKey(url, key, ctypes.byref(number), None)
    if number:
        library.CFNumberGetValue(number, ctypes.c_long(_CF_NUMBER_INT64), ctypes.byref(capacity))
        library.CFRelease(number)
    library.CFRelease(url)
    return capacity.value


def require_space(path: Path, needed: int, job: str, remedy: str) -> None:
    if needed > (free := free_bytes(path)):
        raise ResourceError(
            f"{job} needs {format_bytes(needed, round_up=True)} more in {path}, and that disk has "
            f"{format_bytes(free)} free. Make room, or {remedy}."
        )
