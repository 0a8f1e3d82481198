"""Markdown that arrives in pieces, turned into terminal rows.

A renderer of whole documents would have to draw the reply again for each token. Here a line's look depends only on
the lines before it, so it is drawn once, when it ends. Only a table waits, for its columns' widths.
"""

import re
from itertools import zip_longest

from markdown_it import MarkdownIt
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Generic, String, _TokenType
from pygments.util import ClassNotFound
from rich.cells import cell_len
from rich.console import Console
from rich.syntax import ANSI_LIGHT, ANSISyntaxTheme
from rich.text import Text

from ds4mlx.cli.ui.display import table
from ds4mlx.cli.ui.wording import printable
from ds4mlx.text.markdown import inline_parser

FENCE = re.compile(r"(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)")
HEADING = re.compile(r" {0,3}(#{1,6})\s+(.*)")
RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,}\s*")
MARGIN = re.compile(r"((?: {0,3}> ?)*)(\s*)(?:([-*+]|\d{1,9}[.)]) +)?(.*)")  # quote marks, indent, list marker
TABLE_RULE = re.compile(r"[\s|:]*-[\s|:-]*")
CELL_EDGE = re.compile(r"(?<!\\)\|")
SPANS = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}

LONGEST_LINE = 4000
"""Characters. The unfinished line is drawn again in every frame, so an endless one is broken."""
TABLE_PREVIEW = 20
"""Rows of an unfinished table that are shown."""
NARROWEST_COLUMN = 12
"""Cells. A table that would have to fold words shorter than this is shown as a list instead."""
COLUMN_GAP = 3

# Only the terminal's own colours, which its theme has made readable on its background, light or dark.
_THEME = ANSISyntaxTheme(ANSI_LIGHT)

LEXER_MEMORY = 4000
"""Characters. A lexer cannot resume, so it reads the earlier lines again; past this many, they are forgotten."""


class Highlighter:
    """Syntax colours for one code block, which arrives a line at a time."""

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
        if len(self._earlier) > (4 * LEXER_MEMORY if last in String or last in Comment else LEXER_MEMORY):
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


class Markdown:
    """`feed` and `close` return rows that are final. `preview` gives what lies beyond them so far."""

    def __init__(self, console: Console, margin: int = 0) -> None:
        self._console = console
        self._margin = margin
        self._inline = inline_parser()
        self._line = ""
        self._fence = self._fence_indent = ""
        self._code: Highlighter | None = None
        self._table: list[str] = []
        self._table_preview: list[Text] | None = None
        self._begun = self._gap = False

    def feed(self, text: str) -> list[Text]:
        rows = []
        for index, line in enumerate((self._line + printable(text)).split("\n")):
            if index:
                rows += self._end_line()
            start = 0
            while len(line) - start > LONGEST_LINE:
                cut = line.rfind(" ", start, start + LONGEST_LINE) + 1 or start + LONGEST_LINE
                self._line = line[start:cut]
                start = cut
                rows += self._end_line()
            self._line = line[start:]
        return rows

    def close(self) -> list[Text]:
        rows = self._end_line() if self._line else []
        return rows + ([self._edge("")] if self._code else self._end_table())

    def preview(self) -> list[Text]:
        if self._code:
            return list(self._code.peek(self._code_line()).wrap(self._console, self._width, overflow="fold"))
        if self._table:
            if self._table_preview is None:
                self._table_preview = self._table_rows(self._table[:2] + self._table[2:][-TABLE_PREVIEW:])
            rows = self._table_preview
        else:
            rows = self._prose(self._line) if self._line.strip(" `|#*-") else []  # bare marks could become anything
        return [Text(), *rows] if rows and self._gap else rows

    @property
    def _width(self) -> int:
        return max(self._console.width - self._margin, 8)

    def _end_line(self) -> list[Text]:
        line = self._line
        code_line = self._code_line()
        self._line = ""
        if self._code:
            if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
                self._code = None
                return [self._edge("")]
            return [self._code.add(code_line)]
        if line.lstrip().startswith("|"):
            self._table.append(line)
            self._table_preview = None
            return []
        rows = self._end_table()
        if not line.strip():
            self._gap = self._begun
            return rows
        if fence := FENCE.match(line):
            self._fence_indent, self._fence, language = fence.groups()
            self._code = Highlighter(language)
            return rows + self._after_gap([self._edge(line[fence.start(3) :].strip())])
        return rows + self._after_gap(self._prose(line))

    def _after_gap(self, rows: list[Text]) -> list[Text]:
        """Blank lines count only between blocks, and only once."""
        gap = self._gap
        self._gap = False
        self._begun = True
        return [Text(), *rows] if gap else rows

    def _code_line(self) -> str:
        """Code starts at the screen's edge, even inside a list, so that it can be copied."""
        return self._line.removeprefix(self._fence_indent).expandtabs(4)

    def _edge(self, label: str) -> Text:
        return Text((f"── {label} " if label else "").ljust(min(self._width, 40), "─"), "dim")

    def _prose(self, line: str) -> list[Text]:
        if RULE.fullmatch(line):
            return [Text("─" * self._width, "dim")]
        if heading := HEADING.fullmatch(line):
            return self._wrapped(self._styled(heading[2], "bold cyan" if len(heading[1]) < 3 else "bold"))
        parts = MARGIN.fullmatch(line.expandtabs(4))
        assert parts
        quotes, indent, marker, text = parts.groups("")
        margin = Text.assemble(("│ " * quotes.count(">"), "dim"), indent)
        if marker:
            marker = f"{marker} " if marker[0].isdigit() else "• "
        first = margin + Text.styled(marker, "cyan")
        others = margin + " " * len(marker)
        rows = self._wrapped(self._styled(text), first.cell_len)
        return [(others if index else first) + row for index, row in enumerate(rows)]

    def _wrapped(self, text: Text, indent: int = 0) -> list[Text]:
        rows = text.wrap(self._console, max(self._width - indent, 8), overflow="fold")
        for row in rows:
            row.rstrip()
        return list(rows)

    def _styled(self, source: str, style: str = "") -> Text:
        text = Text()
        styles = [style]
        target = ""
        for token in self._inline.parseInline(source)[0].children or []:
            if token.nesting > 0:
                styles.append(SPANS[token.type.removesuffix("_open")])
                target = str(token.attrs.get("href", target))
            elif token.nesting < 0:
                styles.pop()
                if token.type == "link_close" and not text.plain.endswith(target):
                    text.append(f" ({target})", "dim")
            else:
                text.append(token.content, " ".join([*styles, "cyan" if token.type == "code_inline" else ""]).strip())
        return text

    def _end_table(self) -> list[Text]:
        lines = self._table
        self._table = []
        return self._after_gap(self._table_rows(lines)) if lines else []

    def _table_rows(self, lines: list[str]) -> list[Text]:
        if len(lines) < 2 or not TABLE_RULE.fullmatch(lines[1]):
            return [row for line in lines for row in self._prose(line)]
        head, rule, *body = (
            [cell.strip().replace("\\|", "|") for cell in CELL_EDGE.split(line.strip()[1:].removesuffix("|"))]
            for line in lines
        )
        right = [index for index, cell in enumerate(rule) if cell.endswith(":") and not cell.startswith(":")]
        names = [self._styled(cell).plain for cell in head]
        cells = [[self._styled(cell) for cell in row] for row in body]
        columns = zip_longest(names, *([cell.plain for cell in row] for row in cells), fillvalue="")
        if sum(_least_width(column) + COLUMN_GAP for column in columns) - COLUMN_GAP > self._width:
            return self._listed(names, cells)
        grid = table(names, cells, right=right)
        rows = self._console.render_lines(grid, self._console.options.update_width(self._width), pad=False)
        return [Text.assemble(*((piece.text, piece.style or "") for piece in row)) for row in rows]

    def _listed(self, names: list[str], cells: list[list[Text]]) -> list[Text]:
        """A table that is too wide, as a paragraph for each of its rows."""
        rows: list[Text] = []
        for row in cells or [[]]:
            pairs = zip_longest(names, row, fillvalue="")
            fields = (Text.assemble((f"{name}: " if name else "", "bold"), cell) for name, cell in pairs)
            rows += Text(), *self._wrapped(Text(" · ").join(fields))
        return rows[1:]


def _least_width(column: tuple[str, ...]) -> int:
    return min(max((cell_len(word) for cell in column for word in cell.split()), default=1), NARROWEST_COLUMN)


def code_blocks(text: str) -> list[str]:
    """The contents of the fenced blocks in a reply, with their tabs."""
    return [token.content for token in MarkdownIt().parse(text) if token.type == "fence"]
