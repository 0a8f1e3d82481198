"""The two places for a downloaded model: huggingface_hub's cache, which other tools share, or a plain folder.

Either way, files arrive in a folder of blobs, named by their hashes, and get their own names once all are there. So
a commit that only edits the model card restarts nothing, and an update leaves the old model usable meanwhile.
"""

from __future__ import annotations

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, constants

from ds4mlx.checkpoint import integrity
from ds4mlx.checkpoint.files import CONFIG, DOWNLOAD_RECORD, TOKENIZER, Folder
from ds4mlx.checkpoint.manifest import DOCUMENTS, Manifest
from ds4mlx.errors import CheckpointError, InputError
from ds4mlx.files import atomic_write, exclusive
from ds4mlx.hub.names import HubModel
from ds4mlx.hub.repository import RemoteFile, Repository


class Store(ABC):
    """Where one Hub model is kept. Making one changes nothing on disk."""

    id: str
    path: Path  # holds this model and no other
    blobs: Path
    is_mirror = False  # whether it has only the files that `--mirror` reads
    _lock_path: Path

    @abstractmethod
    def candidates(self, revision: str | None) -> list[Path]:
        """The folders that may hold a revision, the best first. They may be incomplete."""

    @abstractmethod
    def folders(self) -> list[Path]:
        """The folders of all revisions."""

    @abstractmethod
    def commit_of(self, folder: Path) -> str | None:
        """The commit that one of its folders holds."""

    @abstractmethod
    def begin(self, repository: Repository) -> None:
        """Leaves enough on disk for `list` to tell which model this is. The config's blob is there by now."""

    @abstractmethod
    def finish(self, repository: Repository, files: Sequence[RemoteFile]) -> Path:
        """Gives the blobs their names, and returns the model's folder."""

    @abstractmethod
    def delete(self) -> None:
        """Deletes the model's files. Any others stay, with the folders that hold them."""

    @abstractmethod
    def _named_path(self, file: RemoteFile, commit: str) -> Path | None:
        """Where an earlier download gave this file its name."""

    def has_place_for(self, revision: str | None) -> bool:
        """Whether the store exists, and can take a revision without losing another."""
        return self.path.is_dir()

    def copies(self, file: RemoteFile, commit: str) -> list[Path]:
        """The files here that stand for `file` and have its size. Their bytes are not checked."""
        paths = self._named_path(file, commit), self.blobs / file.digest
        return [path for path in paths if path and _has_size(path, file)]

    def blob_lock(self, file: RemoteFile) -> AbstractContextManager[object]:
        """Held while a file is fetched, against other programs that would fetch it too."""
        return nullcontext()

    def locked(self, refusal: str = "") -> AbstractContextManager[None]:
        """Holds the model against other runs of ds4mlx. Without a `refusal` to raise, it waits for them."""
        self._lock_path.parent.mkdir(parents=True, exist_ok=True)
        return exclusive(self._lock_path, refusal=refusal, notice=f"Waiting for another download of {self.id}.")


class CacheStore(Store):
    """A model's entry in a folder that is laid out as huggingface_hub's cache."""

    def __init__(self, cache: Path, model_id: str) -> None:
        self.id = model_id
        self.cache = cache
        self.path = cache / f"models--{model_id.replace('/', '--')}"
        self.blobs = self.path / "blobs"
        self._snapshots = self.path / "snapshots"
        self._lock_path = cache / ".locks" / self.path.name / "ds4mlx.lock"

    @classmethod
    def at(cls, entry: Path) -> CacheStore:
        """The store whose `path` is `entry`."""
        return cls(entry.parent, entry.name.removeprefix("models--").replace("--", "/"))

    def candidates(self, revision: str | None) -> list[Path]:
        # Another program that fetches one file of a later commit moves the ref of main. The earlier snapshots then
        # still serve, except those that belong to another branch.
        refs = self._refs()
        name = revision or "main"
        named = [folder for folder in self.folders() if folder.name == refs.get(name, name)]
        if name != "main" or name not in refs:
            return named
        earlier = [folder for folder in self.folders() if folder.name not in refs.values()]
        return named + sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)

    def folders(self) -> list[Path]:
        return sorted(path for path in self._snapshots.glob("*") if path.is_dir())

    def commit_of(self, folder: Path) -> str:
        return folder.name

    def blob_lock(self, file: RemoteFile) -> AbstractContextManager[object]:
        return exclusive(self._lock_path.with_name(f"{file.digest}.lock"))  # the lock that huggingface_hub takes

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

    def delete(self) -> None:
        for snapshot in self.folders():
            delete_files(snapshot, _model_files(snapshot))
        self._delete_unused_blobs()
        commits = {snapshot.name for snapshot in self.folders()}
        delete_files(self.path / "refs", [name for name, commit in self._refs().items() if commit not in commits])
        if not commits:
            for notes in ".no_exist", "trees":  # what huggingface_hub remembers of the commits' listings
                shutil.rmtree(self.path / notes, ignore_errors=True)
        for folder in self._snapshots, self.blobs, self.path:
            delete_files(folder, [])
        if self.path.is_symlink() and not any(self.path.glob("*")):
            self.path.unlink()

    def _delete_unused_blobs(self) -> None:
        used = {digest for snapshot in self.folders() for digest in integrity.blob_links(snapshot).values()}
        blobs = [blob for blob in self.blobs.glob("*") if integrity.DIGEST.fullmatch(blob.name.partition(".")[0])]
        unused = frozenset(blob for blob in blobs if blob.name not in used)
        # huggingface_hub also frees the files of its cache-wide store to which no other model links.
        none: frozenset[Path] = frozenset()
        DeleteCacheStrategy(
            expected_freed_size=0, blobs=unused, refs=none, repos=none, snapshots=none, cache_dir=self.cache
        ).execute()
        for blob in unused:  # it only logs a failure
            blob.unlink(missing_ok=True)

    def _refs(self) -> dict[str, str]:
        """The commit of each branch or tag."""
        folder = self.path / "refs"
        texts = {ref: ref.read_text(errors="replace").strip() for ref in folder.rglob("*") if ref.is_file()}
        return {ref.relative_to(folder).as_posix(): text for ref, text in texts.items() if integrity.DIGEST.match(text)}

    def _named_path(self, file: RemoteFile, commit: str) -> Path:
        return self._snapshots / commit / file.name

    def _name_blobs(self, files: Sequence[RemoteFile], commit: str) -> None:
        snapshot = self._snapshots / commit
        unnamed = [file for file in files if not _has_size(snapshot / file.name, file)]
        if constants.HF_HUB_DISABLE_SYMLINKS:
            _move_blobs(unnamed, self.blobs, snapshot)
            return
        for position, file in enumerate(unnamed):
            link = snapshot / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(os.path.relpath(self.blobs / file.digest, link.parent))
            except OSError:  # some disks have no links
                _move_blobs(unnamed[position:], self.blobs, snapshot)
                return


class FolderStore(Store):
    """A folder that holds a model's files themselves, and a record of where they came from."""

    def __init__(self, path: Path, model_id: str, *, is_mirror: bool = False) -> None:
        self.id = model_id
        self.path = path
        self.is_mirror = is_mirror
        self.blobs = path / ".download"
        self._lock_path = self.blobs / "lock"

    @classmethod
    def open(cls, path: Path) -> FolderStore | None:
        """The download that `path` holds, if it holds one."""
        record = integrity.download_record(path)
        if not isinstance(record.get("id"), str):
            return None
        return cls(path, record["id"], is_mirror=bool(record.get("mirror")))

    @classmethod
    def choose(cls, path: Path, model_id: str, *, is_mirror: bool = False) -> FolderStore:
        """`path` itself if it is free or already this model's, and otherwise a folder in it with the model's name."""
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Name a folder.")
        for candidate in path, path / model_id.partition("/")[2]:
            store = cls(candidate, model_id, is_mirror=is_mirror)
            others = {entry.name for entry in candidate.glob("*")} - {".DS_Store", store.blobs.name}
            if not others:
                return store
            held = cls.open(candidate)
            if held and held.id == model_id:
                # A whole copy serves as a mirror too, and must not be cut down to one.
                return held if is_mirror and held.digests() else store
            if {CONFIG, DOWNLOAD_RECORD} & others:
                raise InputError(f"{candidate} already holds a model. Run it from there, or name another folder.")
        raise InputError(f"{candidate} already holds other files. Name a new or empty folder.")

    def candidates(self, revision: str | None) -> list[Path]:
        record = integrity.download_record(self.path)
        is_wanted = (revision or "main") in (record.get("revision"), record.get("commit"))
        return [self.path] if record.get("id") == self.id and is_wanted else []

    def has_place_for(self, revision: str | None) -> bool:
        return bool(self.candidates(revision))

    def folders(self) -> list[Path]:
        return [self.path]

    def commit_of(self, folder: Path) -> str | None:
        return integrity.download_record(folder).get("commit")

    def digests(self) -> dict[str, str]:
        """The hash of each file that has been put in place, by its name."""
        return integrity.download_record(self.path).get("files", {})

    def begin(self, repository: Repository) -> None:
        if not integrity.download_record(self.path):
            self._write_record(repository, [])

    def finish(self, repository: Repository, files: Sequence[RemoteFile]) -> Path:
        arrived = {file.name: file for file in files if (self.blobs / file.digest).exists()}
        if arrived and CONFIG not in arrived:  # it comes last, so that a mixture of two commits never opens
            arrived[CONFIG] = repository.files[CONFIG]
            (self.path / CONFIG).replace(self.blobs / arrived[CONFIG].digest)
        if arrived:
            (self.path / CONFIG).unlink(missing_ok=True)
        delete_files(self.path, self.digests().keys() - {file.name for file in files})
        self._write_record(repository, files)
        _move_blobs(sorted(arrived.values(), key=lambda file: file.name == CONFIG), self.blobs, self.path)
        for leftover in set(self.blobs.iterdir()) - {self._lock_path}:  # of a commit that was never finished
            leftover.unlink(missing_ok=True)
        return self.path

    def delete(self) -> None:
        shutil.rmtree(self.blobs)
        delete_files(self.path, [*self.digests().keys() - integrity.edited_files(self.path), DOWNLOAD_RECORD])

    def _named_path(self, file: RemoteFile, commit: str) -> Path | None:
        return self.path / file.name if self.digests().get(file.name) == file.digest else None

    def _write_record(self, repository: Repository, files: Sequence[RemoteFile]) -> None:
        revision = repository.model.revision or "main"
        if revision == self.commit_of(self.path):  # a repair names the commit, and the folder stays on its branch
            revision = integrity.download_record(self.path).get("revision", revision)
        record = {
            "format": integrity.RECORD_FORMAT,
            "id": self.id,
            "revision": revision,
            "commit": repository.commit,
            "files": {file.name: file.digest for file in files},
        }
        if self.is_mirror:
            record["mirror"] = True
        with atomic_write(self.path / DOWNLOAD_RECORD, scratch=self.blobs) as file:
            file.write(json.dumps(record, indent=2).encode())


def store_of(folder: Path) -> Store | None:
    """The store that a model's folder belongs to, if it is a download."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return CacheStore.at(folder.parent.parent)
    return FolderStore.open(folder)


def origin_of(folder: Path) -> HubModel | None:
    """The repository and the commit that a model's folder holds, if it is a download."""
    store = store_of(folder)
    return HubModel(store.id, store.commit_of(folder)) if store else None


def delete_files(folder: Path, names: Iterable[str]) -> None:
    """Deletes the files that a record names, and then the folders that this has emptied, `folder` included."""
    emptied = {folder}
    for name in names:
        path = folder / name
        if path.parent.resolve().is_relative_to(folder.resolve()) and not path.is_dir():  # a record may be anyone's
            path.unlink(missing_ok=True)
            emptied |= {parent for parent in path.parents if parent.is_relative_to(folder)}
    for path in sorted(emptied, reverse=True):
        with suppress(OSError):
            if [entry.name for entry in path.iterdir()] == [".DS_Store"]:
                (path / ".DS_Store").unlink()
            path.rmdir()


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


def _model_files(snapshot: Path) -> list[str]:
    """The files of a snapshot that `pull` fetches. Others are the user's own, or were fetched by another program."""
    if links := integrity.blob_links(snapshot):
        return [name for name in links if name in DOCUMENTS or name.endswith(".safetensors")]
    try:  # on a disk without links, only the model's index tells
        return Manifest(Folder(snapshot)).downloads()
    except CheckpointError:
        return [CONFIG]


def _has_size(path: Path, file: RemoteFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size


def _move_blobs(files: Sequence[RemoteFile], blobs: Path, folder: Path) -> None:
    for position, file in enumerate(files):
        blob = blobs / file.digest
        if any(later.digest == file.digest for later in files[position + 1 :]):
            blob = Path(shutil.copyfile(blob, blobs / f"{file.digest}.copy.incomplete"))
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        integrity.move(blob, folder / file.name)
