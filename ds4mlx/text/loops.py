"""Detection of a reply that has fallen into a loop."""

from __future__ import annotations

import numpy as np

MAX_PERIOD = 2048
"""The longest passage, in tokens, whose repetition is noticed."""

LOOP_TOKENS = {"reasoning": 1024, "text": 2048, "data": 8192}
"""How many tokens of repetition make a loop. Data (calls, JSON and code blocks) may well hold many equal rows."""

_MIN_REPEATS = 4


class LoopDetector:
    """A detector of exact repetition. Rows that differ anywhere, if only by a counter, never count as a loop."""

    def __init__(self) -> None:
        self._periods = np.arange(1, MAX_PERIOD + 1)
        self._recent = np.full(MAX_PERIOD, -1)  # the latest token first
        self._matched = np.zeros(MAX_PERIOD, int)  # for each period, the run of tokens that equal the one a period ago

    def push(self, token: int) -> int:
        """How many of the latest tokens are one passage, over and over."""
        self._matched += 1
        self._matched *= self._recent == token
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        lengths = self._matched + self._periods
        return int(lengths.max(where=lengths >= _MIN_REPEATS * self._periods, initial=0))
