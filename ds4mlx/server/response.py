"""The requests in progress: each is one task on the event loop, which passes the engine's events to its client."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ds4mlx.checkpoint.threads import DaemonThreadPool
from ds4mlx.engine.machine import awake
from ds4mlx.outputs import Done, Progress
from ds4mlx.server.errors import ApiError, report
from ds4mlx.server.limits import SMALL_BODY
from ds4mlx.server.metrics import Metrics
from ds4mlx.server.protocols.writer import error_event
from ds4mlx.server.requests import ApiRequest, Choice
from ds4mlx.streams import ReplyStream

log = logging.getLogger("ds4mlx.server")

T = TypeVar("T")

_READER_THREADS = 8
_NOTE_SECONDS = 15  # an agent's first prompt takes minutes, in which the agent shows nothing
_ASKS_FOR_STREAM = re.compile(rb'"stream"\s*:\s*true')


class Dispatcher:
    """What all requests share: the places in the queue, and the threads that read bodies off the event loop."""

    def __init__(self, metrics: Metrics, max_sequences: int, queue: int) -> None:
        self.metrics = metrics
        self.max_sequences = max_sequences
        self.streams: dict[str, ReplyStream] = {}  # of the running replies that have a `Choice.id`
        self.closing_reason = ""  # once it is set, all requests get 503
        self._queue = queue
        self._tasks: set[asyncio.Task[None]] = set()
        self._small_readers = DaemonThreadPool(_READER_THREADS, "ds4mlx-reader")
        self._large_reader = DaemonThreadPool(1, "ds4mlx-reader")  # a parsed body can take twenty times its bytes

    def run_blocking(self, body_size: int, work: Callable[[], T]) -> Future[T]:
        """Parse, tokenize or compile for a request. Large bodies take turns, and small ones pass them."""
        readers = self._large_reader if body_size > SMALL_BODY else self._small_readers
        return readers.submit(copy_context().run, work)  # the context has the request's caller

    def start(self, job: Job) -> asyncio.Task[None]:
        """Run a job, or refuse it if the queue is full or the server is closing."""
        if self.closing_reason:
            raise ApiError(503, self.closing_reason)
        if len(self._tasks) >= self.max_sequences + self._queue:
            raise ApiError(429, f"{self._queue} requests are already waiting. Try again shortly.")
        task = asyncio.create_task(job.run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self, reason: str) -> None:
        """Cancel all jobs, and answer them and all later ones with 503 and `reason`."""
        self.closing_reason = self.closing_reason or reason
        for task in self._tasks:
            task.cancel()


class Job:
    """One request on its way through the engine. It puts the response's text in `output`, piece by piece."""

    def __init__(self, dispatcher: Dispatcher, path: str, body: bytes, read: Callable[[bytes], ApiRequest]) -> None:
        self.output: asyncio.Queue[str | None] = asyncio.Queue()  # None follows the last piece
        self.request: ApiRequest | None = None  # once the engine has accepted it
        self._dispatcher = dispatcher
        self._path = path
        self._body = body
        self._read = read
        self._arrived = time.monotonic()

    @property
    def is_streamed(self) -> bool:
        """Whether the client wants events. While the body is still being read, a search of its bytes decides."""
        return self.request.stream if self.request else bool(_ASKS_FOR_STREAM.search(self._body))

    async def run(self) -> None:
        """Read the body, and then submit and relay each choice. Cancelling this cancels them all."""
        run_blocking = partial(self._dispatcher.run_blocking, len(self._body))
        request = await asyncio.wrap_future(run_blocking(partial(self._read, self._body)))
        places = asyncio.Semaphore(self._dispatcher.max_sequences)  # so that 128 choices do not fill the engine's queue
        with awake(), ExitStack() as cleanup:
            try:
                async with asyncio.TaskGroup() as group:
                    for choice in request.choices:
                        await places.acquire()
                        submitting = run_blocking(choice.submit)
                        # If the client leaves meanwhile, the stream is cancelled as soon as it exists.
                        cleanup.callback(submitting.add_done_callback, _cancel_stream)
                        stream = await asyncio.wrap_future(submitting)
                        self.request = request
                        self._body = b""  # it may be 128 MiB, and a reply may take an hour
                        if request.stream:  # even an empty text starts the response
                            self.output.put_nowait(choice.writer.open())
                        group.create_task(self._relay(choice, stream)).add_done_callback(lambda _: places.release())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            finally:
                if self.request:
                    request.on_end()
        self.output.put_nowait(request.writer.close([choice.writer for choice in request.choices]))

    async def _relay(self, choice: Choice, stream: ReplyStream) -> None:
        """Write one reply's events, and then count it and log it."""
        metrics = self._dispatcher.metrics
        outcome = "abort"
        has_first_token = False
        noted = time.monotonic()
        if choice.id:
            self._dispatcher.streams[choice.id] = stream
        try:
            async for event in stream:
                if isinstance(event, Progress):
                    if time.monotonic() - noted > _NOTE_SECONDS:
                        noted = time.monotonic()
                        log.info(f"{self._path}: reading, {event.done:,} of {event.total:,} tokens")
                elif stream.stats.generated_tokens and not has_first_token:
                    has_first_token = True
                    metrics.record_first_token(time.monotonic() - self._arrived)
                if text := choice.writer.write(event, stream.stats):
                    self.output.put_nowait(text)
                if isinstance(event, Done):
                    outcome = event.reply.finish_reason
                    if event.reply.finish_detail == "loop":  # agents show it as a reply that reached its limit
                        log.info(f"{self._path}: the reply was stopped, as it had fallen into a loop")
        except Exception:
            outcome = "error"
            raise
        finally:
            self._dispatcher.streams.pop(choice.id, None)
            stats = stream.stats
            metrics.record_reply(stats, outcome, time.monotonic() - self._arrived)
            log.info(
                f"{self._path}: read {stats.prompt_tokens:,} tokens ({stats.cached_tokens:,} cached) in "
                f"{stats.prefill_seconds:.1f} s, wrote {stats.generated_tokens:,} at {stats.tokens_per_second:.1f} a "
                f"second: {'cancelled' if outcome == 'abort' else outcome}"
            )


def _cancel_stream(submitting: Future[ReplyStream]) -> None:
    """End a reply if it is still running. The work that it has done stays in the prefix cache."""
    if not submitting.cancelled() and not submitting.exception():
        submitting.result().cancel()


class GenerationResponse(Response):
    """The response that runs a job. It is never silent for longer than `keep_alive` seconds."""

    def __init__(self, dispatcher: Dispatcher, job: Job, keep_alive: float) -> None:
        self._dispatcher = dispatcher
        self._job = job
        self._keep_alive = keep_alive
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        running = self._dispatcher.start(self._job)
        running.add_done_callback(lambda _: self._job.output.put_nowait(None))
        sending = asyncio.ensure_future(self._send_all(running, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect is left to come
        try:
            await asyncio.wait((sending, leaving), return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            for task in running, sending, leaving:
                task.cancel()

    async def _send_all(self, running: asyncio.Task[None], scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        while (text := await self._next_text()) is not None:
            await self._send(send, text)
        failure = ApiError(503, self._dispatcher.closing_reason) if running.cancelled() else running.exception()
        if failure is None:
            await self._send(send, "", more=False)
            return
        path = scope["path"]
        error = report(failure, path)
        if not self._started:
            await error.response(path)(scope, receive, send)
        elif job.is_streamed:
            event = job.request.writer.failure_event if job.request else error_event
            await self._send(send, event(error.document(path)), more=False)
        else:  # a 200 has gone out with the blank lines, so the connection is broken after the error
            await self._send(send, json.dumps(error.document(path)))

    async def _next_text(self) -> str | None:
        """The job's next text, or a keep-alive if none comes in time, or None once the job has ended."""
        job = self._job
        try:
            async with asyncio.timeout(self._keep_alive):
                return await job.output.get()
        except TimeoutError:
            if not job.output.empty():
                return job.output.get_nowait()
            # A blank line may come before JSON, and before the first event.
            return job.request.writer.keep_alive_event() if job.request and job.request.stream else "\n"

    async def _send(self, send: Send, text: str, more: bool = True) -> None:
        if not self._started:
            self._started = True
            kind = b"text/event-stream; charset=utf-8" if self._job.is_streamed else b"application/json"
            headers = [(b"content-type", kind), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
