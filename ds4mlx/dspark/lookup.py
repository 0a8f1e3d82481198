"""Drafts from the context itself: where the last few tokens occurred before, what followed them may follow again."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

MATCH = 6
"""Tokens that must repeat. Shorter matches are mostly stock phrases, whose continuations differ."""

_WIDTH = array("I").itemsize


class Lookup:
    """It searches the ids as bytes: no index to build or hold, and well under a millisecond for 100,000 tokens."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._text = bytearray(array("I", tokens))

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += array("I", tokens)

    def propose(self, most: int) -> list[int]:
        """Up to `most` tokens that followed the latest earlier occurrence of the last MATCH."""
        text, size = self._text, MATCH * _WIDTH
        found = text.rfind(text[-size:], 0, len(text) - _WIDTH)
        while found > 0 and found % _WIDTH:  # the same bytes, but across tokens
            found = text.rfind(text[-size:], 0, found + size - 1)
        return array("I", text[found + size : found + size + most * _WIDTH]).tolist() if found >= 0 else []
