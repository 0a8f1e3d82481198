"""The engine thread, which does all of an engine's MLX work: lazy arrays and compiled traces belong to a thread."""

from __future__ import annotations

import atexit
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import ParamSpec, TypeVar

import mlx.core as mx

from ds4mlx.engine.scheduling.scheduler import Scheduler
from ds4mlx.errors import Error
from ds4mlx.metal.errors import explained

P = ParamSpec("P")
R = TypeVar("R")

_POLL_SECONDS = 0.1  # a waiting request may come to fit with nothing to announce it


class EngineThread:
    """A thread that runs callers' jobs in order of arrival, and the scheduler's steps between them."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.stepping = True  # False leaves it to jobs to step the scheduler
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._stopped = False
        self._exiting = False
        self._thread = threading.Thread(target=self._run, name="ds4mlx-engine", daemon=True)
        self._thread.start()
        atexit.register(self._exit)

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a function on the thread and wait for its result. Once the thread has stopped, the caller runs it."""
        if threading.current_thread() is self._thread:
            return function(*args, **kwargs)
        future: Future[R] = Future()
        with self._lock:
            stopped = self._stopped
            if not stopped:
                self._jobs.put(partial(self._resolve, future, partial(function, *args, **kwargs)))
        if not stopped:
            return future.result()
        if self._exiting and threading.current_thread().daemon:
            threading.Event().wait()  # a daemon thread that is inside MLX as Python exits aborts the process
        self._thread.join()
        self.scheduler.failure = self.scheduler.failure or Error("The engine has stopped, as Python is exiting.")
        return function(*args, **kwargs)

    def submit(self, job: Callable[[], object]) -> None:
        """Queue a job without waiting. It takes no lock, so the garbage collector may call it on any thread."""
        self._jobs.put(job)

    def synchronize(self) -> None:
        """Wait for the jobs that are queued."""
        self.call(lambda: None)

    def wake(self) -> None:
        """Make the scheduler look again at a request that was paused."""
        self._jobs.put(lambda: None)

    def release(self) -> None:
        """Let the thread end after the jobs that are queued, without waiting for it."""
        self._stopped = True
        self._jobs.put(None)

    def stop(self) -> None:
        with self._lock:
            self.release()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _exit(self) -> None:
        self._exiting = True
        self.stop()

    def _run(self) -> None:
        scheduler = self.scheduler
        busy = False
        while True:
            try:
                job = self._jobs.get(block=not busy, timeout=_POLL_SECONDS if scheduler.waiting else None)
            except Empty:
                job = self._step
            if job is None:
                break
            busy = self._guarded(job) or job != self._step
            del job  # which may hold a session, and so keep an engine that was dropped
        scheduler.executor.prefix_cache.flush()
        if not self._exiting:
            atexit.unregister(self._exit)
        with suppress(RuntimeError):
            mx.synchronize()
        mx.clear_streams()  # MLX leaves that to each thread, and aborts at exit without it

    def _step(self) -> bool:
        return self.stepping and not self.scheduler.failure and self.scheduler.step()

    def _guarded(self, job: Callable[[], object]) -> bool:
        """An error here is no one request's, so it stops the scheduler, and every caller gets it."""
        try:
            return bool(job())
        except BaseException as error:
            if not isinstance(error, Error):
                logging.getLogger("ds4mlx").exception("The scheduler has failed. Load the model again.")
            self.scheduler.stop(self.scheduler.failure or explained(error))
            return False

    def _resolve(self, future: Future[R], function: Callable[[], R]) -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            # MLX raises a failure in whatever uses the GPU next, so this may be that of the layer queued ahead.
            self.scheduler.executor.runner.queued = None
            future.set_exception(explained(error))
