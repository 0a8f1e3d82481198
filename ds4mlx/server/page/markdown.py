"""A reply's Markdown as HTML. Tags in it stay text, and an image becomes a link."""

from collections.abc import Sequence
from contextlib import suppress
from html import escape
from io import StringIO
from typing import Any

import pygments
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from ds4mlx.errors import InputError
from ds4mlx.text.markdown import inline_parser

MAX_CHARACTERS = 1_000_000

_MAX_HIGHLIGHTED = 50_000  # characters of one code block; lexing holds the GIL, which the engine needs
_LINK_SCHEMES = "http://", "https://", "mailto:"


def render(text: str, is_whole: bool) -> dict[str, str]:
    """The HTML of a reply's `settled` blocks, which more text cannot change, and of its `open` ones.

    `rest` is the source of the open blocks. A page sends only that again, with the text that has come since.
    """
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"Only up to {MAX_CHARACTERS:,} characters are read as Markdown.")
    lines = StringIO(text, newline="").readlines()
    tokens = _PARSER.parse(text)
    index, line = (len(tokens), len(lines)) if is_whole else _last_block(tokens, lines)
    return {"settled": _html(tokens[:index]), "open": _html(tokens[index:]), "rest": "".join(lines[line:])}


def _html(tokens: list[Token]) -> str:
    return _PARSER.renderer.render(tokens, _PARSER.options, {})


def _last_block(tokens: list[Token], lines: list[str]) -> tuple[int, int]:
    """The token and the line that start the last block whose first line has ended.

    Until then it may yet join the block before, as a "2" does that becomes an item of a list.
    """
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.map and not token.level]
    return max(((index, line) for index, line in starts if lines[line].endswith("\n")), default=(0, 0))


def _fence(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    code = tokens[index].content
    language = next(iter(tokens[index].info.split()), "")
    html = escape(code)
    if len(code) <= _MAX_HIGHLIGHTED:
        with suppress(ClassNotFound):
            html = pygments.highlight(code, get_lexer_by_name(language, stripnl=False), HtmlFormatter(nowrap=True))
    return f'<pre data-language="{escape(language)}"><code>{html}</code></pre>\n'


def _cell(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """A table cell's opening tag, aligned by a class, since the page's policy forbids inline styles."""
    alignment = str(tokens[index].attrs.get("style", "")).removeprefix("text-align:")
    return f'<{tokens[index].tag} class="{alignment}">'


def _parser() -> MarkdownIt:
    parser = inline_parser().enable(["blockquote", "fence", "heading", "hr", "list", "table", "newline", "autolink"])
    parser.options.update(breaks=True, maxNesting=40)
    parser.validateLink = lambda url: url.lower().startswith(_LINK_SCHEMES)  # type: ignore[method-assign]
    for kind, rule in ("fence", _fence), ("th_open", _cell), ("td_open", _cell):
        parser.add_render_rule(kind, rule)
    return parser


_PARSER = _parser()
