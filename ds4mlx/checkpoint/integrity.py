"""Whether a model's files hold the right bytes.

Hashing the release takes minutes, so each file's SHA-256 is remembered in the cache folder, with the size and the time
of last change that the file had then. Damage that changes neither is found only with `reread`.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from ds4mlx.checkpoint.disk import Meter, ProgressCallback
from ds4mlx.checkpoint.files import CHECKSUMS, CONFIG, DOWNLOAD_RECORD, INDEX, TOKENIZER, Files, Folder
from ds4mlx.checkpoint.manifest import Manifest
from ds4mlx.checkpoint.shard import PIECE, Shard
from ds4mlx.errors import CheckpointError
from ds4mlx.folders import cache_folder

DIGEST = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
"""A file's SHA-256, or for a small file of the Hub, Git's hash of it."""

RECORD_FORMAT = 1
"""Of download.json."""

_THREADS = 4  # one core hashes more slowly than an SSD reads
_GIT_LIMIT = 100_000_000  # the Hub keeps larger files outside Git


def damaged_files(folder: Path, progress: ProgressCallback | None = None) -> list[str] | None:
    """Reads a whole model, and returns the files that are missing or differ from their recorded hashes.

    Returns None if it found no damage but some weights have no recorded hash, as in a folder that was copied by hand.
    """
    recorded = {name: digest for name, digest in recorded_digests(folder).items() if is_essential(name)}
    if damaged := mismatches(folder, recorded, progress, reread=True):
        return damaged
    if download_record(folder).get("mirror"):
        return []
    with suppress(CheckpointError):
        if {TOKENIZER, *Manifest(Folder(folder)).shards} <= recorded.keys():
            return []
    return None


def require_intact(files: Files, progress: ProgressCallback | None = None) -> None:
    """Refuses weights that were found damaged, or have been overwritten since they were hashed.

    Files that were never hashed on this machine are not read, as that would add minutes to a first start.
    """
    recorded = recorded_digests(files.path)
    hashed = [name for name in files.names if name.endswith(".safetensors") and _memo(files.path / name).exists()]
    if damaged := mismatches(files.path, {name: recorded[name] for name in hashed if name in recorded}, progress):
        raise files.damaged(damaged[0], "is damaged: it does not have its recorded hash")


def edited_files(folder: Path) -> list[str]:
    """The files such as the model card that the user has rewritten since their hashes were recorded."""
    recorded = recorded_digests(folder)
    editable = [name for name in recorded if not is_essential(name) and (folder / name).is_file()]
    return mismatches(folder, {name: recorded[name] for name in editable})


def is_essential(name: str) -> bool:
    """Whether replies depend on a file. The others, such as the model card, are the user's to edit."""
    return name.endswith(".safetensors") or name in (CONFIG, INDEX, TOKENIZER)


def recorded_digests(folder: Path) -> dict[str, str]:
    """The hash that each file should have, as `pull`, `convert` or the Hub's cache recorded it."""
    if record := download_record(folder):
        return dict(record["files"])
    return blob_links(folder) or read_checksums(folder)


def download_record(folder: Path) -> dict[str, Any]:
    """What the download.json in `folder` says, or nothing if there is none that can be used."""
    try:
        record = json.loads((folder / DOWNLOAD_RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    if isinstance(record, dict) and record.get("format") == RECORD_FORMAT and isinstance(record.get("files"), dict):
        return record
    return {}


def blob_links(snapshot: Path) -> dict[str, str]:
    """The links in a snapshot of the Hub's cache. Each leads to a blob, whose name is its hash."""
    targets = {link.relative_to(snapshot): link.readlink() for link in snapshot.rglob("*") if link.is_symlink()}
    return {
        name.as_posix(): blob.name
        for name, blob in targets.items()
        if blob.parent.name == "blobs" and DIGEST.fullmatch(blob.name)
    }


def read_checksums(folder: Path) -> dict[str, str]:
    """The hashes that `convert` wrote into `folder`."""
    try:
        text = (folder / CHECKSUMS).read_text(errors="replace")
    except OSError:
        return {}
    return {name: digest for digest, name in re.findall(r"^([0-9a-f]{64})  ([\w.-]+)$", text, re.MULTILINE)}


def format_checksums(digests: Mapping[str, str]) -> bytes:
    """Hashes by file name, as `shasum -a 256 -c` reads them."""
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()


def mismatches(
    folder: Path, expected: Mapping[str, str], progress: ProgressCallback | None = None, *, reread: bool = False
) -> list[str]:
    """The names of the files in `folder` that are missing, or do not have their expected hashes."""
    paths = {name: (folder / name).resolve() for name in sorted(expected)}  # a link and its blob are read once
    found = sha256_of({path for path in paths.values() if path.is_file()}, progress, reread=reread)

    def is_intact(path: Path, digest: str) -> bool:
        if path not in found:
            return False
        if found[path] == digest:
            return True
        return path.stat().st_size < _GIT_LIMIT and matches(path.read_bytes(), digest)

    return [name for name, path in paths.items() if not is_intact(path, expected[name])]


def matches(data: bytes, digest: str) -> bool:
    """Whether `data` is the whole file that has this hash."""
    candidates = hashers(len(data), digest)
    for hasher in candidates:
        hasher.update(data)
    return any(hasher.hexdigest() == digest for hasher in candidates)


def hashers(size: int, digest: str) -> list[hashlib._Hash]:
    """New hashers, one of which gives `digest` if it is fed the right file. The first is a plain SHA-256."""
    if size >= _GIT_LIMIT:
        return [hashlib.sha256()]
    git = hashlib.new("sha1" if len(digest) == 40 else "sha256", b"blob %d\0" % size, usedforsecurity=False)
    return [hashlib.sha256(), git]


def sha256_of(
    paths: Collection[Path], progress: ProgressCallback | None = None, *, reread: bool = False
) -> dict[Path, str]:
    """Each file's SHA-256. Only the files that have changed since they were last hashed are read."""
    digests = {}
    if not reread:
        digests = {path: digest for path in paths if (digest := known_sha256(path))}
    jobs = [_Hashing(path) for path in paths if path not in digests]
    if not jobs:
        return digests
    meter = Meter("Checking", sum(job.status.st_size for job in jobs), progress)
    stop = threading.Event()
    with ThreadPoolExecutor(_THREADS, "ds4mlx-hash") as threads:
        try:
            futures = {job.path: threads.submit(job.run, stop) for job in jobs}
            while wait(futures.values(), timeout=0.1).not_done:
                meter.advance(sum(job.offset for job in jobs) - meter.done)
        finally:
            stop.set()
    meter.finish()
    return digests | {path: future.result() for path, future in futures.items()}


def known_sha256(path: Path) -> str | None:
    """A file's remembered SHA-256, unless it has been written since."""
    with suppress(OSError, ValueError):
        size, modified, digest = _memo(path).read_text().split()
        status = path.stat()
        if (int(size), int(modified)) == (status.st_size, status.st_mtime_ns) and len(digest) == 64:
            return digest
    return None


def remember_sha256(path: Path, digest: str, status: os.stat_result | None = None) -> None:
    """Remembers the hash of a file as it is now, or as it was when `status` was taken."""
    with suppress(OSError):  # the file is then hashed again when it is next needed
        status = status or path.stat()
        memo = _memo(path)
        memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        memo.write_text(f"{status.st_size} {status.st_mtime_ns} {digest}\n")


def move(source: Path, target: Path) -> None:
    """Renames a file, and carries its remembered hash over."""
    digest = known_sha256(source)
    source.replace(target)
    if digest:
        remember_sha256(target, digest)
        _memo(source).unlink(missing_ok=True)


def _memo(path: Path) -> Path:
    return cache_folder() / "hashes" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


class _Hashing:
    """The hashing of one file, whose `offset` another thread may watch."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.status = path.stat()
        self.offset = 0

    def run(self, stop: threading.Event) -> str:
        size = self.status.st_size
        file = Shard(self.path, size, self.status.st_mtime_ns).open(cached=False)
        buffer = memoryview(bytearray(min(PIECE, size)))
        hasher = hashlib.sha256()
        while self.offset < size:
            if stop.is_set():
                raise InterruptedError
            block = buffer[: size - self.offset]
            file.read(self.offset, [block])
            hasher.update(block)
            self.offset += len(block)
        remember_sha256(self.path, hasher.hexdigest(), self.status)
        return hasher.hexdigest()
