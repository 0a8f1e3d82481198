"""The folder that a conversion fills.

Its first file is the journal, which holds the finished model's config. Shards appear as they are completed, each
after its hash. The last step renames the journal to config.json, so a folder either loads and is whole, or says that it
is unfinished. A run that adds to a finished folder leaves its config.json in place until then, and so the model usable.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ds4mlx.checkpoint import integrity
from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.checkpoint.files import CHECKSUMS, CONFIG, JOURNAL, SCRATCH, Folder
from ds4mlx.checkpoint.writer import writing
from ds4mlx.errors import InputError, ResourceError
from ds4mlx.files import exclusive
from ds4mlx.hub import HubModel
from ds4mlx.tools.convert.layout import OutputShard


class Output:
    """The folder that a conversion writes. `stamp` is what an earlier run recorded there of its source and recipe."""

    def __init__(self, path: Path, source: Path | None) -> None:
        self.path = path
        self.scratch = path / SCRATCH
        self.downloads = self.scratch / "source"
        real = path.resolve()
        if source and source.exists() and any(p.exists() and p.samefile(source) for p in (real, *real.parents)):
            raise InputError(f"{path} is the source's folder, or inside it. Name a new folder elsewhere.")
        self.stamp = self._read_stamp()
        self.digests = integrity.read_checksums(path)
        self._damaged: set[str] = set()

    @property
    def origin(self) -> HubModel | None:
        """The repository and the commit from which an earlier run's source came, if it came from the Hub."""
        stamp = self.stamp or {}
        model_id, _, commit = str(stamp.get("origin") or stamp.get("source")).rpartition("@")
        return HubModel(model_id, commit) if model_id else None

    def check(self, stamp: Mapping[str, Any]) -> None:
        """Refuse a folder whose bytes would differ. `fit` and `origin` only explain the recipe and the source."""
        if self.stamp is None:
            return
        keys = {*stamp, *self.stamp} - {"fit", "origin"}
        if differences := sorted(key for key in keys if stamp.get(key) != self.stamp.get(key)):
            held = f"a conversion of {self.origin}" if self.origin else "a conversion"
            raise InputError(
                f"{self.path} holds {held} that differs in {' and '.join(differences).replace('_', ' ')}. "
                "Repeat the command that began it, delete it, or name another folder."
            )

    def find_damage(self, progress: ProgressCallback | None) -> None:
        """Hashes the files that have changed since they were written. Those that differ count as missing from now."""
        expected = {name: digest for name, digest in self.digests.items() if integrity.is_essential(name)}
        self._damaged = set(integrity.mismatches(self.path, expected, progress))

    def is_finished(self, *names: str) -> bool:
        """Whether the last run came to its end, and the files of these names are still there and intact."""
        if (self.path / JOURNAL).exists() or self._damaged.intersection(names):
            return False
        return all((self.path / name).exists() for name in names)

    def has(self, shard: OutputShard) -> bool:
        path = self.path / shard.name
        if shard.name in self._damaged or not path.is_file():
            return False
        if shard.tables:  # its size is not known beforehand, but its hash has been checked
            return shard.name in self.digests
        return path.stat().st_size == shard.size

    def as_written(self, shard: OutputShard) -> OutputShard:
        """The shard with the true sizes of its tables, if it has any and is here."""
        if not (shard.tables and self.has(shard)):
            return shard
        tensors = Folder(self.path).tensors(shard.name)
        return shard.with_tables({name: tensors[name].shape[0] for name in shard.tables})

    @contextmanager
    def filling(self, config: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder against other runs, and completes it if the block ends well."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with exclusive(self.path, refusal=f"Another conversion is writing to {self.path}. Wait for it to end."):
                self.stamp = self._read_stamp()  # another run may have come and gone since
                self.digests = integrity.read_checksums(self.path)
                self.check(config["ds4mlx"])
                self.scratch.mkdir(exist_ok=True)
                self._write(self.path / JOURNAL, json_bytes(config))
                yield
                self._record(CONFIG, self.path / JOURNAL)
                shutil.rmtree(self.scratch)
                (self.path / JOURNAL).replace(self.path / CONFIG)
        except OSError as error:
            raise ResourceError(
                f"Cannot write to {self.path}: {error.strerror or error}. "
                "Put that right and run the same command again; finished shards are kept."
            ) from error

    def add(self, name: str, staged: Path) -> None:
        """Moves a finished file in from the scratch folder. Its hash is recorded first, so no file is without one."""
        self._record(name, staged)
        integrity.move(staged, self.path / name)
        self._damaged.discard(name)

    def put(self, files: Mapping[str, bytes]) -> None:
        """Adds small files, but leaves those that the user has edited."""
        for name in sorted(files.keys() - integrity.edited_files(self.path)):
            self._write(self.scratch / name, files[name])
            self.add(name, self.scratch / name)

    def _record(self, name: str, path: Path) -> None:
        self.digests[name] = integrity.sha256_of([path])[path]
        self._write(self.path / CHECKSUMS, integrity.format_checksums(self.digests))

    def _write(self, path: Path, data: bytes) -> None:
        with writing(path, self.scratch) as write:
            write(0, data)

    def _read_stamp(self) -> dict[str, Any] | None:
        if not os.path.lexists(self.path):
            return None
        if not self.path.is_dir():
            raise InputError(f"{self.path} is not a folder. Name a new or empty one.")
        folder = Folder(self.path)
        for name in {CONFIG, JOURNAL}.intersection(folder.names):
            with suppress(ValueError, TypeError, KeyError):
                return dict(json.loads(folder.read(name))["ds4mlx"])
        # The Finder leaves files in any folder that it shows.
        if any(not entry.name.startswith((SCRATCH, ".DS_Store", "._")) for entry in self.path.iterdir()):
            raise InputError(f"{self.path} already holds other files. Name a new or empty folder.")
        return None


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
