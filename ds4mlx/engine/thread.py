"""The engine thread, which does all of an engine's MLX work: lazy arrays and compiled traces belong to a thread."""

from __future__ import annotations

import atexit
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import ParamSpec, TypeVar

import mlx.core as mx

from ds4mlx.engine.request import Output, Request, Signal
from ds4mlx.engine.scheduler import Scheduler
from ds4mlx.errors import Error, InputError
from ds4mlx.metal.errors import GPUBanned, translate_gpu_error

P = ParamSpec("P")
R = TypeVar("R")

_POLL_SECONDS = 0.1
_CLOSED = "This engine is closed. Call ds4mlx.load again."


class EngineThread:
    """A thread that runs callers' jobs in order of arrival, and the scheduler's steps between them."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.closed = False
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._stopped = False
        self._exiting = False
        self._thread = threading.Thread(target=self._run, name="ds4mlx-engine", daemon=True)
        self._thread.start()
        atexit.register(self._exit)

    # Requests. Any thread may call these.

    @contextmanager
    def validating(self) -> Iterator[None]:
        """The context in which a new request's arguments are checked. Several ranks share a refusal through it."""
        self.check_open()
        if self.scheduler.failure:
            raise self.scheduler.failure
        yield

    def add(self, request: Request) -> None:
        """Hand a request to the scheduler, without waiting. If the engine stops first, its outputs say why."""
        if not self._post_if_running(partial(self._add, request)):
            self.call(self._add, request)

    def mark_read(self, request: Request, output: Output) -> None:
        """Say that the caller has read an output, without waiting."""
        self.post(partial(self._mark_read, request, output))

    def finish(self, request: Request) -> None:
        """End a request, without waiting. Its last output is then `Signal.FINISHED`."""
        self.post(partial(self._finish, request))

    # Jobs

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a function on the thread and wait for its result. Once the thread has stopped, the caller runs it."""
        if threading.current_thread() is self._thread:
            return function(*args, **kwargs)
        future: Future[R] = Future()
        if self._post_if_running(partial(self._resolve, future, partial(function, *args, **kwargs))):
            return future.result()
        if self._exiting and threading.current_thread().daemon:
            threading.Event().wait()  # a daemon thread that is inside MLX as Python exits aborts the process
        self._thread.join()
        self.scheduler.failure = self.scheduler.failure or Error("The engine has stopped, as Python is exiting.")
        return function(*args, **kwargs)

    def post(self, job: Callable[[], object]) -> None:
        """Queue a job without waiting. It takes no lock, so the garbage collector may call it on any thread."""
        self._jobs.put(job)

    def _post_if_running(self, job: Callable[[], object]) -> bool:
        with self._lock:
            if not self._stopped:
                self._jobs.put(job)
            return not self._stopped

    # Ending

    def check_open(self) -> None:
        if self.closed:
            raise InputError(_CLOSED)

    def close(self) -> None:
        """End all requests, free the weights, and wait for the thread to end."""
        self.closed = True
        self.post(self._end_requests)
        self.post(self.scheduler.executor.close)
        self._stop()

    def release(self) -> None:
        """Let the thread end after the jobs that are queued, without waiting for it."""
        self._stopped = True
        self._jobs.put(None)

    def _stop(self) -> None:
        with self._lock:
            self.release()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _exit(self) -> None:
        self._exiting = True
        self._stop()

    # On the thread

    def _add(self, request: Request) -> None:
        self.scheduler.add(request)

    def _mark_read(self, request: Request, output: Output) -> None:
        self.scheduler.mark_read(request, output)

    def _finish(self, request: Request) -> None:
        try:
            self.scheduler.finish(request)
        finally:
            self.scheduler.executor.prefix_cache.after_writes(partial(request.outputs.put, Signal.FINISHED))

    def _end_requests(self) -> None:
        self.scheduler.stop(InputError(_CLOSED))

    def _run(self) -> None:
        scheduler = self.scheduler
        busy = False
        while True:
            try:
                job = self._jobs.get(block=not busy, timeout=_POLL_SECONDS if scheduler.has_delayed_work else None)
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
        return not self.scheduler.failure and self.scheduler.step()

    def _guarded(self, job: Callable[[], object]) -> bool:
        """Run a job that nobody waits for. Its error is no one request's, so it stops the scheduler."""
        try:
            return bool(job())
        except BaseException as raised:
            error = translate_gpu_error(raised)
            if not isinstance(error, Error):
                logging.getLogger("ds4mlx").exception("The scheduler has failed. Load the model again.")
            self.scheduler.stop(self.scheduler.failure or error)
            return False

    def _resolve(self, future: Future[R], function: Callable[[], R]) -> None:
        try:
            future.set_result(function())
        except BaseException as raised:
            error = translate_gpu_error(raised)
            if isinstance(error, GPUBanned):
                self.scheduler.stop(error)
            future.set_exception(error)
