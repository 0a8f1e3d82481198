"""The requests in progress. Each has a thread, which turns its replies' tokens into a response's text."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from ds4mlx.engine.engine import Engine
from ds4mlx.engine.machine import awake
from ds4mlx.engine.replies import Decoded
from ds4mlx.engine.session import Session
from ds4mlx.errors import Error, RankError
from ds4mlx.logprobs import PromptLogprobs
from ds4mlx.outputs import Done, Progress, Stats, TokenLogprob
from ds4mlx.server.errors import ApiError
from ds4mlx.server.metrics import Metrics
from ds4mlx.server.native import NativeRequest
from ds4mlx.server.requests import Choice, GenerationRequest

log = logging.getLogger("ds4mlx.server")

_NOTE_SECONDS = 15  # an agent's first prompt takes minutes, in which the agent shows nothing
_POLL_SECONDS = 0.1

JobOutput = str | ApiError | None
"""A job reports pieces of the response's body, and last an ApiError or None."""


@dataclass(eq=False)
class Job:
    """One request to be answered, and where its text goes."""

    path: str
    generation: GenerationRequest | NativeRequest
    report: Callable[[JobOutput], object]  # called on the job's threads; must not block
    arrived: float = field(default_factory=time.monotonic)
    cancelled: bool = False
    failure: ApiError | None = None
    sessions: set[Session] = field(default_factory=set)  # of the choices under way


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
        for session in list(job.sessions):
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
        request = job.generation
        outcome: ApiError | None = _closing_down()
        try:
            with awake():
                if isinstance(request, NativeRequest):
                    finished = self._run_reply(job, partial(self._relay, job, request))
                else:
                    finished = self._run_choices(job, request)
            if finished:
                outcome = None
        except Exception as error:
            self._fail(job, error)
        finally:
            job.cancelled = True  # so that its place is free by the time that its client hears
            job.report(job.failure or outcome)
            with self._lock:
                del self._jobs[job]

    def _run_choices(self, job: Job, request: GenerationRequest) -> bool:
        """Whether all of them were finished."""

        def run(choice: Choice) -> bool:
            if job.cancelled and choice is not request.choices[0]:  # the first always leaves a line in the log
                return False
            return self._run_reply(job, partial(self._generate, job, choice))

        with ThreadPoolExecutor(self._engine.max_sequences, "ds4mlx-choice") as pool:
            finished = list((pool.map if request.choices[1:] else map)(run, request.choices))
        if all(finished) and (text := request.writer.close([choice.writer for choice in request.choices])):
            job.report(text)
        return all(finished)

    def _run_reply(self, job: Job, generate: Callable[[Stats], str | None]) -> bool:
        """Whether the reply was finished. `generate` returns its finish reason, or None if it was cancelled."""
        stats = Stats()
        reason = "abort"
        try:
            reason = generate(stats) or reason
        except Exception as error:  # one request's fault must not cost everyone a reload of the weights
            if not job.cancelled:
                reason = "error"
                self._fail(job, error)
        self.metrics.record_reply(stats, reason, time.monotonic() - job.arrived)
        if reason != "error":
            _log(job, stats, "cancelled" if reason == "abort" else reason)
        return reason not in ("abort", "error")

    def _fail(self, job: Job, error: Exception) -> None:
        job.failure = ApiError.of(error)
        log.error("%s failed: %s", job.path, error, exc_info=not isinstance(error, Error))
        self.cancel(job)

    def _relay(self, job: Job, request: NativeRequest, stats: Stats) -> str | None:
        """Pass on the events of a reply on the private route."""
        session = self._engine.session()
        events = session.stream_generate(request.prompt, **request.options)
        job.sessions.add(session)
        started = False
        with closing(events):
            while not job.cancelled:
                event = next(events)
                vars(stats).update(vars(session.stats))
                if not started and not isinstance(event, Progress):
                    started = True
                    self.metrics.record_first_token(time.monotonic() - job.arrived)
                job.report(request.writer.write(event, stats))
                if isinstance(event, Done):
                    return event.reply.finish_reason
        return None

    def _generate(self, job: Job, choice: Choice, stats: Stats) -> str | None:
        session = self._engine.session()
        outputs = session.decode(
            choice.prompt.ids,
            choice.params,
            stats,
            images=choice.prompt.images,
            max_tokens=choice.max_tokens or 1,
            draft=choice.draft,
            grammar=choice.grammar,
        )
        job.sessions.add(session)
        try:
            with closing(outputs):
                finished = not job.cancelled and self._write(job, choice, outputs, stats)
            if choice.writer.parser.finish_detail == "loop":  # agents show it as a reply that reached its limit
                log.info(f"{job.path}: the reply was stopped, as it had fallen into a loop")
            return choice.writer.parser.finish_reason if finished else None
        finally:
            job.sessions.discard(session)

    def _write(self, job: Job, choice: Choice, outputs: Iterator[Decoded], stats: Stats) -> bool:
        writer = choice.writer
        ended = False
        noted = time.monotonic()
        for count, output in enumerate(outputs):
            if job.cancelled:
                return False
            text = "" if count else writer.start(stats.cached_tokens)
            match output:
                case Progress(done, total):
                    if time.monotonic() - noted > _NOTE_SECONDS:
                        noted = time.monotonic()
                        log.info(f"{job.path}: reading, {done:,} of {total:,} tokens")
                case PromptLogprobs(entries):
                    writer.add_prompt_logprobs(entries)
                case _ if not choice.max_tokens:
                    break
                case TokenLogprob():
                    writer.add_logprob(output)
                case int():
                    if stats.generated_tokens == 1:
                        self.metrics.record_first_token(time.monotonic() - job.arrived)
                    ended = output == self._engine.tokenizer.eos_id
                    text += writer.push(output)
            if text:
                job.report(text)
            if writer.parser.stopped:
                break
        if text := writer.finish(ended):
            job.report(text)
        return True


def _closing_down() -> ApiError:
    return ApiError(503, "The server is shutting down.")


def _log(job: Job, stats: Stats, outcome: str) -> None:
    log.info(
        f"{job.path}: read {stats.prompt_tokens:,} tokens ({stats.cached_tokens:,} cached) in "
        f"{stats.prefill_seconds:.1f} s, wrote {stats.generated_tokens:,} at {stats.tokens_per_second:.1f} a second: "
        f"{outcome}"
    )
