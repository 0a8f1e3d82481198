"""The requests in progress. Each has a thread, which turns its reply's tokens into a response's text."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from ds4mlx.engine.engine import Engine
from ds4mlx.engine.events import Stats
from ds4mlx.engine.machine import awake
from ds4mlx.engine.session import Session
from ds4mlx.errors import Error, RankError
from ds4mlx.server.errors import ApiError
from ds4mlx.server.metrics import Metrics
from ds4mlx.server.requests import GenerationRequest

log = logging.getLogger("ds4mlx.server")

_NOTE_SECONDS = 15  # an agent's first prompt takes minutes, in which the agent shows nothing
_POLL_SECONDS = 0.1

JobOutput = str | ApiError | None
"""A job reports pieces of the response's body, and last an ApiError or None."""


@dataclass(eq=False)
class Job:
    """One reply to be generated, and where its text goes."""

    path: str
    generation: GenerationRequest
    report: Callable[[JobOutput], object]  # called on the job's thread; must not block
    arrived: float = field(default_factory=time.monotonic)
    cancelled: bool = False
    session: Session | None = None


class Worker:
    """The runner of jobs. It takes as many as the engine runs at once and `queue` more, which wait in its scheduler."""

    def __init__(self, engine: Engine, queue: int) -> None:
        self.stopping = False  # a plain flag, so that a signal handler may set it
        self.metrics = Metrics(engine)
        self._engine = engine
        self._queue = queue
        self._jobs: dict[Job, threading.Thread] = {}
        self._lock = threading.Lock()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self.stopping:
                raise _closing_down()
            if sum(not other.cancelled for other in self._jobs) >= self._engine.max_sequences + self._queue:
                raise ApiError(429, f"{self._queue} requests are already waiting. Try again shortly.")
            self._jobs[job] = threading.Thread(target=self._run, args=(job,), name="ds4mlx-request", daemon=True)
            self._jobs[job].start()

    def cancel(self, job: Job) -> None:
        """End a job, whether it is waiting or running. The work that it has done stays in the prefix cache."""
        job.cancelled = True
        if session := job.session:
            session._cancel()

    def run(self) -> None:
        """Wait until `stopping` is set or the other ranks are lost, and then end all jobs."""
        try:
            while not self.stopping:
                if isinstance(self._engine.failure, RankError):  # without its other ranks the model is gone
                    raise self._engine.failure
                time.sleep(_POLL_SECONDS)
        finally:
            with self._lock:
                self.stopping = True
                jobs = dict(self._jobs)
            for job in jobs:
                self.cancel(job)
            for thread in jobs.values():
                thread.join()

    def _run(self, job: Job) -> None:
        stats = Stats()
        outcome: ApiError | None = _closing_down()
        reason = "abort"
        try:
            with awake():
                if self._generate(job, stats):
                    outcome = None
                    reason = job.generation.writer.parser.finish_reason
        except Exception as error:  # one request's fault must not cost everyone a reload of the weights
            if not job.cancelled:
                outcome = ApiError.of(error)
                reason = "error"
                log.error("%s failed: %s", job.path, error, exc_info=not isinstance(error, Error))
        finally:
            self.metrics.finished(stats, reason, time.monotonic() - job.arrived)
            if reason != "error":
                _log(job, stats, "cancelled" if reason == "abort" else reason)
            job.cancelled = True  # so that its place is free by the time that its client hears
            job.report(outcome)
            with self._lock:
                del self._jobs[job]

    def _generate(self, job: Job, stats: Stats) -> bool:
        """Whether the reply was finished."""
        generation = job.generation
        writer = generation.writer
        session = self._engine.session()
        outputs = session.decode(
            generation.ids, generation.params, stats, max_tokens=generation.max_tokens, draft=generation.draft
        )
        job.session = session
        if job.cancelled:
            return False
        ended = False
        noted = time.monotonic()
        with closing(outputs):
            for count, output in enumerate(outputs):
                if job.cancelled:
                    return False
                text = "" if count else writer.start(stats.cached_tokens)
                if isinstance(output, int):
                    if stats.generated_tokens == 1:
                        self.metrics.first_token(time.monotonic() - job.arrived)
                    ended = output == self._engine.tokenizer.eos_id
                    text += writer.push(output)
                elif time.monotonic() - noted > _NOTE_SECONDS:
                    noted = time.monotonic()
                    log.info(f"{job.path}: reading, {output.done:,} of {output.total:,} tokens")
                if text:
                    job.report(text)
                if writer.parser.stopped:
                    break
        job.report(writer.finish(ended))
        return True


def _closing_down() -> ApiError:
    return ApiError(503, "The server is shutting down.")


def _log(job: Job, stats: Stats, outcome: str) -> None:
    log.info(
        f"{job.path}: read {stats.prompt_tokens:,} tokens ({stats.cached_tokens:,} cached) in "
        f"{stats.prefill_seconds:.1f} s, wrote {stats.generated_tokens:,} at {stats.tokens_per_second:.1f} a second: "
        f"{outcome}"
    )
