"""A session that all ranks of a group drive together."""

from __future__ import annotations

from collections import abc
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

from ds4mlx.dspark.speculation import Drafting, Guess, Speculation
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.distributed.lockstep import DistributedSpeculation, align, in_lockstep
from ds4mlx.engine.events import Progress, Stats
from ds4mlx.engine.session import Session
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.errors import InputError, RankError
from ds4mlx.sampling import Sampler, SamplingParams


class DistributedSession(Session):
    """A generation takes its prompt, its tokens and its end from rank 0. If any rank refuses a call, all do."""

    @property
    def _ranks(self) -> Ranks:
        assert self.engine.ranks
        return self.engine.ranks

    def follow(self) -> None:
        """Take part in rank 0's generations until it says that there are no more."""
        sampler = Sampler(SamplingParams(temperature=0), self.engine.config.vocab_size, ())
        while True:
            with suppress(InputError):  # rank 0 has told its user
                if not sum(1 for _ in self._generation([], sampler, False, 0, Stats())):
                    return

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self.engine.closed:
                self._ranks.end_generation()
                self._ranks.gather(str(error))
            raise

    def _generation(
        self, ids: list[int], sampler: Sampler, draft: Drafting, limit: int, stats: Stats
    ) -> Generator[Progress | int, None, None]:
        ranks = self._ranks
        ranks.end_generation()
        orders = ranks.gather(None if ranks.rank else (ids, limit))
        for rank, order in enumerate(orders):
            if isinstance(order, str):
                raise InputError(f"Rank {rank} refused the call: {order}")
        if orders[0]:
            ids, limit = orders[0]
            ranks.start_generation(
                generation := in_lockstep(ranks, super()._generation(ids, sampler, draft, limit, stats))
            )
            yield from generation

    def _adopt(self, ids: list[int]) -> int:
        boundary = self._ranks.broadcast_object(super()._adopt(ids))
        align(self._ranks, self._sequence, len(ids) - 1)
        return boundary

    def _speculation(self, draft: Drafting, guess: Guess | None) -> Speculation:
        return DistributedSpeculation(self._ranks, draft, self.engine.policy, guess, self._sequence.tokens)

    @contextmanager
    def _appending(self, ids: abc.Sequence[int]) -> Iterator[tuple[Sequence, int]]:
        self._ranks.end_generation()
        with super()._appending(ids) as (sequence, start):
            if len(set(self._ranks.gather(hash((start, *sequence.tokens))))) > 1:
                raise RankError("The ranks' sessions hold different token ids. Make the same calls on every rank.")
            with self._ranks.together():
                align(self._ranks, sequence, start)
                yield sequence, start
