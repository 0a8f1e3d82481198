"""Drafts from the context itself: where the last few tokens occurred before, what followed them may follow again."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable
from itertools import takewhile

import numpy as np

SHORTEST = 4
LONGEST = 32
"""Tokens that must repeat, and that are compared at most."""

_EVEN = 4  # the length of match that is first thought to go on half of the time
_PLACES = 4096  # only the latest are compared, which bounds the time on text that is all repetition


class Lookup:
    """It scans the ids, so there is no index to build for a long prompt."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._text = array("i", tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        self._text.extend(tokens)

    def propose(self, count: int) -> tuple[list[int], list[float]]:
        """The `count` tokens after the longest earlier match, the latest of equals, or none; and a logit for each.

        Short matches are mostly stock phrases and long ones copies, so the logit grows with the length matched.
        """
        text = np.frombuffer(self._text, np.intc)
        if len(text) <= SHORTEST:
            return [], []
        length = 2
        places = np.flatnonzero((text[:-2] == text[-2]) & (text[1:-1] == text[-1]))[-_PLACES:] + length
        while len(places) and length < min(LONGEST, len(text) - 1):
            longer = places[(places > length) & (text[places - length - 1] == text[-length - 1])]
            if not len(longer):
                break
            places = longer
            length = length + 1
        if length < SHORTEST:
            return [], []
        tokens = np.resize(text[places[-1] :][:count], count)  # a match that runs into the end goes round again
        copied = list(takewhile(lambda token: token >= 0, tokens.tolist()))  # an image's positions are no tokens
        return copied, [math.log2((length + i) / _EVEN) for i in range(len(copied))]
