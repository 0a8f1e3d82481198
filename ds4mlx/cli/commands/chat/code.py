"""Syntax colours for a code block that arrives a line at a time."""

from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Generic, String, _TokenType
from pygments.util import ClassNotFound
from rich.syntax import ANSI_LIGHT, ANSISyntaxTheme
from rich.text import Text

# Only the terminal's own colours, which its theme has made readable on its background, light or dark.
_THEME = ANSISyntaxTheme(ANSI_LIGHT)

MEMORY = 4000
"""Characters. A lexer cannot resume, so it reads the earlier lines again; past this many, they are forgotten."""


class Highlighter:
    """The lexer of one code block, with the lines that it has seen."""

    def __init__(self, language: str) -> None:
        try:
            self._lexer = get_lexer_by_name(language)
        except ClassNotFound:
            self._lexer = TextLexer()
        self._earlier = ""

    def peek(self, line: str) -> Text:
        """A line that may still grow."""
        return self._colour(line)[0]

    def add(self, line: str) -> Text:
        row, last = self._colour(line)
        self._earlier += line + "\n"
        if len(self._earlier) > (4 * MEMORY if last in String or last in Comment else MEMORY):
            self._earlier = ""
        return row

    def _colour(self, line: str) -> tuple[Text, _TokenType]:
        """The line in colour, and the kind of token that its end lies in."""
        row = Text(line)
        end = -len(self._earlier)
        kind = Generic
        for _, kind, token in self._lexer.get_tokens_unprocessed(f"{self._earlier}{line}\n"):
            end += len(token)
            if end > 0:
                row.stylize(_THEME.get_style_for_token(kind), max(end - len(token), 0), end)
        return row, kind
