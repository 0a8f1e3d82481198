"""A sequence's state as a value: what a fork, a file and the prefix cache hold."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.images.processor import Images
from ds4mlx.kv_cache.state import Snapshot

Tokens = NDArray[np.int32]


class Landmarks(NamedTuple):
    """The lengths at which later prompts are likely to depart from the latest. Their snapshots are always kept."""

    turn_start: int = 0  # where its last message begins, and so an edit departs
    prompt_end: int = 0  # before its last token, where a retry departs
    branch_points: tuple[int, ...] = ()  # where text that other prompts share ends

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Landmarks:
        return cls(lengths[0], lengths[1], tuple(lengths[2:]))

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.turn_start, self.prompt_end, *self.branch_points


@dataclass(frozen=True, eq=False)
class StateInfo:
    """The description of a state: enough to tell which prompts it serves, without its arrays."""

    tokens: Tokens
    marks: tuple[tuple[int, int], ...] = ()  # each snapshot's length and min_prompt_length
    min_length: int = 0  # the last snapshot can be moved back this far
    landmarks: Landmarks = field(default_factory=Landmarks)
    decoded_from: int | None = None  # the first position whose rows came from a decode step, or depend on such rows

    def resumable(self, ids: Tokens, prefilled_only: bool = False) -> int:
        """How many of `ids` would need no prefill. The last is always run, for its logits."""
        end = len(ids) - 1
        shared = min(common_length(self.tokens, ids), end)
        if prefilled_only and self.decoded_from is not None:
            shared = min(shared, self.decoded_from)
        if self.marks and self.min_length <= shared < self.marks[-1][0]:
            return shared
        return max(
            (length for length, min_prompt_length in self.marks if length <= shared and min_prompt_length <= end),
            default=0,
        )

    def departure(self, ids: Tokens) -> int:
        """How many tokens `ids` give up. If they hold all of the last prompt, none: its reply is theirs to replace."""
        shared = common_length(self.tokens, ids)
        return 0 if shared >= self.landmarks.prompt_end else len(self.tokens) - shared

    def is_superseded_by(self, ids: Tokens) -> bool:
        """Whether `ids` are this conversation's next turn. A retry is not: its caller may go on from either reply."""
        is_retry = len(ids) == self.landmarks.prompt_end + 1
        return not self.departure(ids) and not is_retry


@dataclass(frozen=True, eq=False)
class SequenceState:
    """A sequence's tokens, snapshots and compressed caches. All are evaluated, so any thread may use them."""

    info: StateInfo
    snapshots: tuple[Snapshot, ...] = ()  # the last is where the cache stood; none if nothing has been run
    tables: tuple[mx.array, ...] = ()  # good up to that snapshot's length
    images: Images = field(default_factory=dict)  # with which any of the tokens can be run again

    @cached_property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.snapshots) + sum(table.nbytes for table in self.tables)


def common_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def thinned(snapshots: Sequence[Snapshot], most: int, protected: Collection[int | None]) -> list[Snapshot]:
    """`most` of the snapshots, or more if that many must stay.

    Those are the last, those at the `protected` lengths, and the first whole one, where the system prompt ends.
    """
    kept = list(snapshots)
    first = next((snapshot.length for snapshot in kept if snapshot.min_prompt_length == snapshot.length), 0)
    while len(kept) > most:
        # Going back a little is commoner than going back far, so gaps may grow with their distance from the end.
        lengths = [0, *(snapshot.length for snapshot in kept)]
        gaps = [
            ((lengths[i + 2] - lengths[i]) / (lengths[-1] - lengths[i]), i)
            for i in range(len(kept) - 1)
            if kept[i].length not in (first, *protected)
        ]
        if not gaps:
            break
        del kept[min(gaps)[1]]
    return kept
