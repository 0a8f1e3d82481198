"""Which threads are waiting for a disk. Such a thread uses no CPU, and must not be mistaken for one that is stuck."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_waiting: list[threading.Thread] = []


@contextmanager
def waiting_for_disk() -> Iterator[None]:
    """Mark the calling thread as waiting for a disk while the block runs."""
    thread = threading.current_thread()
    _waiting.append(thread)
    try:
        yield
    finally:
        _waiting.remove(thread)


def is_waiting_for_disk(thread: threading.Thread) -> bool:
    return thread in _waiting
