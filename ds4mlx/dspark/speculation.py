"""One reply's speculation: where each step's drafts come from, and which of them are kept."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ds4mlx.config import STEP_ROWS
from ds4mlx.dspark.lookup import Lookup
from ds4mlx.dspark.policy import Bet, Odds, Policy

Drafting = Literal["auto", True, False]
Guess = Callable[[], tuple[list[int], list[float]]]
"""Runs the drafter, and gives its tokens and their confidences."""


@dataclass(frozen=True)
class _Proposal:
    tokens: list[int]
    claims: list[float]
    odds: Odds


class Speculation:
    """Call `propose`, run the step on its drafts, and give the model's own choices to `verify`."""

    def __init__(
        self,
        mode: Drafting,
        policy: Policy,
        guess: Guess | None,
        prompt: Sequence[int],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._mode, self._policy, self._guess, self._clock = mode, policy, guess, clock
        self._lookup = Lookup(prompt if mode == "auto" else ())
        self._proposals: list[_Proposal] = []
        self._drafts: list[int] = []
        self._started = 0.0

    def propose(self, room: int) -> list[int]:
        """The drafts for the next step, at most `room` of them."""
        room = min(room, STEP_ROWS - 1)
        self._proposals, self._drafts = [], []
        if room > 0 and self._mode == "auto" and not self._policy.costs.wants_plain:
            self._drafts = self._looked_up(room) or self._guessed(room)
        elif room > 0 and self._mode is True and self._guess:
            self._drafts = self._guess()[0][:room]
        self._started = self._clock()
        return self._drafts

    def verify(self, chosen: list[int]) -> list[int]:
        """The step's new tokens: the drafts that the model chose too, and its own choice after them."""
        self._policy.costs.record_step(len(chosen), self._clock() - self._started)
        new = chosen[: _agreeing(self._drafts, chosen) + 1]
        for proposal in self._proposals:  # even one that was not verified is judged, by the first new token
            proposal.odds.learn(proposal.claims[: len(new)], _agreeing(proposal.tokens, new))
        self._lookup.extend(new)
        return new

    def _looked_up(self, room: int) -> list[int]:
        """They cost nothing to make, but must promise more than the drafter has been bringing."""
        tokens, claims = self._lookup.propose(room)
        bet = self._bet(_Proposal(tokens, claims, self._policy.lookup))
        return tokens[: bet.drafts] if bet.tokens > bet.cost * self._policy.speed else []

    def _guessed(self, room: int) -> list[int]:
        if not (self._guess and self._policy.wants_draft()):
            return []
        started = self._clock()
        tokens, claims = self._guess()
        self._policy.costs.record_draft(self._clock() - started)
        bet = self._bet(_Proposal(tokens[:room], claims[:room], self._policy.drafter))
        self._policy.drafted(bet)
        return tokens[: bet.drafts]

    def _bet(self, proposal: _Proposal) -> Bet:
        self._proposals.append(proposal)
        return self._policy.bet(proposal.odds, proposal.claims)


def _agreeing(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
