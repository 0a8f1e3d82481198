"""One reply's speculation: where each step's drafts come from, and which of them are kept."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.dspark.lookup import Lookup
from ds4mlx.dspark.policy import AcceptanceModel, DraftPlan, Policy
from ds4mlx.options import Drafting

Guess = Callable[[], tuple[list[int], list[float]]]
"""Runs the drafter, and gives its tokens and their confidences."""


@dataclass(frozen=True)
class _Proposal:
    """Drafts from one source, with the model of how often that source is right."""

    tokens: list[int]
    confidences: list[float]
    acceptance: AcceptanceModel


class Speculation:
    """The drafting of one reply. Call `propose`, run the step on its drafts, and give the choices to `verify`."""

    def __init__(
        self,
        mode: Drafting,
        policy: Policy,
        guess: Guess | None,
        prompt: Sequence[int],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._mode = mode
        self._policy = policy
        self._guess = guess
        self._clock = clock
        self._lookup = Lookup(prompt if mode == "auto" else ())
        self._proposals: list[_Proposal] = []
        self._drafts: list[int] = []
        self._started = 0.0
        self._others = 0

    def propose(self, room: int, others: int = 0) -> list[int]:
        """At most `room` drafts for the next step, which `others` other sequences share."""
        self._others = others
        room = min(room, MAX_DECODE_TOKENS - 1)
        self._proposals = []
        self._drafts = []
        if room > 0 and self._mode == "auto" and (others or not self._policy.costs.wants_plain):
            self._drafts = self._looked_up(room) or self._guessed(room)
        elif room > 0 and self._mode is True and self._guess:
            self._drafts = self._guess()[0][:room]
        self._started = self._clock()
        return self._drafts

    def verify(self, chosen: list[int]) -> list[int]:
        """The step's new tokens: the drafts that the model chose too, and its own choice after them."""
        if not self._others:  # the time of a shared step says little about the cost of a draft
            self._policy.costs.record_step(len(chosen), self._clock() - self._started)
        new = chosen[: _agreeing(self._drafts, chosen) + 1]
        for proposal in self._proposals:  # even one that was not verified is judged, by the first new token
            proposal.acceptance.learn(proposal.confidences[: len(new)], _agreeing(proposal.tokens, new))
        self._lookup.extend(new)
        return new

    def _looked_up(self, room: int) -> list[int]:
        """They cost nothing to make, but must promise more than the drafter has been bringing."""
        tokens, confidences = self._lookup.propose(room)
        plan = self._plan(_Proposal(tokens, confidences, self._policy.lookup))
        return tokens[: plan.drafts] if plan.tokens > plan.cost * self._policy.speed else []

    def _guessed(self, room: int) -> list[int]:
        if not (self._guess and self._policy.wants_draft()):
            return []
        started = self._clock()
        tokens, confidences = self._guess()
        self._policy.costs.record_draft(self._clock() - started)
        plan = self._plan(_Proposal(tokens[:room], confidences[:room], self._policy.drafter))
        self._policy.drafted(plan, self._others)
        return tokens[: plan.drafts]

    def _plan(self, proposal: _Proposal) -> DraftPlan:
        self._proposals.append(proposal)
        return self._policy.plan(proposal.acceptance, proposal.confidences, self._others)


def _agreeing(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
