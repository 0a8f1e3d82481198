"""Markdown as a model means it, for the terminal and the page."""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

LITERAL_MARKS = re.compile(r"_+|(?<=[A-Za-z0-9)\]])\*+(?=[A-Za-z0-9(\[])|(?<=/)\*+(?=[/.])")
"""What Markdown would take for emphasis, and a model means as written: `__init__.py`, `2*3*4`, `a/*/b/*.py`."""


def inline_parser() -> MarkdownIt:
    """A parser of emphasis, code spans and links. <tags>, &entities; and the backslashes of TeX and of paths stay."""
    parser = MarkdownIt("zero").enable(["emphasis", "strikethrough", "backticks", "link"])
    parser.inline.ruler.before("emphasis", "literal_marks", _literal_marks)
    parser.inline.ruler.at("emphasis", _emphasis_marks)
    return parser


def _literal_marks(state: StateInline, silent: bool) -> bool:
    """A rule for markdown-it that takes `LITERAL_MARKS` as text."""
    if not (marks := LITERAL_MARKS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += marks[0]
    state.pos = marks.end()
    return True


def _emphasis_marks(state: StateInline, silent: bool) -> bool:
    """markdown-it's rule for emphasis, relaxed for Chinese and Japanese.

    CommonMark wants a space between punctuation inside the marks and a letter outside them. Those scripts have none.
    """
    start = state.pos
    if not emphasis.tokenize(state, silent):
        return False
    before = state.src[start - 1 : start] or " "
    after = state.src[state.pos : state.pos + 1] or " "
    if any(unicodedata.east_asian_width(character) in ("W", "F") for character in before + after):
        for mark in state.delimiters[start - state.pos :]:
            mark.open = not after.isspace()
            mark.close = not before.isspace()
    return True
