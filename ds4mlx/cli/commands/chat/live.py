"""A reply drawn in a terminal while it is generated."""

import io
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stderr, suppress

from rich.console import Console
from rich.text import Text

from ds4mlx import outputs
from ds4mlx.cli.commands.chat.markdown import Markdown
from ds4mlx.cli.ui.region import Region
from ds4mlx.cli.ui.status import PrefillBar
from ds4mlx.outputs import Event, Progress

FRAME_SECONDS = 0.06
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
GUTTER = "┊ "


class LiveReply(AbstractContextManager["LiveReply"]):
    """`show` only queues. A thread draws, mostly while the generating one waits for the GPU.

    So drawing costs a frame at a time and not a token at a time, and Ctrl-C never lands in the middle of a frame.
    """

    def __init__(self, console: Console, status: Callable[[], str], *, reasoning: bool) -> None:
        self._console = console
        self._status = status
        self._shows_reasoning = reasoning
        self._region = Region(console)
        self._queue: deque[Event] = deque()
        self._notices = _Notices()
        self._redirection = redirect_stderr(self._notices)
        self._ended = threading.Event()
        self._painter = threading.Thread(target=self._run, daemon=True)
        self._start = time.monotonic()
        self._bar: PrefillBar | None = None
        self._markdown: Markdown | None = None
        self._thinking = False

    def show(self, event: Event) -> None:
        self._queue.append(event)

    def __enter__(self) -> "LiveReply":
        self._redirection.__enter__()
        self._painter.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._redirection.__exit__(None, None, None)
        self._ended.set()
        self._painter.join()

    def _run(self) -> None:
        with suppress(OSError):  # the window has closed, and SIGHUP ends the reply
            self._console.show_cursor(False)
            try:
                self._paint()
            finally:
                self._console.show_cursor(True)

    def _paint(self) -> None:
        while not self._ended.wait(FRAME_SECONDS):
            finished = self._drain()
            preview = self._dressed(self._markdown.preview()) if self._markdown else []
            self._region.draw([*preview, *([Text()] if self._markdown else []), self._footer()], finished=finished)
        self._region.draw(finished=self._drain() + self._end_part())

    def _drain(self) -> list[Text]:
        rows = []
        for _ in range(len(self._queue)):
            event = self._queue.popleft()
            if isinstance(event, Progress):
                self._bar = self._bar or PrefillBar(event)
                self._bar.update(event)
            elif isinstance(event, outputs.Reasoning | outputs.Text):
                thinking = isinstance(event, outputs.Reasoning)
                if self._markdown is None or thinking != self._thinking:
                    rows += self._end_part()
                    self._thinking = thinking
                    self._markdown = Markdown(self._console, margin=len(GUTTER) if thinking else 0)
                if self._shows_reasoning or not thinking:
                    rows += self._dressed(self._markdown.feed(event.text))
        while self._notices.lines:
            rows.append(Text(self._notices.lines.popleft(), "yellow"))
        return rows

    def _end_part(self) -> list[Text]:
        """The rest of the reasoning or of the answer, and a blank row."""
        if self._markdown is None:
            return []
        if self._thinking and not self._shows_reasoning:
            return [Text(f"{GUTTER}Reasoning hidden", "dim"), Text()]
        return [*self._dressed(self._markdown.close()), Text()]

    def _dressed(self, rows: list[Text]) -> list[Text]:
        return [Text(GUTTER + row.plain, "dim") for row in rows] if self._thinking else rows

    def _footer(self) -> Text:
        frame = int((time.monotonic() - self._start) * 10)
        spinner = Text.styled(SPINNER[frame % len(SPINNER)] + " ", "cyan")
        if self._markdown is None:
            return spinner + (self._bar.row() if self._bar else Text("Reading", "dim"))
        activity = "Thinking (Tab answers now)" if self._thinking else "Writing"
        return spinner + Text(f"{activity} · {self._status()}", "dim")


class _Notices(io.StringIO):
    """Stands in for standard error, where a line written past the painter would be drawn over."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque()

    def write(self, text: str) -> int:
        self.lines.extend(line for line in text.splitlines() if line)
        return len(text)
