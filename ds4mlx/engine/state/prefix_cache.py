"""The prefix cache: what earlier generations left, so that a new session need run only what is new in its prompt."""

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

from ds4mlx.cache.sequence_state import SequenceState, StateInfo, Tokens, common_length
from ds4mlx.checkpoint.threads import DaemonThreadPool
from ds4mlx.engine.image_encoder import ImageEncoder
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.engine.state.session_file import Conversation, SessionFiles
from ds4mlx.errors import SessionFileError
from ds4mlx.files import PARTIAL

MEMORY_BYTES = 1_500_000_000
"""For the conversations besides the latest: more than one of V4.1-Flash's longest."""
MEMORY_ENTRIES = 64
DISK_BYTES = 10_000_000_000

_SUFFIX = ".prefix.safetensors"
_ABANDONED_SECONDS = 3600
_PENDING_WRITES = 4

log = logging.getLogger("ds4mlx")


class PrefixCache:
    """The state of the latest conversations and of running replies' prompts, and perhaps more of them on disk.

    It keeps no image's file, as each prompt brings its own. The `image_encoder`'s cache counts towards its budget.
    """

    def __init__(self, budget: int, image_encoder: ImageEncoder | None = None) -> None:
        self.budget = budget
        self._image_encoder = image_encoder
        self.disk: DiskPrefixCache | None = None
        self.version = 0  # changes when a look-up may find more
        self._on_disk: list[StateInfo] | None = None  # as of the last match
        self._entries: list[SequenceState] = []  # the least recently used first
        self._running: dict[Sequence, SequenceState] = {}  # without tables: holding those would make a step copy them
        self._cancelled: Sequence | None = None  # whose unfinished prefill may be minutes of work

    def lookup(self, ids: Tokens) -> int:
        """How many of `ids` would need no prefill."""
        cancelled = self._cancelled.reusable(ids) if self._cancelled else 0
        return max([cancelled, *(info.resumable(ids) for info in self._infos())])

    def match(self, sequence: Sequence, ids: Tokens) -> int:
        """Give the sequence whatever held state serves `ids` best, if any serves them better than its own.

        Returns the most tokens that `ids` share with a held conversation, whether or not it has a snapshot there.
        """
        self._on_disk = None  # other processes may have added to it
        shared = max((common_length(info.tokens, ids) for info in self._infos()), default=0)
        length = sequence.reusable(ids)
        if self._cancelled and (resumed := self._cancelled.reusable(ids)) > length:
            sequence.take_over(self._cancelled)
            self._cancelled = None
            length = resumed
        best = None
        running = (replace(state, tables=owner.shared_tables()) for owner, state in self._running.items())
        for state in (*running, *reversed(self._entries)):
            if (resumed := state.info.resumable(ids)) > length:
                best = state
                length = resumed
        if found := (self.disk and self.disk.find(ids, length)) or best:
            sequence.load_state(found)
        if self._cancelled and not self._cancelled.leaves_room_for(len(ids) - sequence.reusable(ids)):
            self._cancelled = None
        # With our hold on its earlier self gone, a conversation's tables are written in place and not copied.
        # A retry is no such self: the caller may yet go on from the first reply.
        self._entries = [e for e in self._entries if e.info.departure(ids) or len(ids) == e.info.landmarks[1] + 1]
        return shared

    def publish(self, sequence: Sequence, prompt: Tokens) -> None:
        """Offer a running request's snapshots of its prompt to other requests."""
        if not sequence.snapshots:
            return
        marks = tuple((snapshot.length, snapshot.horizon) for snapshot in sequence.snapshots)
        info = StateInfo(prompt, marks, sequence.cache.length, sequence.landmarks)
        self._running[sequence] = SequenceState(info, tuple(sequence.snapshots))
        self.version += 1

    def withdraw(self, sequence: Sequence) -> None:
        """Stop drawing on a live sequence, which is about to change."""
        self._running.pop(sequence, None)
        if self._cancelled is sequence:
            self._cancelled = None

    def insert(self, sequence: Sequence) -> None:
        """Keep the state of a generation that has ended."""
        self.version += 1
        if sequence.paused:
            self._cancelled = sequence
        if not (state := sequence.export_state()).snapshots:
            return
        del self._entries[: 1 - MEMORY_ENTRIES]
        self.shrink(self.budget)
        self._entries.append(replace(state, images={}))
        if self.disk:
            self.disk.insert(state)

    def shrink(self, nbytes: int) -> None:
        """Evict conversations from memory until they take no more than this."""
        total = sum(entry.nbytes for entry in self._entries)
        total += self._image_encoder.nbytes if self._image_encoder else 0
        while self._entries and total > nbytes:
            total -= self._entries.pop(0).nbytes

    def flush(self) -> None:
        """Wait until what has been inserted is on disk. Any thread may call this."""
        if self.disk:
            self.disk.flush()

    def clear(self) -> None:
        """Forget what is in memory. Files stay."""
        self._entries = []
        self._running = {}
        self._cancelled = None
        if self._image_encoder:
            self._image_encoder.clear()

    def _infos(self) -> list[StateInfo]:
        in_memory = [state.info for state in (*self._entries, *self._running.values())]
        if self._on_disk is None:
            self._on_disk = list(self.disk.scan().values()) if self.disk else []
        return [*in_memory, *self._on_disk]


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
