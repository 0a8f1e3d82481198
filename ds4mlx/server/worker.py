"""The one thread that runs the model, and the queue in front of it."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ds4mlx.engine.events import Stats
from ds4mlx.engine.machine import awake
from ds4mlx.errors import Error, RankError
from ds4mlx.server.errors import ApiError
from ds4mlx.server.requests import GenerationRequest

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine

log = logging.getLogger("ds4mlx.server")

_NOTE_SECONDS = 15  # an agent's first prompt takes minutes, in which the agent shows nothing

JobOutput = str | ApiError | None
"""A job reports pieces of the response's body, and last a ApiError or None."""


@dataclass(eq=False)
class Job:
    path: str
    generation: GenerationRequest
    report: Callable[[JobOutput], object]  # called on the worker's thread; must not block
    cancelled: bool = False


class Worker:
    """Runs jobs one at a time, in order of arrival, on the thread that calls `run`."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.stopping = False  # a plain flag, so that a signal handler may set it
        self._engine = engine
        self._capacity = capacity
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.stopping:
                raise _closing_down()
            if len(self._waiting) >= self._capacity:
                raise ApiError(429, f"{self._capacity} requests are already waiting. Try again shortly.")
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """A waiting job gives up its place; a running one ends at its next token or prefill chunk."""
        job.cancelled = True
        with self._changed, suppress(ValueError):
            self._waiting.remove(job)

    def run(self) -> None:
        try:
            while not self.stopping:
                self._run_next()
        finally:
            with self._changed:
                self.stopping = True
                while self._waiting:
                    self._waiting.popleft().report(_closing_down())

    def _run_next(self) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, timeout=0.1):
                return
            job = self._waiting.popleft()
        outcome: ApiError | None = _closing_down()
        try:
            with awake():
                if self._generate(job):
                    outcome = None
        except Exception as error:  # one request's fault must not cost everyone a reload of the weights
            outcome = ApiError.of(error)
            if isinstance(error, RankError):  # but without its other ranks the model is gone
                raise
            log.error("%s failed: %s", job.path, error, exc_info=not isinstance(error, Error))
        finally:
            job.report(outcome)

    def _generate(self, job: Job) -> bool:
        """Whether the reply was finished. Closing the generator early keeps the work done in the prefix cache."""
        generation = job.generation
        writer = job.generation.writer
        stats = Stats()
        session = self._engine.session()
        steps = session.decode(
            generation.ids, generation.params, stats, max_tokens=generation.max_tokens, draft=generation.draft
        )
        ended = False
        noted = time.monotonic()
        with closing(steps):
            for count, step in enumerate(steps):
                if job.cancelled or self.stopping:
                    _log(job, stats, "cancelled")
                    return False
                text = "" if count else writer.start(stats.cached_tokens)
                if isinstance(step, int):
                    ended = step == self._engine.tokenizer.eos_id
                    text += writer.push(step)
                elif time.monotonic() - noted > _NOTE_SECONDS:
                    noted = time.monotonic()
                    log.info(f"{job.path}: reading, {step.done:,} of {step.total:,} tokens")
                if text:
                    job.report(text)
                if writer.parser.stopped:
                    break
        job.report(writer.finish(ended))
        _log(job, stats, writer.parser.finish_reason)
        return True


def _closing_down() -> ApiError:
    return ApiError(503, "The server is shutting down.")


def _log(job: Job, stats: Stats, outcome: str) -> None:
    log.info(
        f"{job.path}: read {stats.prompt_tokens:,} tokens ({stats.cached_tokens:,} cached) in "
        f"{stats.prefill_seconds:.1f} s, wrote {stats.generated_tokens:,} at {stats.tokens_per_second:.1f} a second: "
        f"{outcome}"
    )
