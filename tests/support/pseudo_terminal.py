"""A program in a real pseudo-terminal, and the screen that a person would see. For the chat's tests and its picture."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import pexpect
import pyte
from pyte.screens import Char

UNSET = ("NO_COLOR", "FORCE_COLOR", "COLORTERM", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "COLUMNS", "LINES")


class Screen(pyte.Screen):
    """Adds a scrollback, and dim text, which pyte lacks and is kept as `blink`."""

    def __init__(self, columns: int, lines: int, answer: Callable[[str], object]) -> None:
        super().__init__(columns, lines)
        self.scrollback: list[list[Char]] = []
        self.write_process_input = answer  # programs ask where the cursor is

    def index(self) -> None:
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()

    def select_graphic_rendition(self, *codes: int) -> None:
        super().select_graphic_rendition(*(codes if {38, 48} & set(codes) else (5 if c == 2 else c for c in codes)))

    def fold(self, columns: int) -> None:
        """Change the width as a Mac's terminals do: a row that is too long becomes several, and the cursor follows."""
        rows: list[list[Char]] = []
        cursor_y = self.cursor.y
        for y in range(self.lines):
            cells = self.row(y)[: len(self.display[y].rstrip())]
            if y == cursor_y:
                self.cursor.y = len(rows)
            rows += [cells[start : start + columns] for start in range(0, len(cells) or 1, columns)]
        self.buffer.clear()
        for y, cells in enumerate(rows[: self.lines]):
            self.buffer[y].update(enumerate(cells))
        self.columns = columns

    def row(self, y: int) -> list[Char]:
        return [self.buffer[y][x] for x in range(self.columns)]


class PseudoTerminal(AbstractContextManager["PseudoTerminal"]):
    def __init__(
        self, command: Sequence[str], *, columns: int = 80, lines: int = 24, env: Mapping[str, str] | None = None
    ) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in UNSET}
        env = {**inherited, "TERM": "xterm-256color", "PYTHONUTF8": "1", **(env or {})}
        self.child = pexpect.spawn(command[0], list(command[1:]), env=env, dimensions=(lines, columns))
        self.child.delaybeforesend = None
        self.screen = Screen(columns, lines, self.child.send)
        self.output = b""
        self._stream = pyte.ByteStream(self.screen)

    def __exit__(self, *exception: object) -> None:
        self.child.close(force=True)

    def rows(self) -> list[list[Char]]:
        """The scrollback, then the screen."""
        return [*self.screen.scrollback, *map(self.screen.row, range(self.screen.lines))]

    def lines(self) -> list[str]:
        return ["".join(cell.data for cell in row).rstrip() for row in self.rows()]

    def text(self) -> str:
        return "\n".join(self.lines()).rstrip()

    def type(self, keys: str) -> None:
        data = keys.encode()
        for start in range(0, len(data), 256):  # a Mac's terminal buffers are small, and neither side may block
            self.child.send(data[start : start + 256])
            self._read(0.001)

    def resize(self, columns: int) -> None:
        self.screen.fold(columns)
        self.child.setwinsize(self.screen.lines, columns)

    def paste(self, text: str) -> None:
        self.type("\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~")

    def wait_for(self, text: str, times: int = 1) -> None:
        self.wait_until(lambda: self.text().count(text) >= times)

    def wait_until(self, condition: Callable[[], object], seconds: float = 15) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.child.eof() or time.monotonic() > deadline:
                raise TimeoutError(f"The screen never showed what was expected:\n{self.text()}")
            self._read(1)

    def exit_status(self) -> int:
        self.wait_until(self.child.eof)
        return self.child.wait()

    def _read(self, seconds: float) -> None:
        try:
            data = self.child.read_nonblocking(1 << 16, seconds)
        except (pexpect.TIMEOUT, pexpect.EOF):
            return
        self.output += data
        self._stream.feed(data)
