"""The last rows of a terminal, redrawn in place, with finished rows scrolling away above them."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

UP = "\x1b[{}A"
CLEAR_ROW = "\x1b[2K"
CLEAR_BELOW = "\x1b[J"
NO_WRAP = "\x1b[?7l"
WRAP = "\x1b[?7h"


class Region:
    """Each frame is one write that touches only the rows that changed, so nothing flickers.

    The region is always shorter than the screen: the cursor cannot go back to a row that has scrolled off. Between
    frames the cursor rests at its top, the one place that is still known after a resize has folded its rows.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._shown: list[str] = []
        self._width = console.width

    def draw(self, changing: Sequence[Text] = (), *, finished: Sequence[Text] = ()) -> None:
        """Add `finished` to the scrollback for good, and show the end of `changing` until the next frame."""
        width, height = self._console.size
        rows = [self._ansi(row[:width]) for row in changing[-max(height - 2, 1) :]]
        resized = width != self._width
        kept = 0
        while not (finished or resized) and kept < min(len(rows), len(self._shown)) and rows[kept] == self._shown[kept]:
            kept += 1
        if not (finished or rows[kept:] or self._shown[kept:]):
            return
        frame = ["\r", CLEAR_BELOW if resized else "\n" * kept]
        for row in finished:
            # The terminal folds a long row itself, so that it is copied as one line. It may cover several stale ones.
            frame += CLEAR_ROW if row.cell_len <= width else CLEAR_BELOW, self._ansi(row), "\n"
        # Terminals disagree about the width of some emoji, and a row that wrapped would upset the count.
        frame += NO_WRAP, *(f"{CLEAR_ROW}{row}\n" for row in rows[kept:]), WRAP, CLEAR_BELOW
        frame.append(UP.format(len(rows)) if rows else "")
        self._shown = rows
        self._width = width
        self._console.file.write("".join(frame))
        self._console.file.flush()

    def _ansi(self, row: Text) -> str:
        with self._console.capture() as capture:
            self._console.print(row, end="", soft_wrap=True)
        return capture.get()
