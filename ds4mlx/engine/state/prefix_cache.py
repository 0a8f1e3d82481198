"""The prefix cache: what earlier generations left, so that a new session need run only what is new in its prompt."""

from __future__ import annotations

from dataclasses import replace

from ds4mlx.engine.image_encoder import ImageEncoder
from ds4mlx.engine.state.disk_prefix_cache import DiskPrefixCache
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.kv_cache.sequence_state import SequenceState, StateInfo, Tokens, common_length

MEMORY_BYTES = 1_500_000_000
"""For the conversations besides the latest: more than one of V4.1-Flash's longest."""
MEMORY_ENTRIES = 64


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
        if sequence.pending_prefill:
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
