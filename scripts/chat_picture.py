"""Make the README's picture: hold a chat with the demo in a pseudo-terminal, and draw the screen as SVG.

python scripts/chat_picture.py docs/chat.svg
"""

import argparse
import sys
import tempfile
from html import escape
from itertools import groupby
from pathlib import Path

from pyte.screens import Char

from ds4mlx.cli.commands.chat.editor import HINT
from tests.support.pseudo_terminal import PseudoTerminal

QUESTIONS = ("What is ds4mlx?", "How do I get started?")
COLUMNS = 88
CELL = 8.4
ROW = 20
MARGIN = 20
TITLE_BAR = 40  # pixels
COLOURS = {
    "default": "#dfe3ea",
    "red": "#ef7d85",
    "green": "#9ccf86",
    "brown": "#e6c37f",
    "blue": "#74b3f5",
    "magenta": "#cf94ea",
    "cyan": "#63cddb",
}
FONTS = "ui-monospace, 'SF Mono', Menlo, Consolas, 'DejaVu Sans Mono', monospace"


def record() -> list[list[Char]]:
    command = [sys.executable, "-m", "ds4mlx", "chat", "--temperature", "0"]
    with tempfile.TemporaryDirectory() as home:
        env = {"XDG_CACHE_HOME": home, "XDG_DATA_HOME": home}
        with PseudoTerminal(command, columns=COLUMNS, lines=60, env=env) as terminal:
            terminal.wait_for(HINT)
            for question in QUESTIONS:
                terminal.type(f"{question}\r")
                terminal.wait_until(lambda asked=question: HINT in terminal.text().partition(f"> {asked}\n")[2])
            return terminal.rows()[: terminal.screen.cursor.y + 1]


def runs(row: list[Char], y: float) -> list[str]:
    """Each run of one style is placed and stretched to its cells, so that any font keeps the columns."""
    shapes = []
    x = 0
    for (colour, bold, italic, dim), cells in groupby(row, lambda cell: (cell.fg, cell.bold, cell.italics, cell.blink)):
        glyphs = [cell.data for cell in cells]
        if text := "".join(glyphs).rstrip():
            width = len(glyphs) - (len("".join(glyphs)) - len(text))
            style = ' font-weight="bold"' * bold + ' font-style="italic"' * italic + ' opacity=".55"' * dim
            place = f'x="{MARGIN + x * CELL:.1f}" y="{y}" textLength="{width * CELL:.1f}"'
            content = escape(text).replace(" ", "&#160;")
            shapes.append(f'<text {place} fill="{COLOURS[colour]}"{style}>{content}</text>')
        x += len(glyphs)
    return shapes


def picture(rows: list[list[Char]]) -> str:
    width = round(COLUMNS * CELL) + 2 * MARGIN
    height = TITLE_BAR + len(rows) * ROW + MARGIN + 6
    lights = enumerate(("#ff5f57", "#febc2e", "#28c840"))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="{FONTS}" font-size="14">',
        "<title>A chat with the ds4mlx demo model</title>",
        f'<rect width="{width}" height="{height}" rx="10" fill="#1b1e25"/>',
        *(f'<circle cx="{MARGIN + 4 + 20 * index}" cy="20" r="6" fill="{fill}"/>' for index, fill in lights),
        f'<text x="{width // 2}" y="25" text-anchor="middle" fill="#868c98">ds4mlx chat</text>',
        *(shape for index, row in enumerate(rows, 1) for shape in runs(row, TITLE_BAR + index * ROW)),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.parse_args().out.write_text(picture(record()), encoding="utf-8")
