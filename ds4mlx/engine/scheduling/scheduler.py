"""The scheduler: which requests run, and what the GPU does next."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Literal, NamedTuple, cast

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.engine.scheduling.executor import Executor
from ds4mlx.engine.scheduling.request import DecodeRequest, Request
from ds4mlx.engine.state.sequence import NotFinite
from ds4mlx.metal.errors import CommandBufferKilled, explained, gpu_failure

Work = Literal["decode", "short prefill", "long prefill"]

_MOST_WHILE_DRAFTING = 3  # in a larger batch, a row is worth more as another sequence's token than as a draft
_SMALLEST_CHUNK = 64
_STALLED_SECONDS = 1.0
_MOST_OVERTAKEN = 8  # times that a request which waits for memory lets a smaller one pass

log = logging.getLogger("ds4mlx")


class Limits(NamedTuple):
    """What running requests may take."""

    sequences: int
    cache_bytes: int  # for their caches and the prefix cache together
    bytes_for: Callable[[int, int], int]  # of one sequence's cache, by its tokens and its snapshots


class Scheduler:
    """Continuous batching over one model. Only one thread may use it.

    A step is one of three kinds of work: a decode step for all running replies, or one layer of one chunk of the short
    prefill or of the long one. The kinds share the time equally. Nothing here changes a token: a decode step is
    batch-invariant, and prompts are never batched, nor cut to suit their company.
    """

    def __init__(self, executor: Executor, limits: Limits) -> None:
        self.executor = executor
        self.limits = limits
        self.waiting: list[Request] = []
        self.running: list[Request] = []  # in order of admission, until their callers have finished reading
        self.failure: BaseException | None = None  # once set, it takes no more requests
        self._spent: dict[Work, float] = {"decode": 0.0, "short prefill": 0.0, "long prefill": 0.0}
        self._steps = 0

    def add(self, request: Request) -> None:
        if self.failure:
            raise self.failure
        if not request.aborted:
            self.waiting.append(request)

    def step(self) -> bool:
        """Do the next piece of work. Returns False if there was none."""
        with self.executor.running():
            self._admit()
            free = self.limits.cache_bytes - self.cache_bytes
            self.executor.prefix_cache.shrink(free)
            batch = self._batch(free)
            ready: dict[Work, list[Request]] = {"decode": [*batch]} if batch else {}
            for request in self.running:
                if request.prefill:
                    ready["long prefill" if request.long else "short prefill"] = [request]
            if not ready:
                self._deliver()
                return False
            work = self._next_work(ready)
            with self._accounting(work, ready[work]):
                if work == "decode":
                    self._decode(batch)
                else:
                    self._prefill(ready[work][0])
            return True

    def finish(self, request: Request) -> None:
        """Take a request out, whether its caller has read all of it or has cancelled it."""
        if request in self.waiting:
            self.waiting.remove(request)
        if request not in self.running:
            return
        self.running.remove(request)
        request.prefill = None
        self.executor.prefix_cache.withdraw(request.sequence)
        with self.executor.running():
            try:
                request.finish(self.executor)
            except Exception as error:  # a write to the cache that no logit depended on has failed
                request.sequence.discard_state()
                self.executor.recover(error)
                log.warning("A conversation's state was lost, so it will be read again. %s", explained(error))
            if not self.running:
                self.executor.idle()

    def stop(self, error: BaseException) -> None:
        """Give `error` to every request, and to all that come later."""
        self.failure = error
        for request in [*self.waiting, *self.running]:
            request.abort(error)
            if request in self.running:
                with suppress(Exception):
                    self.finish(request)
        self.waiting.clear()

    @property
    def cache_bytes(self) -> int:
        """What the running requests' caches take. A stream that nobody reads counts as little as an idle session."""
        read_since = time.monotonic() - _STALLED_SECONDS
        counted = [request for request in self.running if not request.paused or request.last_read > read_since]
        return sum(map(self._bytes, counted))

    def _bytes(self, request: Request) -> int:
        """What a request's cache takes, or will once its prefill has left a snapshot after each chunk."""
        sequence = request.sequence
        chunks = math.ceil(max(request.length - sequence.cache.length, 0) / self.executor.runner.chunk)
        return self.limits.bytes_for(max(request.length, sequence.cache.capacity), len(sequence.snapshots) + chunks)

    def _admit(self) -> None:
        """Start waiting requests in order of arrival, but let a short prompt pass long ones that wait for each other.

        Prompts of one class are prefilled one after another, so each finds the earlier ones in the prefix cache.
        """
        too_large: list[Request] = []
        for request in list(self.waiting):
            prefilling = {other.long for other in self.running if other.prefill}
            if len(prefilling) == 2 or sum(not other.paused for other in self.running) >= self.limits.sequences:
                return
            request.long = request.new_tokens(self.executor) > self.executor.runner.chunk
            if request.long in prefilling:
                continue
            used = self.cache_bytes
            if used and used + self._bytes(request) > self.limits.cache_bytes:
                if request.overtaken >= _MOST_OVERTAKEN:
                    return
                too_large.append(request)
                continue
            for earlier in too_large:
                earlier.overtaken += 1
            self.waiting.remove(request)
            self.running.append(request)
            self._start(request)

    def _start(self, request: Request) -> None:
        self.executor.prefix_cache.withdraw(request.sequence)
        try:
            request.start(self.executor)
        except BaseException as error:
            self._fail(request, error)

    def _batch(self, free: int) -> list[DecodeRequest]:
        """The replies that take the next decode step. Once their caches outgrow the budget, only the oldest does."""
        ready = [r for r in self.running if isinstance(r, DecodeRequest) and not r.prefill and not r.paused]
        return ready[: 1 if free < 0 else self.limits.sequences]

    def _next_work(self, ready: dict[Work, list[Request]]) -> Work:
        """The kind that has had the least time, unless a prefill is amid the chunks that share a layer's experts."""
        for work, (request, *_) in ready.items():
            if request.prefill and request.sequence.mid_layer:
                return work
        chosen = min(ready, key=self._spent.__getitem__)
        for work in self._spent.keys() - ready.keys():  # time is not saved up while there is nothing to spend it on
            self._spent[work] = max(self._spent[work], self._spent[chosen])
        return chosen

    def _decode(self, batch: list[DecodeRequest]) -> None:
        """One step of the model for a batch. It waits for the GPU once, and once more if the drafter runs."""
        try:
            self._propose(batch)
            logits = self.executor.step([(request.sequence, request.drafts) for request in batch])
            if any(request.sampler.constraint and request.sampler.constraint.has_matcher for request in batch):
                mx.async_eval(logits)  # so that the grammars' masks are computed while the GPU works
            ends = accumulate(1 + len(request.drafts) for request in batch)
            rows = {r: logits[end - 1 - len(r.drafts) : end] for r, end in zip(batch, ends, strict=True)}
            choices = self._sample(rows)
            # With the caches, as a write that no logit depends on would otherwise pile up, unevaluated.
            results = [logits, *choices.values(), *(request.sequence.cache.arrays for request in batch)]
            mx.async_eval(*results)
            if choices and not any(request.drafts for request in batch):
                self.executor.runner.queue_next([request.sequence.cache for request in choices], [*choices.values()])
            self._deliver()  # the last step's tokens: what callers do with them now costs the GPU no time
            mx.eval(*results)
        except BaseException as error:
            self._retry_alone(batch, error)
            return
        for request, tokens in choices.items():
            try:
                new = request.verify(cast(list[int], tokens.tolist()), rows[request])
                self.executor.commit(request.sequence, new)
            except BaseException as error:
                self._fail(request, error)

    def _propose(self, batch: list[DecodeRequest]) -> None:
        """The members take turns to fill the step's spare rows with drafts."""
        few = len(batch) <= _MOST_WHILE_DRAFTING
        willing = [request for request in batch if request.draft is True or (request.draft and few)]
        self._steps += 1
        drafting = willing[self._steps % len(willing)] if willing else None
        for request in batch:
            room = MAX_DECODE_TOKENS - len(batch) if request is drafting else 0
            request.propose(room, others=len(batch) - 1)

    def _sample(self, rows: dict[DecodeRequest, mx.array]) -> dict[DecodeRequest, mx.array]:
        """Each member's lazy choices, one for its last token and one for each draft."""
        choices = {}
        for request, logits in rows.items():
            try:
                choices[request] = request.sampler.choose(logits, request.drafts)
            except Exception as error:
                if gpu_failure(error):  # which may have spoilt the whole step
                    raise
                request.fail(error)
        return choices

    def _retry_alone(self, batch: list[DecodeRequest], error: BaseException) -> None:
        """Find whom a failed step's error belongs to. A step writes only past the caches' lengths, so it can repeat."""
        batch = [request for request in batch if not request.done]
        if len(batch) == 1 or gpu_failure(error):
            for request in batch:
                self._fail(request, error)
            return
        self.executor.recover(error)
        for request in batch:
            self._decode([request])

    def _prefill(self, request: Request) -> None:
        assert request.prefill
        self._deliver()
        try:
            next(request.prefill)
        except StopIteration:
            request.prefill = None
        except BaseException as error:
            runner = self.executor.runner
            if not isinstance(gpu_failure(error), CommandBufferKilled) or runner.chunk <= _SMALLEST_CHUNK:
                self._fail(request, error)
                return
            self.executor.recover(error)
            runner.halve_chunk()
            log.warning(
                "macOS stopped the GPU's work on a prompt, so prompts are now read %s tokens at a time. "
                "--prefill-chunk %s starts that way.",
                f"{runner.chunk:,}",
                runner.chunk,
            )
            request.sequence.discard_state()
            self._start(request)

    def _fail(self, request: Request, error: BaseException) -> None:
        """End one request with an error. State that the error may have spoilt is dropped, and so never stored."""
        if isinstance(error, NotFinite):
            self.executor.discard(request.sequence)
        else:
            if gpu_failure(error):
                request.sequence.discard_state()
            self.executor.recover(error)
        self.executor.prefix_cache.withdraw(request.sequence)
        request.fail(explained(error))

    def _deliver(self) -> None:
        for request in self.running:
            request.deliver()

    @contextmanager
    def _accounting(self, work: Work, requests: list[Request]) -> Iterator[None]:
        """Charge the block's time to a kind of work, and its reads of experts to every request that it serves."""
        experts = self.executor.expert_caches
        before = experts.counts if experts else (0, 0, 0)
        started = time.perf_counter()
        yield
        self._spent[work] += time.perf_counter() - started
        after = experts.counts if experts else before
        for request in requests:
            request.stats.expert_hits += after[0] - before[0]
            request.stats.expert_misses += after[1] - before[1]
            request.stats.bytes_read += after[2] - before[2]
            request.stats.peak_memory = mx.get_peak_memory()
