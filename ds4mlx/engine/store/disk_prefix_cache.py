"""The part of the prefix cache that is on disk, and so outlives the process."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ds4mlx.checkpoint.threads import DaemonThreadPool
from ds4mlx.disk_wait import waiting_for_disk
from ds4mlx.engine.store import prefix_folder
from ds4mlx.engine.store.session_file import SessionFiles
from ds4mlx.errors import SessionFileError
from ds4mlx.kv_cache.conversation import Conversation
from ds4mlx.kv_cache.sequence_state import SequenceState, StateInfo, Tokens, common_length

MAX_FILES = 256
"""Each request compares its prompt with this many files at most."""

MAX_SHORT_FILES = 64
"""Of conversations under SHORT_TOKENS, so that a batch of short prompts cannot evict an agent's long ones."""
SHORT_TOKENS = 2048

_PENDING_WRITES = 4

log = logging.getLogger("ds4mlx")


@dataclass(frozen=True)
class CacheScope:
    """The part of the prefix cache that a request uses: `GenerationOptions.cache_salt` and `cache_tag`."""

    salt: str | None = None
    tag: str | None = None
    is_idle_work: bool = False  # no caller has asked for it, so its state stays in memory
    since_ns: int = field(default_factory=time.time_ns)  # if the tag is forgotten later, nothing is written


class DiskPrefixCache:
    """A folder of session files, one for each conversation. Processes and models may share it, and share its cap.

    It is only a cache: whatever goes wrong here is at most a notice, and the prompt is prefilled. A file that another
    process has locked is a miss. Files are written on a thread of their own, so that no step waits for the drive.
    """

    def __init__(self, folder: Path, size: int, files: SessionFiles) -> None:
        self._folder = folder
        self._size = size
        self._files = files
        self._index: dict[Path, tuple[prefix_folder.Entry, StateInfo]] = {}  # of this model's files
        self._indexed_at: int | None = None  # the folder's time of change when the index was made
        self._index_lock = threading.Lock()
        self._failing = False
        self._writer = DaemonThreadPool(1, "ds4mlx-prefix-cache")
        self._writes: deque[Future[None]] = deque(maxlen=_PENDING_WRITES)

    def infos(self, salt: str | None) -> dict[Path, StateInfo]:
        """What each file that may serve a request with this salt holds."""
        prefix = prefix_folder.name_prefix(self._files.cache_identity, salt)
        with waiting_for_disk(), self._index_lock:
            self._refresh_index()
            return {path: info for path, (_, info) in self._index.items() if path.name.startswith(prefix)}

    def find(self, ids: Tokens, salt: str | None, prefilled_only: bool, better_than: int) -> SequenceState | None:
        """The state that serves most of `ids`, if that is more than `better_than` of them."""
        lengths = {path: info.resumable(ids, prefilled_only) for path, info in self.infos(salt).items()}
        for path in sorted(lengths, key=lengths.__getitem__, reverse=True):
            if lengths[path] <= better_than:
                break
            try:
                with waiting_for_disk():
                    state = self._files.read_prefix(path, ids, prefilled_only)
            except SessionFileError as error:
                _discard_if_damaged(path, error)
                continue
            if state.info.resumable(ids, prefilled_only) > better_than:  # another process may have saved over it
                with suppress(OSError):
                    os.utime(path)  # the least recently used go first
                return state
        return None

    def insert(self, state: SequenceState, scope: CacheScope) -> None:
        """Start to write a state. It waits only if the writer is far behind."""
        if not state.snapshots or self._files.nbytes(state) > self._size:
            return
        if len(self._writes) == _PENDING_WRITES:
            with waiting_for_disk():
                wait([self._writes[0]])
        self._writes.append(self._writer.submit(self._write, state, scope))

    def after_writes(self, callback: Callable[[], object]) -> None:
        """Call a function, on any thread, once all that has been inserted so far is on disk."""
        if self._writes:
            self._writes[-1].add_done_callback(lambda _: callback())
        else:
            callback()

    def flush(self) -> None:
        wait(list(self._writes))

    def _write(self, state: SequenceState, scope: CacheScope) -> None:
        path = self._path_for(state.info.tokens, scope)
        try:
            self._files.write(path, replace(state, images={}), Conversation(), wait=False)
            self._failing = False
        except SessionFileError as error:
            if not self._failing and not isinstance(error.__cause__, BlockingIOError):
                log.warning("Prompts are not being kept on disk. %s", error)
                self._failing = True
        if prefix_folder.is_forgotten(self._folder, scope.tag, scope.since_ns):
            prefix_folder.remove(path)
        with suppress(OSError):
            os.utime(self._folder)  # a save over a file does not tell other processes that the folder has changed
        with self._index_lock:
            self._index.pop(path, None)  # two saves can fall in one tick of the file system's clock
            self._indexed_at = None
            self._refresh_index()
        self._evict()
        self.infos(scope.salt)  # here, so that the engine thread need not list the folder after an eviction

    def _path_for(self, tokens: Tokens, scope: CacheScope) -> Path:
        """The file of this conversation's earlier turn, a save over which costs only the new pages, or a new file.

        A branch that leaves out less than a 64th counts as the same conversation: to prefill that again costs less
        than to write all the rest again.
        """
        prefix = prefix_folder.tagged_prefix(self._files.cache_identity, scope.salt, scope.tag)
        earlier = {}
        for path, info in self.infos(scope.salt).items():
            shared = common_length(info.tokens, tokens)
            if path.name.startswith(prefix) and 64 * info.departure(tokens) <= shared:
                earlier[path] = shared
        return max(earlier, key=earlier.__getitem__, default=self._folder / prefix_folder.new_name(prefix))

    def _refresh_index(self) -> None:
        """List the folder if it has changed, and read the files that have."""
        try:
            changed_at = self._folder.stat().st_mtime_ns
        except OSError:
            changed_at = 0
        if changed_at == self._indexed_at:
            return
        self._indexed_at = changed_at
        known = self._index
        self._index = {}
        listing = prefix_folder.listing(self._folder, f"{self._files.cache_identity}-*{prefix_folder.SUFFIX}")
        for path, entry in list(listing.items())[:MAX_FILES]:
            try:
                is_current = path in known and known[path][0] == entry
                self._index[path] = known[path] if is_current else (entry, self._files.read_info(path))
            except SessionFileError as error:
                _discard_if_damaged(path, error)
                self._indexed_at = None  # so that a file which is only locked is tried again

    def _evict(self) -> None:
        """Delete the least recently used files beyond the caps on bytes, on files and on short conversations."""
        prefix_folder.remove_abandoned(self._folder)
        with self._index_lock:
            short = {path for path, (_, info) in self._index.items() if len(info.tokens) < SHORT_TOKENS}
        listing = prefix_folder.listing(self._folder)
        for path in [path for path in listing if path in short][MAX_SHORT_FILES:]:
            prefix_folder.remove(path)
            del listing[path]
        total = 0
        for count, (path, entry) in enumerate(listing.items(), 1):
            total += entry.size
            if total > self._size or count > MAX_FILES:
                prefix_folder.remove(path)


def _discard_if_damaged(path: Path, error: SessionFileError) -> None:
    if not isinstance(error.__cause__, OSError):  # such as a lock, an eviction, or a lack of descriptors
        log.warning("%s cannot be read, and is dropped from the prompt cache.", path)
        prefix_folder.remove(path)
