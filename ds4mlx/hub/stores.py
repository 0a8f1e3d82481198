"""The two places for a downloaded model: huggingface_hub's cache, which other tools share, or a plain folder.

Either way, files arrive in a folder of blobs, named by their hashes, and get their own names once all are there. So
a commit that only edits the model card restarts nothing, and an update leaves the old model usable meanwhile.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import file_download, utils

from ds4mlx.checkpoint.files import CONFIG, DOWNLOAD_RECORD, TOKENIZER
from ds4mlx.errors import InputError
from ds4mlx.files import atomic_write
from ds4mlx.hub.remote import RemoteFile
from ds4mlx.hub.repository import Repository

RECORD_FORMAT = 1
"""Of the record in a plain folder, which names the model, its commit and the hash of each file."""


class Store(ABC):
    """Where one Hub model is kept. Making one changes nothing on disk."""

    id: str
    path: Path  # holds this model and no other
    blobs: Path
    _lock_path: Path

    @abstractmethod
    def folder(self, revision: str | None) -> Path | None:
        """The folder of a revision, which may be incomplete. None if there is no trace of it."""

    @abstractmethod
    def folders(self) -> list[Path]:
        """Those of all revisions."""

    @abstractmethod
    def has(self, file: RemoteFile, commit: str) -> bool: ...

    @abstractmethod
    def begin(self, repository: Repository) -> None:
        """Leaves enough on disk for `list` to tell which model this is. The config's blob is there by now."""

    @abstractmethod
    def finish(self, repository: Repository, files: Sequence[RemoteFile]) -> Path:
        """Gives the blobs their names, and returns the model's folder."""

    def blob_lock(self, file: RemoteFile) -> AbstractContextManager[object]:
        """Held while a file is fetched, against other programs that would fetch it too."""
        return nullcontext()

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[None]:
        """Holds the model against other runs of ds4mlx."""
        self._lock_path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(utils.WeakFileLock(self._lock_path, timeout=0.2))
            except TimeoutError:
                if not wait:
                    raise InputError(f"{self.id} is being downloaded. Stop that first.") from None
                logging.getLogger("ds4mlx").warning("Waiting for another download of %s.", self.id)
                held.enter_context(utils.WeakFileLock(self._lock_path))
            yield


class CacheStore(Store):
    """A model's entry in a folder that is laid out as huggingface_hub's cache."""

    def __init__(self, cache: Path, model_id: str) -> None:
        self.id = model_id
        self.cache = cache
        self.path = cache / f"models--{model_id.replace('/', '--')}"
        self.blobs = self.path / "blobs"
        self._snapshots = self.path / "snapshots"
        self._lock_path = cache / ".locks" / self.path.name / "ds4mlx.lock"

    def folder(self, revision: str | None) -> Path | None:
        # Not `snapshot_download`, which refuses a snapshot that lacks files of which we have no need.
        config = file_download.try_to_load_from_cache(self.id, CONFIG, self.cache, revision)
        return Path(config).parent if isinstance(config, str) else None

    def folders(self) -> list[Path]:
        return sorted(path for path in self._snapshots.glob("*") if path.is_dir())

    def has(self, file: RemoteFile, commit: str) -> bool:
        return any(_has_size(path, file) for path in (self.blobs / file.digest, self._snapshots / commit / file.name))

    def blob_lock(self, file: RemoteFile) -> AbstractContextManager[object]:
        return utils.WeakFileLock(self._lock_path.with_name(f"{file.digest}.lock"))

    def begin(self, repository: Repository) -> None:
        self._name_blobs([repository.files[CONFIG]], repository.commit)

    def finish(self, repository: Repository, files: Sequence[RemoteFile]) -> Path:
        # A folder counts as whole only with its tokenizer.
        self._name_blobs(sorted(files, key=lambda file: file.name == TOKENIZER), repository.commit)
        revision = repository.model.revision or "main"
        if revision != repository.commit:
            ref = self.path / "refs" / revision
            ref.parent.mkdir(parents=True, exist_ok=True)
            self.blobs.mkdir(exist_ok=True)
            with atomic_write(ref, scratch=self.blobs) as file:
                file.write(repository.commit.encode())
        return self._snapshots / repository.commit

    def _name_blobs(self, files: Sequence[RemoteFile], commit: str) -> None:
        snapshot = self._snapshots / commit
        unnamed = [file for file in files if not _has_size(snapshot / file.name, file)]
        if not file_download.are_symlinks_supported(self.path):
            _move_blobs(unnamed, self.blobs, snapshot)
            return
        for file in unnamed:
            link = snapshot / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(self.blobs / file.digest, link.parent))


class FolderStore(Store):
    """A folder that holds a model's files themselves, and a record of where they came from."""

    def __init__(self, path: Path, model_id: str) -> None:
        self.id = model_id
        self.path = path
        self.blobs = path / ".download"
        self._lock_path = self.blobs / "lock"

    @classmethod
    def open(cls, path: Path) -> FolderStore | None:
        """The download that `path` holds, if it holds one."""
        model_id = _read_record(path).get("id")
        return cls(path, model_id) if isinstance(model_id, str) else None

    @classmethod
    def choose(cls, path: Path, model_id: str) -> FolderStore:
        """`path` itself if it is free or already this model's, and otherwise a folder in it with the model's name."""
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Name a folder.")
        for candidate in path, path / model_id.partition("/")[2]:
            store = cls(candidate, model_id)
            others = {entry.name for entry in candidate.glob("*")} - {".DS_Store", store.blobs.name}
            if not others or _read_record(candidate).get("id") == model_id:
                return store
            if {CONFIG, DOWNLOAD_RECORD} & others:
                raise InputError(f"{candidate} already holds a model. Run it from there, or name another folder.")
        raise InputError(f"{candidate} already holds other files. Name a new or empty folder.")

    def folder(self, revision: str | None) -> Path | None:
        record = _read_record(self.path)
        is_wanted = (revision or "main") in (record.get("revision"), record.get("commit"))
        return self.path if record.get("id") == self.id and is_wanted else None

    def folders(self) -> list[Path]:
        return [self.path]

    def has(self, file: RemoteFile, commit: str) -> bool:
        is_recorded = self.digests().get(file.name) == file.digest
        return _has_size(self.blobs / file.digest, file) or (is_recorded and _has_size(self.path / file.name, file))

    def digests(self) -> dict[str, str]:
        """The hash of each file that has been put in place, by its name."""
        return _read_record(self.path).get("files", {})

    def begin(self, repository: Repository) -> None:
        if not _read_record(self.path):
            self._write_record(repository, [])

    def finish(self, repository: Repository, files: Sequence[RemoteFile]) -> Path:
        arrived = {file.name: file for file in files if (self.blobs / file.digest).exists()}
        if arrived and CONFIG not in arrived:  # it comes last, so that a mixture of two commits never opens
            arrived[CONFIG] = repository.files[CONFIG]
            (self.path / CONFIG).replace(self.blobs / arrived[CONFIG].digest)
        if arrived:
            (self.path / CONFIG).unlink(missing_ok=True)
        for name in self.digests().keys() - {file.name for file in files}:
            delete_inside(self.path, name)
        self._write_record(repository, files)
        _move_blobs(sorted(arrived.values(), key=lambda file: file.name == CONFIG), self.blobs, self.path)
        for leftover in set(self.blobs.iterdir()) - {self._lock_path}:  # of a commit that was never finished
            leftover.unlink(missing_ok=True)
        return self.path

    def _write_record(self, repository: Repository, files: Sequence[RemoteFile]) -> None:
        record = {
            "format": RECORD_FORMAT,
            "id": self.id,
            "revision": repository.model.revision or "main",
            "commit": repository.commit,
            "files": {file.name: file.digest for file in files},
        }
        with atomic_write(self.path / DOWNLOAD_RECORD, scratch=self.blobs) as file:
            file.write(json.dumps(record, indent=2).encode())


def delete_inside(folder: Path, name: str) -> None:
    """Deletes a file that a folder's own record names, unless the name leads out of the folder."""
    path = folder / name
    if path.parent.resolve().is_relative_to(folder.resolve()) and not path.is_dir():
        path.unlink(missing_ok=True)


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / DOWNLOAD_RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    is_usable = isinstance(record, dict) and record.get("format") == RECORD_FORMAT
    return record if is_usable and isinstance(record.get("files"), dict) else {}


def _has_size(path: Path, file: RemoteFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size


def _move_blobs(files: Sequence[RemoteFile], blobs: Path, folder: Path) -> None:
    for position, file in enumerate(files):
        blob = blobs / file.digest
        if any(later.digest == file.digest for later in files[position + 1 :]):
            blob = Path(shutil.copyfile(blob, blobs / "copy.incomplete"))
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        blob.replace(folder / file.name)


def disk_bytes(folder: Path) -> int:
    """The size of the files in a folder and of those that it links to, each counted once."""
    files = {path.resolve() for path in folder.rglob("*") if path.is_file()}
    total = 0
    for file in files:
        with suppress(FileNotFoundError):  # a download has renamed it meanwhile
            status = file.stat()
            # A partial file has gaps where ranges are yet to arrive.
            total += min(status.st_size, 512 * status.st_blocks) if file.suffix == ".incomplete" else status.st_size
    return total
