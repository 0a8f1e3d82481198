"""When to draft, and how many drafts to verify.

Costs are wall-clock times on this machine, so they include what streamed experts' misses cost. They are handled in
units of a plain step, and a draft is verified if its chance of being kept is worth the row that it adds.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

_SAMPLES = 7
_LONGEST_PAUSE = 32  # plain steps between attempts while drafting loses
_STALE = 64  # steps after which a cost is measured again, whatever it is thought to be
_LEARNING = 0.15


class Odds:
    """The chance that a draft is kept, learned from outcomes as an offset to the logit that its source claims."""

    def __init__(self, offset: float = 0.0) -> None:
        self.offset = offset

    def chance(self, claim: float) -> float:
        return 0.5 + 0.5 * math.tanh((claim + self.offset) / 2)

    def learn(self, claims: Sequence[float], right: int) -> None:
        """The first `right` of the drafts that were judged were right; the one after, if there was one, was wrong."""
        for place, claim in enumerate(claims[: right + 1]):
            if math.isfinite(claim):
                self.offset += _LEARNING * ((place < right) - self.chance(claim))


class Costs:
    """Medians of recent timings. Until there are any, typical figures for a Mac stand in."""

    def __init__(self) -> None:
        self._plain, self._row, self._draft = (deque[float](maxlen=_SAMPLES) for _ in range(3))
        self._warm: set[int] = set()
        self.since_plain = self.since_row = 0

    @property
    def known(self) -> bool:
        return bool(self._plain)

    @property
    def row(self) -> float:
        """What one more row adds to a step."""
        return max(median(self._row), 0.0) if self._row else 0.35

    @property
    def draft(self) -> float:
        return median(self._draft) if self._draft else 0.15

    def record_step(self, rows: int, seconds: float) -> None:
        self.since_plain = 0 if rows == 1 else self.since_plain + 1
        self.since_row = self.since_row + 1 if rows == 1 else 0
        if not self._is_warm(rows):
            return
        if rows == 1:
            self._plain.append(seconds)
        elif self.known:
            self._row.append((seconds / median(self._plain) - 1) / (rows - 1))

    def record_draft(self, seconds: float) -> None:
        if self._is_warm(0) and self.known:
            self._draft.append(seconds / median(self._plain))

    def _is_warm(self, rows: int) -> bool:
        """The first pass at each row count compiles kernels, so its time says nothing."""
        warm = rows in self._warm
        self._warm.add(rows)
        return warm


class Policy:
    """One for each engine: what it learns of the machine and of the drafter outlives a reply."""

    def __init__(self) -> None:
        self.costs = Costs()
        self.drafter, self.lookup = Odds(), Odds(1.5)
        self._tokens = self._cost = 1.0  # running means over the steps that the drafter was asked for
        self._pause = self._waiting = 0

    @property
    def measuring(self) -> bool:
        """Whether this step should be a plain one, to find out what a plain one costs."""
        return not self.costs.known or self.costs.since_plain >= _STALE

    def wants_draft(self) -> bool:
        """Whether to run the drafter for this step. While it loses time, it is tried ever more rarely."""
        self._waiting -= 1
        return self._waiting < 0

    def worth_verifying(self, odds: Odds, claims: Sequence[float]) -> int:
        """How many drafts to verify: those likelier to be kept than the tokens that their row's time would bring."""
        price, chance = self.costs.row * max(1.0, self._tokens / self._cost), 1.0
        for count, claim in enumerate(claims):
            chance *= odds.chance(claim)
            if not chance > price:
                return count or int(self.costs.since_row >= 4 * _STALE)
        return len(claims)

    def settle(self, verified: int, kept: int) -> None:
        """Account for a step that the drafter ran for."""
        self._tokens += _LEARNING * (1 + kept - self._tokens)
        self._cost += _LEARNING * (1 + self.costs.draft + verified * self.costs.row - self._cost)
        self._pause = min(2 * self._pause or 1, _LONGEST_PAUSE) if self._tokens < self._cost else 0
        self._waiting = self._pause
