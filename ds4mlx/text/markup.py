"""A strict check of tool-call markup (DSML).

deepseek-recipe turns any markup into a call: it closes a call that was cut off, lets a value swallow the next tag, and
copies JSON unread. A tool must not be run on such a guess.
"""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import NoReturn

from ds4mlx.text.tokenizer import Tokenizer

_MARK = "\ud800"  # stands for the DSML token; no decoded text holds a surrogate
_TAG = re.compile(rf"<(/?){_MARK} ?([^<>\n]*)>")
_INVOKE = re.compile(r'invoke name="[^"]+"\s*')
_PARAMETER = re.compile(r'parameter name="([^"]+)" string="(true|false)"\s*')
# One letter for each tag, capitals closing: a wrapper of calls, an invoke, a parameter. The wrapper may be missing.
_GRAMMAR = re.compile(r"c?(i(pP)*I)+C?")


class Markup:
    """The tags in a reply's tokens."""

    def __init__(self, tokenizer: Tokenizer, tokens: Sequence[int]) -> None:
        runs = groupby(tokens, tokenizer.dsml_id.__eq__)
        text = "".join(_MARK * len(list(run)) if marks else tokenizer.decode(run) for marks, run in runs)
        self.present = f"<{_MARK}" in text
        pieces = _TAG.split(text)
        self._tags = list(zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True))  # slash, tag, the text after it
        self._shape = "".join(_letter(slash, tag) for slash, tag, _ in self._tags)
        self.calls = self._shape.count("i")
        self.closed = self._shape.endswith("C")

    def is_sound(self) -> bool:
        """Whether every call is whole, with each parameter named once and each value of its stated kind."""
        if not _GRAMMAR.fullmatch(self._shape):
            return False
        names: set[str] = set()
        for letter, (_, tag, after) in zip(self._shape, self._tags, strict=True):
            if parameter := letter == "p" and _PARAMETER.fullmatch(tag):
                name, is_string = parameter.groups()
                if name in names or not (is_string == "true" or is_json(after)):
                    return False
                names.add(name)
            elif letter in "iP" and after.strip():  # an argument outside any parameter would be lost
                return False
            elif letter == "I":
                names.clear()
            if f"<{_MARK}" in after or f"</{_MARK}" in after:  # a tag that never ended
                return False
        return True


def _letter(slash: str, tag: str) -> str:
    if slash:
        return {"calls": "C", "tool_calls": "C", "invoke": "I", "parameter": "P"}.get(tag, "?")
    if tag in ("calls", "tool_calls"):
        return "c"
    return "i" if _INVOKE.fullmatch(tag) else "p" if _PARAMETER.fullmatch(tag) else "?"


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
