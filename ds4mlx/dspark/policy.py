"""When to draft, and how many drafts to verify.

Costs are wall-clock times on this machine, so they include what streamed experts' misses cost. They are handled in
units of a plain step, and drafts are verified as far as their chances of being kept are worth the rows that they add.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from statistics import median_low
from typing import NamedTuple

import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS

_ROW = 0.3
_DRAFT = 0.15  # what a row and the drafter are projected to add to a step on a Mac
_SAMPLES = 5
_PLAIN_INTERVAL = 24  # drafted steps between plain ones, whose cost moves with the context and the machine's load
_FORGETTING = 512  # plain steps in a row after which longer ones' timings no longer count
_MEMORY = 0.1  # the weight of the latest step in a running mean
_PROBING = 0.01  # the share of time that may go to finding out whether drafting has begun to pay
_LONGEST_PAUSE = 64
_DOUBT = np.diag([0.25, 2.0])  # about the slope and the offset of a source's confidences, before any outcome
_DRIFT = 0.002  # how much of that doubt returns with each outcome


class AcceptanceModel:
    """The chance that a draft is kept if all before it are, from the logit that its source gives.

    A confidence is trusted only as far as outcomes bear it out: the real logit is taken to be slope * confidence +
    offset, and a Kalman filter follows those two. It learns in a few outcomes at first, and goes on following the text
    after that.
    """

    def __init__(self) -> None:
        self._line = np.array([1.0, 0.0])
        self._doubt = _DOUBT

    def chance(self, confidence: float) -> float:
        slope, offset = self._line.tolist()
        return 0.5 + 0.5 * math.tanh((slope * _bounded(confidence) + offset) / 2)

    def learn(self, confidences: Sequence[float], right: int) -> None:
        """The first `right` of the drafts that were judged were right; the one after, if there was one, was wrong."""
        for place, confidence in enumerate(confidences[: right + 1]):
            chance = self.chance(confidence)
            x = np.array([_bounded(confidence), 1.0])
            spread = self._doubt @ x
            variance = max(chance * (1 - chance), 0.05)  # floored, so one surprise is not all
            gain = spread / (1 + variance * (x @ spread))
            self._line = self._line + gain * ((place < right) - chance)
            self._doubt = (1 - _DRIFT) * (self._doubt - variance * np.outer(gain, spread)) + _DRIFT * _DOUBT


def _bounded(confidence: float) -> float:
    return min(confidence, 6.0) if confidence > -6 else -6.0  # NaN too


class Costs:
    """Step times, as recent medians. What has not been timed lately is assumed to be cheap enough to try."""

    def __init__(self) -> None:
        self._plain = deque[float](maxlen=_SAMPLES)
        self._draft = deque[float](maxlen=_SAMPLES)
        self._verified = deque[tuple[int, float]](
            maxlen=_SAMPLES * MAX_DECODE_TOKENS
        )  # a count of drafts, and its cost
        self._warm: set[int] = set()
        self._since_plain = self._since_verified = 0
        self.steps = self._curve()

    @property
    def wants_plain(self) -> bool:
        """Whether to time a plain step now. The first few are soon repeated, as caches may have been cold."""
        return self._since_plain >= _PLAIN_INTERVAL * len(self._plain) / _SAMPLES

    @property
    def draft(self) -> float:
        return median_low(self._draft) if self._draft else _DRAFT

    def record_step(self, rows: int, seconds: float) -> None:
        self._since_plain = 0 if rows == 1 else self._since_plain + 1
        self._since_verified = self._since_verified + 1 if rows == 1 else 0
        if not (self._is_warm(rows) and seconds > 0):
            return
        if rows == 1:
            self._plain.append(seconds)
        elif self._plain:
            self._verified.append((rows - 1, max(1.0, seconds / median_low(self._plain))))
            self.steps = self._curve()
        if self._since_verified == _FORGETTING:
            self._verified.clear()
            self.steps = self._curve()

    def record_draft(self, seconds: float) -> None:
        if self._is_warm(0) and self._plain:
            self._draft.append(seconds / median_low(self._plain))

    def _curve(self) -> list[float]:
        """The cost of a step by its number of drafts. It is no straight line, as rows come to share experts."""
        counts = sorted({count for count, _ in self._verified})
        costs = [median_low(cost for n, cost in self._verified if n == count) for count in counts]
        drafts = np.arange(MAX_DECODE_TOKENS)
        untried = np.maximum(drafts - max(counts, default=0), 0)
        return (np.interp(drafts, [0, *counts], [1.0, *costs]) + _ROW * untried).tolist()

    def _is_warm(self, rows: int) -> bool:
        """The first pass at each row count compiles kernels, so its time says nothing."""
        warm = rows in self._warm
        self._warm.add(rows)
        return warm


class DraftPlan(NamedTuple):
    """A step that verifies some drafts: the tokens that it should bring, and its cost."""

    drafts: int
    tokens: float
    cost: float


class Policy:
    """The choice of when and how far to draft. An engine has one, so what it learns outlives a reply."""

    def __init__(self) -> None:
        self.costs = Costs()
        self.drafter = AcceptanceModel()
        self.lookup = AcceptanceModel()
        self._tokens = self._cost = 1.0  # running means over the drafter's plans, which vary less than their outcomes
        self._pause = self._waiting = 0.0

    @property
    def speed(self) -> float:
        """The tokens that a plain step's time brings lately: with the drafter, or without if that is more."""
        return max(1.0, self._tokens / self._cost)

    def wants_draft(self) -> bool:
        """Whether to run the drafter for this step. While it loses time, it is tried ever more rarely."""
        self._waiting -= 1
        return self._waiting < 0

    def plan(self, acceptance: AcceptanceModel, confidences: Sequence[float], others: int = 0) -> DraftPlan:
        """The number of drafts whose tokens most exceed those that their time would otherwise bring."""
        kept = accumulate(map(acceptance.chance, confidences), mul)
        steps = self.costs.steps[others:]
        costs = [1 + (cost - steps[0]) * self._time_value(others) for cost in steps]
        plans = map(DraftPlan, range(MAX_DECODE_TOKENS), accumulate(kept, initial=1.0), costs)
        speed = self.speed
        return max(plans, key=lambda plan: plan.tokens - speed * plan.cost)

    def drafted(self, plan: DraftPlan, others: int = 0) -> None:
        """Account for a step that verifies the drafter's guess."""
        cost = plan.cost + self.costs.draft * self._time_value(others)
        self._tokens += _MEMORY * (plan.tokens - self._tokens)
        self._cost += _MEMORY * (cost - self._cost)
        loss = min(cost - plan.tokens, self._cost - self._tokens)  # one promising block is enough to try another
        self._waiting = self._pause = max(0.0, min(2 * self._pause + 1, loss / _PROBING, _LONGEST_PAUSE))

    def _time_value(self, others: int) -> float:
        """The tokens that a plain step's time brings to a batch with this many other sequences, all of whom wait."""
        return (1 + others) / self.costs.steps[others]
