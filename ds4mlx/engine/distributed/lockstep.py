"""Keeping ranks on one path. Rank 0 decides all that depends on timing or on input, and the others are told."""

from __future__ import annotations

import signal
import threading
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from ds4mlx.cache.sequence_state import SequenceState, StateInfo
from ds4mlx.cache.state import Snapshot
from ds4mlx.dspark.policy import Policy
from ds4mlx.dspark.speculation import Drafting, Guess, Speculation
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.state.sequence import Sequence

T = TypeVar("T")

_GUESS = "guess"


class DistributedSpeculation(Speculation):
    """The drafter is divided too, so the others run it whenever rank 0 does. Drafts and tokens are rank 0's."""

    def __init__(self, ranks: Ranks, mode: Drafting, policy: Policy, guess: Guess | None, prompt: list[int]) -> None:
        def announced() -> tuple[list[int], list[float]]:
            assert guess
            ranks.broadcast_object(_GUESS)
            return guess()

        super().__init__(mode, policy, guess and announced, prompt)
        self._ranks = ranks
        self._join_in = guess

    def propose(self, room: int) -> list[int]:
        if not self._ranks.rank:
            return self._ranks.broadcast_object(super().propose(room))
        while (order := self._ranks.gather(None)[0]) == _GUESS:
            assert self._join_in
            self._join_in()
        return list(order)

    def verify(self, chosen: list[int]) -> list[int]:
        return self._ranks.broadcast_object(chosen if self._ranks.rank else super().verify(chosen))


def in_lockstep(ranks: Ranks, items: Generator[T, None, None]) -> Generator[T, None, None]:
    """`items`, which ends on every rank where rank 0's caller stops. Another rank's caller may lose interest sooner."""
    with closing(items):
        while True:
            with _interrupt_deferred() as interrupts, ranks.together():
                item = next(items, None)
            if item is None:
                return
            try:
                if interrupts:
                    raise KeyboardInterrupt
                yield item
            except BaseException:
                if not ranks.failure:
                    with ranks.together():
                        while ranks.broadcast_object(False) and next(items, None) is not None:
                            pass
                raise
            with nullcontext() if ranks.rank else ranks.together():  # the others wait as long as its caller takes
                if not ranks.broadcast_object(True):
                    return


def align(ranks: Ranks, sequence: Sequence, end: int) -> None:
    """Give every rank the state from which rank 0 will prefill to `end`. They hold the same tokens already.

    Mostly they have it, from the work that they have shared. They lack what rank 0 takes from its prefix cache or from
    a file, and that is sent: the cache is small, and the same on every rank.
    """
    sequence.seek(end, end)
    cache = sequence.cache
    paused = sequence.paused
    mx.eval(cache.arrays)
    digest = hash(tuple(zlib.crc32(np.asarray(ring.data).data) for ring in cache.rings if cache.length))
    states = ranks.gather([cache.length, cache.horizon, cache.floor, digest, paused and [paused.covered, paused.end]])
    if all(state == states[0] for state in states):
        return
    length, horizon, floor = states[0][:3]
    sequence.paused = None

    def sent(rows: int, like: mx.array) -> mx.array:
        return ranks.broadcast(mx.zeros((rows, like.shape[1]), like.dtype) if ranks.rank else like[:rows])

    rings = tuple(sent(len(ring.data), ring.data) for ring in cache.rings if length)
    tables = tuple(sent(length // table.ratio, table.data) for table in cache.tables)
    if ranks.rank:
        info = StateInfo(np.array(sequence.tokens, np.int32), floor=floor)
        sequence.load_state(SequenceState(info, (Snapshot(length, horizon, rings),) if length else (), tables))


@contextmanager
def _interrupt_deferred() -> Iterator[list[Any]]:
    """Ctrl-C in the middle of a step would leave the other ranks waiting, so it is noted in the list instead."""
    noted: list[Any] = []
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield noted
        return
    signal.signal(signal.SIGINT, lambda number, _: noted.append(number))
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
