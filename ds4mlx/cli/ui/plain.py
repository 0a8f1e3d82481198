"""A reply as plain text: the answer on standard output, and everything else on standard error."""

import json
import sys
import time
from contextlib import AbstractContextManager
from dataclasses import asdict

from ds4mlx.cli.ui.display import console
from ds4mlx.cli.ui.region import Region
from ds4mlx.cli.ui.status import PrefillBar
from ds4mlx.cli.ui.wording import printable
from ds4mlx.outputs import Event, Progress, Reasoning, Text, ToolCall

RELAY_SECONDS = 0.3
"""mlx.launch passes on the two streams ten times a second, standard output first, whichever was written first."""


class PlainReply(AbstractContextManager["PlainReply"]):
    """Writes events as they come, and leaves both streams at the start of a line. mlx.launch's are `relayed`."""

    def __init__(
        self, *, reasoning: bool = True, answer: bool = True, progress: bool = True, relayed: bool = False
    ) -> None:
        self._relayed = relayed
        self._reasoning = reasoning
        self._answer = answer
        self._errors = console(stderr=True)
        self._region = Region(self._errors)
        self._progress = progress and self._errors.is_interactive
        self._bar: PrefillBar | None = None
        self._in_reasoning = self._in_line = False

    def show(self, event: Event) -> None:
        if isinstance(event, Progress):
            if self._progress:
                self._bar = self._bar or PrefillBar(event)
                self._bar.update(event)
                self._region.draw([self._bar.row()])
            return
        self._region.draw()
        if isinstance(event, Reasoning) and self._reasoning:
            self._in_reasoning = True
            self._errors.print(printable(event.text), style="dim", end="", soft_wrap=True)
        elif isinstance(event, Text) and self._answer:
            self._write(event.text)
        elif isinstance(event, ToolCall) and self._answer:
            self._write(("\n" if self._in_line else "") + json.dumps(asdict(event)) + "\n")

    def __exit__(self, *exception: object) -> None:
        self._region.draw()
        self._write("\n" if self._in_line else "")

    def _write(self, text: str) -> None:
        if self._in_reasoning:
            self._in_reasoning = False
            print("\n", file=sys.stderr, flush=True)
            if self._relayed:
                time.sleep(RELAY_SECONDS)
        if text:
            self._in_line = not text.endswith("\n")
            print(printable(text), end="", flush=True)
