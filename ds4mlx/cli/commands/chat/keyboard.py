"""The keyboard during a reply: Esc stops it, and whatever else is typed waits for the next prompt."""

import select
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

ESCAPE_SECONDS = 0.05
"""Arrows and Option-Enter begin with Esc too. Only one that nothing follows for this long is the key itself."""


@contextmanager
def escape_interrupts(keyboard: Input) -> Iterator[None]:
    """Within the block, Esc does what Ctrl-C does."""
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(keyboard, ended), name="ds4mlx-keyboard", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _watch(keyboard: Input, ended: threading.Event) -> None:
    typed: list[KeyPress] = []
    while not ended.is_set() and not keyboard.closed:
        if select.select([keyboard.fileno()], [], [], ESCAPE_SECONDS)[0]:
            typed += keyboard.read_keys()
            continue
        typed += keyboard.flush_keys()
        if typed and typed[-1].key == Keys.Escape:
            while typed and typed[-1].key == Keys.Escape:
                typed.pop()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            break
    store_typeahead(keyboard, typed)
