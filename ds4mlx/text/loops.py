"""Detection of a reply that repeats one passage over and over."""

from __future__ import annotations

import re

from ds4mlx.text.tokenizer import Tokenizer

MAX_PERIOD = 8192
"""The longest passage, in tokens, whose repetition is noticed."""

LOOP_TOKENS = {"prose": 2048, "code": 8192, "data": 32_768}
"""How many tokens of repetition make a loop. Data has no words: a blank board or map repeats for long, and ends."""

CHECK_INTERVAL = 64  # tokens
_MIN_REPEATS = 3
_WINDOW = max(*LOOP_TOKENS.values(), _MIN_REPEATS * MAX_PERIOD)
_LITERAL = re.compile(r""""[^"\n]{0,32}"|'\w*'|\b(?:null|nil|none|nan|true|false|0x\w+)\b""", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_]{2}")


class LoopDetector:
    """A detector of exact repetition in one part of a reply. Rows that differ anywhere, if only by a counter, pass."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens: list[int] = []
        self._recent = ""  # one character for each token, latest first, so that `str.find` does the searching

    def push(self, token: int) -> bool:
        """Add a token, and return True if the tokens so far are found to end in a loop."""
        self._tokens.append(token)
        if len(self._tokens) % CHECK_INTERVAL:
            return False
        latest = "".join(map(chr, reversed(self._tokens[-CHECK_INTERVAL:])))
        self._recent = (latest + self._recent)[:_WINDOW]
        return any(self._is_loop(period) for period in self._periods())

    def _periods(self) -> set[int]:
        """Candidates for a loop's period: how far back the latest 1, 2, 4 ... tokens last occurred."""
        lengths = (1 << bits for bits in range(MAX_PERIOD.bit_length()))
        return {self._recent.find(self._recent[:length], 1, 2 * length) for length in lengths} - {-1}

    def _is_loop(self, period: int) -> bool:
        return self._repeats(period, min(LOOP_TOKENS.values())) and self._repeats(period, self._limit(period))

    def _repeats(self, period: int, at_least: int) -> bool:
        """Whether the latest `at_least` tokens, or more for a long period, repeat with this period."""
        length = max(at_least, _MIN_REPEATS * period)
        return len(self._recent) >= length and self._recent.startswith(self._recent[period:length])

    def _limit(self, period: int) -> int:
        """The limit for the kind of text that is repeated."""
        # The passage may begin inside a literal. So it is read twice, from after a separator.
        passage = self._tokenizer.decode(self._tokens[-period:] * 2)
        if separators := [found.end() for found in re.finditer(r"[,\n]", passage)]:
            passage = passage[separators[0] : separators[-1]]
        if not _WORD.search(_LITERAL.sub("", passage)):
            return LOOP_TOKENS["data"]
        in_code_block = self._tokenizer.decode(self._tokens).count("```") % 2
        return LOOP_TOKENS["code" if in_code_block else "prose"]
