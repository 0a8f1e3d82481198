"""The results of tuning, kept between runs: one JSON file for each chip, OS, MLX version and kernel source."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

import mlx.core as mx

from ds4mlx.files import atomic_write
from ds4mlx.folders import cache_folder
from ds4mlx.metal.tuning.benchmark import TIMED_ROWS, Timing, Timings

VERSION = 1


def setting() -> dict[str, str]:
    """All that a timing depends on, besides the job."""
    device = mx.device_info()
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*")):
        if file.name.endswith((".metal", ".h", ".py")):
            source.update(file.read_bytes())
    return {
        "chip": f"{device.get('device_name')} ({device.get('architecture')})",
        "os": os.uname().version,  # `platform.platform` would fork
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "source": source.hexdigest()[:16],
    }


class Records:
    """The stored timings, by job. They are measurements, not choices, so they serve runs with and without `exact`."""

    def __init__(self) -> None:
        self.setting = setting()
        digest = hashlib.sha256(json.dumps(self.setting).encode()).hexdigest()[:16]
        self.path = cache_folder() / "tuning" / f"{digest}.json"
        self._writable = True

    def read(self) -> dict[str, Timings]:
        """A file that is missing, damaged or of another version holds nothing: tuning makes it again."""
        try:
            document = json.loads(self.path.read_bytes())
            if document["version"] != VERSION:
                return {}
            return {job: {name: _entry(**e) for name, e in each.items()} for job, each in document["jobs"].items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return {}

    def add(self, job: str, timings: Timings) -> None:
        if not self._writable:
            return
        jobs = self.read() | {job: timings}  # read again, as another process may be tuning too
        plain = {job: {name: entry._asdict() for name, entry in each.items()} for job, each in jobs.items()}
        try:
            _write(self.path, json.dumps({"version": VERSION, "setting": self.setting, "jobs": plain}, indent=1))
        except OSError as error:
            self._writable = False
            logging.getLogger("ds4mlx").warning(
                "Tuning cannot be saved in %s (%s), so each run will repeat it. Set XDG_CACHE_HOME to another folder.",
                self.path.parent,
                error.strerror,
            )


def _entry(seconds: Any, independent: Any, fault: Any) -> Timing:
    if not fault and not (len(seconds) == len(TIMED_ROWS) and all(time > 0 for time in seconds)):
        raise ValueError(seconds)
    return Timing(seconds, independent is True, fault)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(text.encode())
