"""The prefix cache: what earlier generations left, so that a new request need run only what is new in its prompt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ds4mlx.engine.image_encoder import ImageEncoder
from ds4mlx.engine.sequence import Sequence
from ds4mlx.engine.store.disk_prefix_cache import CacheScope, DiskPrefixCache
from ds4mlx.kv_cache.sequence_state import SequenceState, StateInfo, Tokens, common_length

MEMORY_BYTES = 1_500_000_000
"""For the conversations besides the latest: more than one of V4.1-Flash's longest."""
MEMORY_ENTRIES = 64


class _Entry(NamedTuple):
    """A state, and the salt of the requests that may use it."""

    state: SequenceState
    salt: str | None


class _Cancelled(NamedTuple):
    """A sequence whose unfinished prefill may be minutes of work, and the scope of its request."""

    sequence: Sequence
    scope: CacheScope


class PrefixCache:
    """The state of the latest conversations and of running replies' prompts, and perhaps more of them on disk.

    A request sees only what requests with its own salt have left. The cache keeps no image's file, as each prompt
    brings its own. The `image_encoder`'s cache counts towards its budget.
    """

    def __init__(
        self, budget: int, disk: DiskPrefixCache | None = None, image_encoder: ImageEncoder | None = None
    ) -> None:
        self.budget = budget
        self.version = 0  # changes when a look-up may find more
        self._disk = disk
        self._image_encoder = image_encoder
        self._entries: list[_Entry] = []  # the least recently used first
        self._running: dict[Sequence, _Entry] = {}  # without the compressed caches, which a step would then copy
        self._cancelled: _Cancelled | None = None

    def lookup(self, ids: Tokens, scope: CacheScope, prefilled_only: bool) -> int:
        """How many of `ids` would need no prefill."""
        lengths = [info.resumable(ids, prefilled_only) for info in self._infos(scope.salt)]
        if cancelled := self._cancelled_sequence(scope.salt):
            lengths.append(cancelled.resumable(ids, prefilled_only))
        return max(lengths, default=0)

    def match(self, sequence: Sequence, ids: Tokens, scope: CacheScope, prefilled_only: bool) -> int:
        """Give the sequence whatever held state serves `ids` best, if any serves them better than its own.

        Returns the most tokens that `ids` share with a held conversation, whether or not it has a snapshot there.
        """
        shared = max((common_length(info.tokens, ids) for info in self._infos(scope.salt)), default=0)
        length = sequence.resumable(ids, prefilled_only)
        cancelled = self._cancelled_sequence(scope.salt)
        if cancelled and cancelled.resumable(ids, prefilled_only) > length:
            sequence.take_over(cancelled)
            self._cancelled = None
            length = sequence.resumable(ids, prefilled_only)
        best = None
        for state in self._states(scope.salt):
            if (resumed := state.info.resumable(ids, prefilled_only)) > length:
                best = state
                length = resumed
        if self._disk:
            best = self._disk.find(ids, scope.salt, prefilled_only, better_than=length) or best
        if best:
            sequence.load_state(best)
        pending = self._cancelled.sequence.pending_prefill if self._cancelled else None
        if pending and not pending.leaves_room_for(len(ids) - sequence.resumable(ids, prefilled_only)):
            self._cancelled = None
        # Drop this conversation's old entry, so that its tables are written in place and not copied.
        self._entries = [e for e in self._entries if e.salt != scope.salt or not e.state.info.is_superseded_by(ids)]
        return shared

    def publish(self, sequence: Sequence, scope: CacheScope) -> None:
        """Let other requests start from a running request's snapshots of its prompt."""
        if sequence.snapshots:
            info = sequence.describe(sequence.snapshots, min_length=sequence.cache.length)
            self._running[sequence] = _Entry(SequenceState(info, tuple(sequence.snapshots)), scope.salt)
            self.version += 1

    def withdraw(self, sequence: Sequence) -> None:
        """Stop using a sequence that was published or cancelled, as it is about to change."""
        self._running.pop(sequence, None)
        if self._cancelled and self._cancelled.sequence is sequence:
            self._cancelled = None

    def insert(self, sequence: Sequence, scope: CacheScope) -> None:
        """Keep the state of a request that has ended."""
        self.version += 1
        would_displace_a_callers = scope.is_idle_work and self._cancelled and not self._cancelled.scope.is_idle_work
        if sequence.pending_prefill and not would_displace_a_callers:
            self._cancelled = _Cancelled(sequence, scope)
        state = sequence.export_state()
        if state.snapshots:
            del self._entries[: 1 - MEMORY_ENTRIES]
            self.shrink(self.budget)
            self._entries.append(_Entry(replace(state, images={}), scope.salt))
            self.save(state, scope)

    def save(self, state: SequenceState, scope: CacheScope) -> None:
        """Start to write a state to disk, if prefixes are kept there."""
        if self._disk and not scope.is_idle_work:
            self._disk.insert(state, scope)

    def shrink(self, nbytes: int) -> None:
        """Evict conversations from memory until they take no more than this."""
        total = sum(entry.state.nbytes for entry in self._entries)
        total += self._image_encoder.nbytes if self._image_encoder else 0
        while self._entries and total > nbytes:
            total -= self._entries.pop(0).state.nbytes

    def after_writes(self, callback: Callable[[], object]) -> None:
        """Call a function, on any thread, once all that has been inserted so far is on disk."""
        if self._disk:
            self._disk.after_writes(callback)
        else:
            callback()

    def flush(self) -> None:
        """Wait until all that has been inserted is on disk."""
        if self._disk:
            self._disk.flush()

    def clear(self) -> None:
        """Forget what is in memory. Files stay."""
        self._entries = []
        self._running = {}
        self._cancelled = None
        if self._image_encoder:
            self._image_encoder.clear()

    def _cancelled_sequence(self, salt: str | None) -> Sequence | None:
        return self._cancelled.sequence if self._cancelled and self._cancelled.scope.salt == salt else None

    def _states(self, salt: str | None) -> list[SequenceState]:
        """The states in memory that a request with this salt may use, the most recent first."""
        running = [
            replace(entry.state, tables=owner.shared_tables())
            for owner, entry in self._running.items()
            if entry.salt == salt
        ]
        return running + [entry.state for entry in reversed(self._entries) if entry.salt == salt]

    def _infos(self, salt: str | None) -> list[StateInfo]:
        on_disk = self._disk.infos(salt).values() if self._disk else ()
        return [*(state.info for state in self._states(salt)), *on_disk]
