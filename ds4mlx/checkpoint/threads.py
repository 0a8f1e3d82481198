"""The threads that read a checkpoint."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_Jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class DaemonThreadPool(Executor):
    """A thread pool that outlives the main thread.

    `ThreadPoolExecutor` refuses work once the main thread has ended, when a script's other threads may be in mid-reply.
    """

    def __init__(self, size: int, name: str) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._threads = [
            threading.Thread(target=_work, args=(self._jobs,), name=name, daemon=True) for _ in range(size)
        ]
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        if not self._stop.alive:
            raise RuntimeError("This thread pool has been shut down.")
        future: Future[R] = Future()
        self._jobs.put((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures and self._stop.alive:
            with suppress(Empty):
                while job := self._jobs.get_nowait():
                    job[0].cancel()
        self._stop()
        if wait:
            for thread in self._threads:
                thread.join()


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # which may hold the buffer that it filled
    jobs.put(None)  # for the next thread


def _run(future: Future[R], function: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
