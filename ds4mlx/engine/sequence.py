"""One sequence: its tokens, its KV cache, and the snapshots that let it go back without starting again.

A KV cache cannot simply be truncated, as its sliding windows are ring buffers that forget. So going back further than
a few tokens means restoring a snapshot of those buffers, and prefilling from there.
"""

from __future__ import annotations

import copy
import math

import mlx.core as mx
import numpy as np

from ds4mlx.engine.prefill import LayerwisePrefill
from ds4mlx.errors import CheckpointError
from ds4mlx.images.processor import Images
from ds4mlx.kv_cache.sequence_state import Landmarks, SequenceState, StateInfo, Tokens, common_length, thinned
from ds4mlx.kv_cache.state import Cache, Snapshot

SNAPSHOT_BYTES = 256 << 20
"""What one sequence's snapshots may take: some 75 of V4.1-Flash's."""

SNAPSHOT_INTERVAL = 2048
"""A reply leaves a snapshot at each multiple of this length."""

_WORTH_A_SNAPSHOT = 64  # tokens of shared text
_CHANCE_MATCH = 32  # tokens by which two prompts may agree past the text that all of their kind share


class NotFinite(CheckpointError):
    """The error for activations or logits that hold NaN or infinity."""

    def __init__(self) -> None:
        super().__init__(
            "The model's output is not finite, so nothing from this run was stored. The likely cause is a damaged "
            "weight file, which `ds4mlx pull --verify MODEL` finds and replaces. If that does not help, a kernel may "
            "be at fault: try --kernels ops, and report it with the output of `ds4mlx doctor MODEL`."
        )


class Sequence:
    """Token ids, the images that the negative ones stand for, and the KV cache that has been computed for them.

    `tokens` may run ahead of the cache. The functions in `forward.py` bring the cache up to them.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.images: Images = {}  # replaced and never changed, so states may share it
        self.snapshots: list[Snapshot] = []  # by length, none past the cache's
        self.pending_prefill: LayerwisePrefill | None = None  # the part of a prefill that has not reached the cache yet
        self.landmarks = Landmarks()
        self.decoded_from: int | None = None  # the first position whose KV rows a decode step wrote
        self.checksum: mx.array | None = None  # of the latest prefill's activations, until `check_finite` has read it

    @property
    def tokens(self) -> list[int]:
        return self.cache.tokens

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + sum(snapshot.nbytes for snapshot in self.snapshots)

    @property
    def mid_layer(self) -> bool:
        """Whether a prefill has taken only some of its chunks through a layer."""
        return self.pending_prefill is not None and self.pending_prefill.mid_layer

    def check_finite(self) -> None:
        """Raise NotFinite if what has been prefilled since the last call is not finite."""
        checksum = self.checksum
        self.checksum = None
        if checksum is not None and not math.isfinite(checksum.item()):  # type: ignore[arg-type]
            raise NotFinite

    # Reusing state

    def resumable(self, prompt: Tokens, prefilled_only: bool = False) -> int:
        """How many of a prompt's tokens would need no prefill here. The last is always run, for its logits."""
        end = len(prompt) - 1
        shared = min(common_length(np.array(self.tokens, np.int32), prompt), end)
        if prefilled_only and self.decoded_from is not None:
            shared = min(shared, self.decoded_from)
        if self.pending_prefill and (covered := self.pending_prefill.covered_within(shared, end)):
            return covered
        return self._nearest_state(shared, end)

    def set_prompt(self, prompt: Tokens, shared: int = 0) -> tuple[int, ...]:
        """Make `prompt` the tokens, and keep the state that serves it.

        The prompt has `shared` tokens in common with an earlier one. If no snapshot serves the place where the two
        part, this returns the lengths at which to leave some.
        """
        common = common_length(np.array(self.tokens, np.int32), prompt)
        served = self.resumable(prompt)
        self.rewind(common)
        self.tokens.extend(prompt[common:].tolist())
        shared = max(shared, common)
        if served + _WORTH_A_SNAPSHOT <= shared < len(prompt) - 1:
            return shared - _CHANCE_MATCH, shared
        return ()

    def rewind(self, length: int) -> None:
        """Forget the tokens from `length` on, and roll the KV cache back to the nearest state."""
        self.seek(length, math.inf)
        del self.tokens[length:]
        self.images = {start: image for start, image in self.images.items() if start < length}
        self.landmarks = Landmarks.of([min(landmark, length) for landmark in self.landmarks.lengths])
        if self.cache.capacity > 4 * length:
            self.cache.set_tables([table.data for table in self.cache.tables], length)

    def seek(self, length: int, end: float, prefilled_only: bool = False) -> None:
        """Roll the KV cache back to at most `length` tokens, to the longest state that can be prefilled on to `end`."""
        cache = self.cache
        if prefilled_only and self.decoded_from is not None:
            length = min(length, self.decoded_from)
        target = self._nearest_state(length, end)
        pending = self.pending_prefill
        if pending and not (target == pending.start and pending.truncate(length, end)):
            self.pending_prefill = None
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= target]
        if self._can_move(length, end):
            if target < cache.length:
                cache.set_length(target)
        elif target:
            cache.restore(self.snapshots[-1])
        else:
            cache.clear()
        if self.decoded_from is not None and target <= self.decoded_from:
            self.decoded_from = None

    def export_state(self) -> SequenceState:
        """The sequence as a value, less any pending prefill. No array is copied until one of the two is written."""
        cache = self.cache
        mx.eval(cache.arrays)
        snapshots = [snapshot for snapshot in self.snapshots if snapshot.length < cache.length]
        if cache.length:
            snapshots.append(cache.snapshot())
        info = self.describe(snapshots, cache.min_length)
        return SequenceState(info, tuple(snapshots), self.shared_tables(), self.images)

    def describe(self, snapshots: list[Snapshot], min_length: int) -> StateInfo:
        """The description of a state that has these of the sequence's snapshots."""
        marks = tuple((snapshot.length, snapshot.min_prompt_length) for snapshot in snapshots)
        return StateInfo(np.array(self.tokens, np.int32), marks, min_length, self.landmarks, self.decoded_from)

    def shared_tables(self) -> tuple[mx.array, ...]:
        """The compressed caches' arrays, copied on write."""
        return tuple(copy.copy(table.data) for table in self.cache.tables)

    def load_state(self, state: SequenceState) -> None:
        """Replace the tokens and the KV cache by a state from a fork, a file or the prefix cache."""
        cache = self.cache
        self.snapshots = []
        self.pending_prefill = None
        self.landmarks = state.info.landmarks
        self.decoded_from = state.info.decoded_from
        cache.clear()
        self.tokens[:] = state.info.tokens.tolist()
        self.images = state.images
        if state.snapshots:
            cache.set_tables(state.tables, state.snapshots[-1].length)
            cache.restore(state.snapshots[-1])
            cache.min_length = state.info.min_length
            self.snapshots = list(state.snapshots)

    def take_over(self, other: Sequence) -> None:
        """Take `other`'s KV cache with the prefill that is pending on it, and leave `other` a copy of its state."""
        state = other.export_state()
        self.cache, other.cache = other.cache, self.cache
        self.snapshots = other.snapshots
        self.pending_prefill = other.pending_prefill
        self.landmarks = other.landmarks
        self.decoded_from = other.decoded_from
        self.images = other.images
        other.load_state(state)

    def discard_state(self) -> None:
        """Keep only the tokens. A failure of the GPU may have corrupted any of the arrays."""
        self.snapshots = []
        self.pending_prefill = None
        self.decoded_from = None
        self.checksum = None
        self.cache.reset()

    # Advancing

    def keep_decoded(self, length: int) -> None:
        """Keep the rows that a decode step has written, up to `length`. Later rows stay past the cache's length."""
        if self.decoded_from is None:
            self.decoded_from = self.cache.length
        self.cache.set_length(length)

    def commit(self, tokens: list[int]) -> None:
        """Append a step's new tokens. The rejected drafts' rows are not kept, which is all of rollback."""
        self.tokens.extend(tokens)
        self.keep_decoded(len(self.tokens) - 1)
        if self.cache.length % SNAPSHOT_INTERVAL == 0:
            self.take_snapshot()

    def finish(self, length: int, max_rollback: int) -> None:
        """End a generation with its first `length` tokens, in a state that can go back by `max_rollback` more.

        That state depends neither on drafts nor on how far the engine ran ahead of the reader.
        """
        mx.eval(self.cache.arrays)
        self.seek(length - 1, math.inf)
        self.rewind(length)
        if self.cache.length == length - 1:
            self.cache.min_length = max(self.cache.min_length, self.landmarks.prompt_end, length - 1 - max_rollback)
            self.take_snapshot()

    def take_snapshot(self) -> None:
        if self.cache.length:
            self.add_snapshots([self.cache.snapshot()])

    def add_snapshots(self, new: list[Snapshot]) -> None:
        """Keep these snapshots, and thin out the earlier ones to stay within SNAPSHOT_BYTES."""
        kept = [snapshot for snapshot in self.snapshots if snapshot.length < new[0].length] + new
        self.snapshots = thinned(kept, SNAPSHOT_BYTES // new[0].nbytes, (*self.landmarks.lengths, self.decoded_from))

    def _nearest_state(self, length: int, end: float) -> int:
        """The length at which `seek` would leave the KV cache."""
        if self._can_move(length, end):
            return min(length, self.cache.length)
        return max((s.length for s in self.snapshots if s.length <= length and s.min_prompt_length <= end), default=0)

    def _can_move(self, length: int, end: float) -> bool:
        """Whether the cache can be used at up to `length` without restoring a snapshot."""
        if length >= self.cache.length:
            return self.cache.min_prompt_length <= end
        return length >= self.cache.min_length
