import random
import re

import pytest
from rich.console import Console

from ds4mlx.cli.commands.chat.markdown import LEXER_MEMORY, LONGEST_LINE, Highlighter, Markdown

CONSOLE = Console(width=40)
DOCUMENT = """

# A **title**


Some *words*, `code`, a [link](https://example.org) and enough besides to wrap.

1. first
   - inner, and long enough that it must hang
   ```python
   if x:
       y = "**"

   ```
> quoted
---
| name | n |
|---|--:|
| **a** | 1 |
| b \\| c | 22 |

你好。世界。👋
"""


def render(*pieces):
    markdown, rows = Markdown(CONSOLE), []
    for piece in pieces:
        rows += markdown.feed(piece)
        markdown.preview()
    return rows + markdown.close()


def lines(text):
    return [row.plain.rstrip() for row in render(text)]


def style_of(row, word):
    return str(row.get_style_at_offset(CONSOLE, row.plain.index(word)))


def test_a_document():
    assert lines(DOCUMENT) == [
        "A title",
        "",
        "Some words, code, a link",
        "(https://example.org) and enough besides",
        "to wrap.",
        "",
        "1. first",
        "   • inner, and long enough that it must",
        "     hang",
        "── python " + "─" * 30,
        "if x:",
        '    y = "**"',
        "",
        "─" * 40,
        "│ quoted",
        "─" * 40,
        "name     n",
        "──────────",
        "a        1",
        "b | c   22",
        "",
        "你好。世界。👋",
    ]


def test_styles():
    (row,) = render("plain **strong *both*** `code`")
    assert [style_of(row, word) for word in ("plain", "strong", "both", "code")] == [
        "none",
        "bold",
        "bold italic",
        "cyan",
    ]


@pytest.mark.parametrize("seed", range(8))
def test_any_split_of_any_text_gives_the_same_rows(seed):
    rng = random.Random(seed)
    marks = ["```", "~~~", "\n", "\n", "\n\n", "|", "|-|", "*", "**", "# ", "> ", "- ", "1. ", " ", "\t", "[a](", ")"]
    text = DOCUMENT + "".join(rng.choices([*marks, "`", "word", "界", "\r", "\x1b", "\u2028", "~~"], k=300))
    cuts = sorted(rng.sample(range(len(text)), 150))
    assert render(*(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))) == render(text)


@pytest.mark.parametrize(
    "text", ["[bold]a[/bold] :smile:", "<div>&amp;</div>", r"\(x^2\) in C:\_dir", "2 * 3 * 4 a_b_c", "| no table"]
)
def test_what_is_not_markdown_stays_as_written(text):
    assert lines(text) == [text]


@pytest.mark.parametrize(
    "text", ["a bare __init__.py", "_private_ names", "2*3*4", "a[0]*b**(c*d)", "a/*/b/*/c/**/*.py"]
)
def test_names_sums_and_patterns_keep_their_marks(text):
    assert lines(text) == [text]
    assert lines(f"**{text} too**") == [f"{text} too"]


@pytest.mark.parametrize(("columns", "width"), [(30, 80), (30, 30), (6, 30), (6, 27), (2, 8)])
def test_a_table_of_any_width_loses_no_digit(columns, width):
    numbers = [str(number) for number in range(10, 10 + columns)]
    markdown = Markdown(Console(width=width))
    markdown.feed(f"|{'h|' * columns}\n|{'-|' * columns}\n|{'|'.join(numbers)}|\n")
    rows = [row.plain for row in markdown.close()]
    assert re.findall(r"\d+", " ".join(rows)) == numbers and max(map(len, rows)) <= width


def test_a_longer_fence_holds_a_shorter_one_and_an_open_one_is_closed():
    assert lines("````\n```\n# kept\n```")[1:] == ["```", "# kept", "```", "─" * 40]


def test_a_line_is_previewed_and_then_final():
    markdown = Markdown(CONSOLE)
    assert markdown.feed("so **far**") == []
    assert [row.plain for row in markdown.preview()] == ["so far"]
    assert [row.plain for row in markdown.feed("\n")] == ["so far"]
    assert markdown.preview() == []


def test_an_endless_line_is_not_kept_whole():
    markdown = Markdown(CONSOLE)
    rows = [row for _ in range(30) for row in markdown.feed("word " * 100)]
    assert sum(len(row) for row in markdown.preview()) <= LONGEST_LINE
    assert " ".join(row.plain for row in rows + markdown.close()).split() == ["word"] * 3000


def test_colours_carry_across_lines_and_past_the_lexers_memory():
    code = Highlighter("python")
    for line in ['"""A text', *["x" * 500] * (LEXER_MEMORY // 500 + 1)]:
        code.add(line)
    assert style_of(code.add('def not_code"""'), "def") == "yellow"
    assert style_of(code.add("def code(): pass"), "def") == "blue"


@pytest.mark.parametrize(
    ("line", "bold"),
    [
        ("**提示\uff1a**先保存文件。", ["提示\uff1a"]),
        ("请点击**“继续”**按钮。", ["“继续”"]),
        ("**要点。**次に**(注)**です", ["要点。", "(注)"]),
    ],
)
def test_bold_beside_chinese_and_japanese_punctuation(line, bold):
    markdown = Markdown(CONSOLE)
    (row,) = markdown.feed(line) + markdown.close()
    assert row.plain == line.replace("**", "")
    assert [row.plain[span.start : span.end] for span in row.spans if span.style == "bold"] == bold
