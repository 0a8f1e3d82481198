"""The executor over several ranks. Rank 0 schedules and samples, and the others repeat its calls to the model."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.executor import DecodeBatch, Executor
from ds4mlx.engine.forward import Forward, ForwardPass
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.engine.sequence import NotFinite, Sequence
from ds4mlx.engine.store.prefix_cache import CacheScope, PrefixCache
from ds4mlx.kv_cache.sequence_state import SequenceState, StateInfo
from ds4mlx.kv_cache.state import Snapshot
from ds4mlx.offload.manager import ExpertCacheManager


class DistributedExecutor(Executor):
    """Rank 0's executor, which broadcasts each call before it makes it. A command names a sequence by its `id`."""

    def __init__(
        self,
        runner: ModelRunner,
        context: int,
        prefix_cache: PrefixCache,
        expert_caches: ExpertCacheManager | None,
        ranks: Ranks,
    ) -> None:
        super().__init__(runner, context, prefix_cache, expert_caches)
        self._ranks = ranks
        self._unsent: list[list[Any]] = []  # commands that need no collective, and so can travel with the next
        self._known: set[int] = set()

    def send(self, *command: object) -> None:
        commands = [*self._unsent, command]
        self._unsent = []
        self._ranks.broadcast_object(commands)

    def forward(self, sequence: Sequence, forward: Forward) -> ForwardPass:
        self._known.add(id(sequence))
        self.send("begin", id(sequence), sequence.tokens, forward)
        align(self._ranks, sequence, forward)
        layers = super().forward(sequence, forward)
        while True:
            self.send("advance", id(sequence))
            try:
                covered = next(layers)
            except StopIteration as end:
                return cast(mx.array | None, end.value)
            yield covered

    def draft(self, sequence: Sequence, noise: Callable[[int], mx.array | None]) -> tuple[list[int], list[float]]:
        self.send("draft", id(sequence))
        return super().draft(sequence, noise)

    def step(self, batch: DecodeBatch) -> mx.array:
        self.send("step", [(id(sequence), drafts) for sequence, drafts in batch])
        return super().step(batch)

    def commit(self, sequence: Sequence, tokens: list[int]) -> None:
        self._unsent.append(["commit", id(sequence), tokens])
        super().commit(sequence, tokens)

    def discard(self, sequence: Sequence) -> None:
        if id(sequence) in self._known:
            self._unsent.append(["discard", id(sequence)])
        super().discard(sequence)

    def finish(self, sequence: Sequence, length: int, max_rollback: int, scope: CacheScope | None) -> None:
        if id(sequence) in self._known:
            self._known.remove(id(sequence))
            self.send("finish", id(sequence), length, max_rollback, scope is not None)
        super().finish(sequence, length, max_rollback, scope)

    def truncate(self, sequence: Sequence, length: int) -> None:
        if id(sequence) in self._known:
            self._known.remove(id(sequence))
            self.send("truncate", id(sequence), length)
        super().truncate(sequence, length)

    def recover(self, error: BaseException) -> None:
        """Ranks cannot find each other again after a failure among their collectives."""
        raise error

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._ranks.collective():
            yield


class Follower:
    """Another rank's end of a `DistributedExecutor`. `new_sequence` gives the sequence for each of its requests.

    Its prefix cache only spares rank 0 from sending state, so it has one scope for all requests.
    """

    def __init__(self, executor: Executor, ranks: Ranks, new_sequence: Callable[[], Sequence]) -> None:
        self.result: mx.array | None = None  # of the latest forward pass
        self._executor = executor
        self._ranks = ranks
        self._new_sequence = new_sequence
        self._scope = CacheScope()
        self._sequences: dict[int, Sequence] = {}
        self._passes: dict[int, ForwardPass] = {}

    def follow(self) -> Any:
        """Obey rank 0 until it sends a value with the command "return", and return that."""
        while True:
            commands: list[list[Any]] = self._ranks.broadcast_object([])
            for name, *arguments in commands:
                if name == "return":
                    return arguments[0]
                with self._ranks.collective():
                    getattr(self, f"_{name}")(*arguments)

    def _begin(self, key: int, ids: list[int], fields: list[Any]) -> None:
        forward = Forward(*fields)
        sequence = self._sequences[key] = self._sequences.get(key) or self._new_sequence()
        tokens = np.array(ids, np.int32)
        self._executor.prefix_cache.withdraw(sequence)
        if forward.output is None:
            self._executor.prefix_cache.match(sequence, tokens, self._scope, forward.prefilled_only)
        sequence.set_prompt(tokens)
        align(self._ranks, sequence, forward)
        self._passes[key] = self._executor.forward(sequence, forward)

    def _advance(self, key: int) -> None:
        try:
            next(self._passes[key])
        except StopIteration as end:
            self.result = end.value
        except NotFinite:  # rank 0 has the same values, and ends the request
            self.result = None

    def _draft(self, key: int) -> None:
        self._executor.draft(self._sequences[key], lambda _: None)

    def _step(self, drafted: list[tuple[int, list[int]]]) -> None:
        batch = [(self._sequences[key], drafts) for key, drafts in drafted]
        mx.eval(self._executor.step(batch), [sequence.cache.arrays for sequence, _ in batch])

    def _commit(self, key: int, tokens: list[int]) -> None:
        self._executor.commit(self._sequences[key], tokens)

    def _discard(self, key: int) -> None:
        self._executor.discard(self._sequences[key])

    def _finish(self, key: int, length: int, max_rollback: int, store: bool) -> None:
        self._executor.finish(self._pop(key), length, max_rollback, self._scope if store else None)

    def _truncate(self, key: int, length: int) -> None:
        self._executor.truncate(self._pop(key), length)

    def _pop(self, key: int) -> Sequence:
        del self._passes[key]
        if len(self._sequences) == 1:
            self._executor.idle()
        return self._sequences.pop(key)


def align(ranks: Ranks, sequence: Sequence, forward: Forward) -> None:
    """Give every rank the state from which rank 0 will run `forward`. They hold the same tokens already.

    Mostly they have it, from the work that they have shared. They lack what rank 0 takes from its prefix cache or from
    a file, and that is sent: the cache is small, and the same on every rank.
    """
    sequence.seek(forward.start, forward.start, forward.prefilled_only)
    cache = sequence.cache
    pending = sequence.pending_prefill
    mx.eval(cache.arrays)
    digest = hash(tuple(zlib.crc32(np.asarray(ring.data).data) for ring in cache.rings if cache.length))
    progress = pending and [pending.covered, pending.end]
    states = ranks.gather(
        [cache.length, cache.min_prompt_length, cache.min_length, sequence.decoded_from, digest, progress]
    )
    if all(state == states[0] for state in states):
        return
    length, min_prompt_length, min_length, decoded_from = states[0][:4]
    sequence.pending_prefill = None

    def sent(rows: int, like: mx.array) -> mx.array:
        return ranks.broadcast(mx.zeros((rows, like.shape[1]), like.dtype) if ranks.rank else like[:rows])

    rings = tuple(sent(len(ring.data), ring.data) for ring in cache.rings if length)
    tables = tuple(sent(length // table.ratio, table.data) for table in cache.tables)
    if ranks.rank:
        info = StateInfo(np.array(sequence.tokens, np.int32), min_length=min_length, decoded_from=decoded_from)
        snapshots = (Snapshot(length, min_prompt_length, rings),) if length else ()
        sequence.load_state(SequenceState(info, snapshots, tables, sequence.images))
