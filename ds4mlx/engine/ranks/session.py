"""A session that all ranks of a group drive together."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress

from ds4mlx.dspark.speculation import Drafting, Guess, Speculation
from ds4mlx.engine.events import Progress, Stats
from ds4mlx.engine.ranks.group import Ranks
from ds4mlx.engine.ranks.lockstep import LedSpeculation, align, led
from ds4mlx.engine.session import Session
from ds4mlx.engine.timeline import Timeline
from ds4mlx.errors import InputError, RankError
from ds4mlx.sampling import Chooser, Sampler


class RankSession(Session):
    """A generation takes its prompt, its tokens and its end from rank 0. If any rank refuses a call, all do."""

    @property
    def _ranks(self) -> Ranks:
        assert self.engine.ranks
        return self.engine.ranks

    def follow(self) -> None:
        """Take part in rank 0's generations until it says that there are no more."""
        chooser = Chooser(Sampler(temperature=0), self.engine.config.vocab_size, ())
        while True:
            with suppress(InputError):  # rank 0 has told its user
                if not sum(1 for _ in self._generation([], chooser, False, 0, Stats())):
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
        self, ids: list[int], chooser: Chooser, draft: Drafting, limit: int, stats: Stats
    ) -> Generator[Progress | int, None, None]:
        ranks = self._ranks
        ranks.end_generation()
        orders = ranks.gather(None if ranks.rank else (ids, limit))
        for rank, order in enumerate(orders):
            if isinstance(order, str):
                raise InputError(f"Rank {rank} refused the call: {order}")
        if orders[0]:
            ids, limit = orders[0]
            ranks.start_generation(generation := led(ranks, super()._generation(ids, chooser, draft, limit, stats)))
            yield from generation

    def _adopt(self, ids: list[int]) -> int:
        turn = self._ranks.agree(super()._adopt(ids))
        align(self._ranks, self._timeline, len(ids) - 1)
        return turn

    def _speculation(self, draft: Drafting, guess: Guess | None) -> Speculation:
        return LedSpeculation(self._ranks, draft, self.engine.policy, guess, self._timeline.tokens)

    @contextmanager
    def _appending(self, ids: Sequence[int]) -> Iterator[tuple[Timeline, int]]:
        self._ranks.end_generation()
        with super()._appending(ids) as (timeline, start):
            if len(set(self._ranks.gather(hash((start, *timeline.tokens))))) > 1:
                raise RankError("The ranks' sessions hold different token ids. Make the same calls on every rank.")
            with self._ranks.together():
                align(self._ranks, timeline, start)
                yield timeline, start
