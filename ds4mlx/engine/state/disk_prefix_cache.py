"""The part of the prefix cache that is on disk, and so outlives the process."""

from __future__ import annotations

import logging
import os
import secrets
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ds4mlx.checkpoint.threads import DaemonThreadPool
from ds4mlx.engine.state.session_file import Conversation, SessionFiles
from ds4mlx.errors import SessionFileError
from ds4mlx.files import PARTIAL
from ds4mlx.kv_cache.sequence_state import SequenceState, StateInfo, Tokens, common_length

DISK_BYTES = 10_000_000_000

_SUFFIX = ".prefix.safetensors"
_ABANDONED_SECONDS = 3600
_PENDING_WRITES = 4

log = logging.getLogger("ds4mlx")


class DiskPrefixCache:
    """A folder of session files, one for each conversation. Processes and models may share it, and share its cap.

    It is only a cache: whatever goes wrong here is a notice, and the prompt is prefilled. Files are written on a thread
    of their own, since each save waits for the drive, and running replies should not.
    """

    def __init__(self, folder: Path, size: int, files: SessionFiles) -> None:
        self._folder = folder
        self._size = size
        self._files = files
        self._infos: dict[Path, tuple[int, StateInfo]] = {}  # each with its file's time when it was read
        self._failing = False
        self._scanning = threading.Lock()
        self._writer = DaemonThreadPool(1, "ds4mlx-prefix-cache")
        self._writes: deque[Future[None]] = deque(maxlen=_PENDING_WRITES)
        self._writing: Path | None = None  # which is locked, so a scan leaves it out

    def find(self, ids: Tokens, better_than: int) -> SequenceState | None:
        lengths = {path: info.resumable(ids) for path, info in self.scan().items()}
        for path in sorted(lengths, key=lengths.__getitem__, reverse=True):
            if lengths[path] <= better_than:
                break
            try:
                state = self._files.read_prefix(path, ids)
            except SessionFileError as error:
                self._discard(path, error)
                continue
            if state.info.resumable(ids) > better_than:  # another process may have saved over it since the scan
                with suppress(OSError):
                    os.utime(path)  # the least recently used go first
                return state
        return None

    def insert(self, state: SequenceState) -> None:
        """Start to write a state. It waits only if the writer is far behind."""
        if not state.snapshots or self._files.nbytes(state) > self._size:
            return
        if len(self._writes) == _PENDING_WRITES:
            self._writes[0].result()
        self._writes.append(self._writer.submit(self._write, state))

    def flush(self) -> None:
        wait(list(self._writes))

    def _write(self, state: SequenceState) -> None:
        # A conversation is saved over its earlier self, which costs only the pages that are new. A branch that leaves
        # out less than a 64th counts as the same conversation: prefilling that again beats writing all the rest again.
        tokens = state.info.tokens
        earlier = {
            path: shared
            for path, info in self.scan().items()
            if 64 * info.departure(tokens) <= (shared := common_length(info.tokens, tokens))
        }
        new = self._folder / f"{self._files.identity}-{secrets.token_hex(6)}{_SUFFIX}"
        path = max(earlier, key=earlier.__getitem__, default=new)
        with self._scanning:
            self._writing = path
            self._infos.pop(path, None)  # two saves can fall in one tick of the file system's clock
        try:
            self._files.write(path, replace(state, images={}), Conversation())
            self._failing = False
        except SessionFileError as error:
            if not self._failing:
                log.warning("Prompts are not being kept on disk. %s", error)
            self._failing = True
        finally:
            self._writing = None
        self._evict()

    def scan(self) -> dict[Path, StateInfo]:
        """What each of this model's files holds. Only those that have changed are read again."""
        with self._scanning:
            return self._scan()

    def _scan(self) -> dict[Path, StateInfo]:
        known = self._infos
        self._infos = {}
        listing = self._listing(f"{self._files.identity}-*{_SUFFIX}")
        listing |= self._listing(f"{self._files.identity_v1}-*{_SUFFIX}")
        for path, (changed, _) in listing.items():
            if path == self._writing:
                continue
            try:
                fresh = path in known and known[path][0] == changed
                self._infos[path] = known[path] if fresh else (changed, self._files.read_info(path))
            except SessionFileError as error:
                self._discard(path, error)
        return {path: info for path, (_, info) in self._infos.items() if info.marks}

    def _discard(self, path: Path, error: SessionFileError) -> None:
        if not isinstance(error.__cause__, OSError):  # such as another process's eviction, or a lack of descriptors
            log.warning("%s cannot be read, and is dropped from the prompt cache.", path)
            _remove(path)

    def _evict(self) -> None:
        for path, (changed, _) in self._listing(f".{'[0-9a-f]' * 32}-*{PARTIAL}").items():
            if time.time() - changed / 1e9 > _ABANDONED_SECONDS:
                _remove(path)
        listing = self._listing(f"*{_SUFFIX}")
        total = 0
        for path in sorted(listing, key=listing.__getitem__, reverse=True):
            if (total := total + listing[path][1]) > self._size:
                _remove(path)

    def _listing(self, pattern: str) -> dict[Path, tuple[int, int]]:
        """Each file's time of change and its size."""
        listing = {}
        with suppress(OSError):  # the first write says what is wrong with the folder
            for path in self._folder.glob(pattern):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    listing[path] = status.st_mtime_ns, status.st_size
        return listing


def evict_oldest(folder: Path, count: int) -> bool:
    """Delete the least recently used files of a disk cache, to make room for something else. False if none went."""
    evicted = 0
    for path in sorted(folder.glob(f"*{_SUFFIX}"), key=os.path.getmtime)[:count]:
        _remove(path)
        evicted += not path.exists()
    return evicted > 0


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
