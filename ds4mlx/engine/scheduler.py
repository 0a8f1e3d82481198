"""The scheduler: which requests run, and what the GPU does next."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple, cast

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.engine.executor import Executor
from ds4mlx.engine.request import GenerationRequest, Output, PrefillRequest, Request
from ds4mlx.engine.sequence import NotFinite
from ds4mlx.engine.store.prefix_cache import CacheScope
from ds4mlx.errors import InputError
from ds4mlx.metal.errors import CommandBufferKilled, GPUBanned, gpu_failure, translate_gpu_error
from ds4mlx.options import GenerationOptions
from ds4mlx.text.prompt import Prompt

Work = Literal["decode", "short prefill", "long prefill"]

_MAX_BATCH_FOR_DRAFTS = 3  # in a larger batch, a row is worth more as another sequence's token than as a draft
_STALLED_SECONDS = 1.0
_MAX_OVERTAKEN = 8  # times that a request which waits for memory lets a smaller one pass
_MIN_CHUNK = 64
_PROMPTS_TO_RECOVER = 4  # good ones after a killed prefill, before the chunk grows back; each kill multiplies it
_IDLE_SECONDS = 1.0  # without a request, before earlier replies are prefilled

log = logging.getLogger("ds4mlx")


class Limits(NamedTuple):
    """The limits on running requests."""

    sequences: int
    cache_bytes: int  # for their caches and the prefix cache together
    bytes_for: Callable[[int, int], int]  # of one sequence's cache, by its tokens and its snapshots
    idle_prefills: int = MAX_DECODE_TOKENS  # how many finished replies may wait to be prefilled in idle time


class DecodedReply(NamedTuple):
    """A finished conversation that waits for an idle prefill. Decode steps wrote its last `length` tokens' KV rows."""

    prompt: Prompt
    length: int
    scope: CacheScope


class Scheduler:
    """Continuous batching over one model. Only one thread may use it.

    A step is one of three kinds of work: a decode step for all running replies, or one layer of one chunk of the short
    prefill or of the long one. The kinds share the time equally. Nothing here changes a token: a decode step is
    batch-invariant, and a prefill does not depend on how it is cut.

    A seeded or greedy request cannot use the rows that an earlier reply's decode steps wrote. So, with no request to
    serve, the scheduler prefills the latest such replies, and their next turns start sooner.
    """

    def __init__(self, executor: Executor, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.executor = executor
        self.limits = limits
        self.waiting: list[Request] = []
        self.running: list[Request] = []  # in order of admission, until their callers have finished reading
        self.failure: BaseException | None = None  # once set, it takes no more requests
        self._clock = clock
        self._spent: dict[Work, float] = {"decode": 0.0, "short prefill": 0.0, "long prefill": 0.0}
        self._steps = 0
        self._full_chunk = executor.runner.chunk
        self._kills = 0
        self._good_prompts = 0  # since the last kill
        self._decoded_replies: deque[DecodedReply] = deque(maxlen=limits.idle_prefills)
        self._idle_prefill: Request | None = None
        self._idle_since = clock()

    @property
    def has_delayed_work(self) -> bool:
        """Whether the mere passing of time may give `step` work, so that its caller must poll."""
        return bool(self.waiting or self._decoded_replies)

    @property
    def cache_bytes(self) -> int:
        """What the running requests' caches take. A stream that nobody reads counts as little as an idle session."""
        read_since = self._clock() - _STALLED_SECONDS
        counted = [request for request in self.running if not request.paused or request.last_read > read_since]
        return sum(map(self._bytes, counted))

    def add(self, request: Request) -> None:
        if self.failure:
            request.outputs.abort(self.failure)
            return
        request.last_read = self._clock()
        self.waiting.append(request)
        self._end_idle_prefill()

    def mark_read(self, request: Request, output: Output) -> None:
        """Note that a request's caller has read an output."""
        request.last_read = self._clock()
        request.mark_read(output)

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
                    ready["long prefill" if request.is_long else "short prefill"] = [request]
            if not ready:
                self._deliver()
                return self._step_idle_prefill()
            work = self._next_work(ready)
            with self._accounting(work, ready[work]):
                if work == "decode":
                    self._decode(batch)
                else:
                    self._prefill(ready[work][0])
            return True

    def finish(self, request: Request) -> None:
        """Take a request out, whether its caller has read all of it or has cancelled it."""
        for queue in self.waiting, self.running:
            if request in queue:
                queue.remove(request)
        if not request.is_started:
            return
        self._release(request)
        self._idle_since = self._clock()
        if request.sequence.pending_prefill:  # it was cancelled, and may be resumed, unless idle work takes it apart
            self._decoded_replies.clear()
        elif isinstance(request, GenerationRequest):
            self._note_decoded_reply(request)

    def stop(self, error: BaseException) -> None:
        """Give `error` to every request, and to all that come later."""
        self.failure = error
        for request in [*self.waiting, *self.running]:
            request.outputs.abort(error)
            with suppress(Exception):
                self.finish(request)
        self._decoded_replies.clear()
        with suppress(Exception):
            self._end_idle_prefill()

    # Admission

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
            prefilling = {other.is_long for other in self.running if other.prefill}
            if len(prefilling) == 2 or sum(not other.paused for other in self.running) >= self.limits.sequences:
                return
            request.is_long = request.new_tokens(self.executor) > self.executor.runner.chunk
            if request.is_long in prefilling:
                continue
            used = self.cache_bytes
            if used and used + self._bytes(request) > self.limits.cache_bytes:
                if request.overtaken >= _MAX_OVERTAKEN:
                    return
                too_large.append(request)
                continue
            for earlier in too_large:
                earlier.overtaken += 1
            self.waiting.remove(request)
            self.running.append(request)
            self._start(request)

    def _start(self, request: Request) -> None:
        request.is_started = True
        self.executor.prefix_cache.withdraw(request.sequence)
        try:
            request.start(self.executor)
        except BaseException as error:
            self._fail([request], error)

    def _release(self, request: Request) -> None:
        request.is_started = False
        request.prefill = None
        self.executor.prefix_cache.withdraw(request.sequence)
        with self.executor.running():
            try:
                request.finish(self.executor)
            except Exception as error:  # a write to the cache that no logit depended on has failed
                request.sequence.discard_state()
                self._recover(error)
                log.warning("A conversation's state was lost, so it will be read again. %s", translate_gpu_error(error))
            if not self.running:
                self.executor.idle()

    def _batch(self, free: int) -> list[GenerationRequest]:
        """The replies that take the next decode step. Once their caches outgrow the budget, only the oldest does."""
        ready = [r for r in self.running if isinstance(r, GenerationRequest) and not r.prefill and not r.paused]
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

    # Decoding

    def _decode(self, batch: list[GenerationRequest]) -> None:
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
            self._deliver()  # the last step's tokens: what callers do with them now costs the GPU no time
            mx.eval(*results)
        except BaseException as error:
            self._handle_failed_step(batch, error)
            return
        for request, tokens in choices.items():
            try:
                new = request.verify(cast(list[int], tokens.tolist()), rows[request])
                self.executor.commit(request.sequence, new)
            except InputError as error:  # of its grammar; the model has not been interrupted
                request.fail(error)
            except BaseException as error:
                request.may_retry = False  # its sampler may have moved on
                self._fail([request], error)

    def _propose(self, batch: list[GenerationRequest]) -> None:
        """Give the step's spare rows to one request's drafts. The requests take turns."""
        modes = (True, "auto") if len(batch) <= _MAX_BATCH_FOR_DRAFTS else (True,)
        willing = [request for request in batch if request.options.draft in modes]
        self._steps += 1
        drafting = willing[self._steps % len(willing)] if willing else None
        for request in batch:
            room = MAX_DECODE_TOKENS - len(batch) if request is drafting else 0
            request.propose(room, others=len(batch) - 1)

    def _sample(self, rows: dict[GenerationRequest, mx.array]) -> dict[GenerationRequest, mx.array]:
        """Each request's lazy choices. A request whose sampler fails is ended alone."""
        choices = {}
        for request, logits in rows.items():
            try:
                choices[request] = self.executor.sample(request.sampler, logits, request.drafts)
            except Exception as error:
                if gpu_failure(error):  # which may have corrupted the whole step
                    raise
                request.fail(error)
        return choices

    def _handle_failed_step(self, batch: list[GenerationRequest], error: BaseException) -> None:
        """Find whom a failed step's error belongs to. A step writes only past the caches' lengths, so it can repeat."""
        if len(batch) == 1 or gpu_failure(error):
            self._fail(batch, error)
            return
        self._recover(error)
        for request in batch:
            if not request.done:
                self._decode([request])

    def _deliver(self) -> None:
        for request in self.running:
            request.deliver()

    # Prefill

    def _prefill(self, request: Request) -> None:
        """One layer of one chunk."""
        assert request.prefill
        self._deliver()
        try:
            next(request.prefill)
        except StopIteration:
            request.prefill = None
            self._good_prompts += 1
            if self._good_prompts >= _PROMPTS_TO_RECOVER**self._kills:
                self.executor.runner.chunk = self._full_chunk
        except BaseException as error:
            remaining = request.length - request.sequence.cache.length
            self._fail([request], error)
            if not request.done:  # it is to be tried again
                self._shrink_chunk(remaining)

    def _shrink_chunk(self, remaining: int) -> None:
        """Halve the size of a killed prefill's chunk, which had `remaining` tokens to go."""
        runner = self.executor.runner
        failed = min(runner.chunk, remaining)
        if failed <= _MIN_CHUNK:  # so its size was not the cause
            return
        runner.chunk = max(failed // 2, _MIN_CHUNK)
        self._kills += 1
        self._good_prompts = 0
        log.warning(
            "The next prompts are read %s tokens at a time. --prefill-chunk %s always reads them that way.",
            f"{runner.chunk:,}",
            runner.chunk,
        )

    # Prefill in idle time

    def _note_decoded_reply(self, request: GenerationRequest) -> None:
        prompt = request.prompt
        length = request.read_length - len(prompt.ids)
        if request.scope and request.options.is_repeatable and prompt.keeps_reply and length and not request.error:
            # A retry of this turn still needs the snapshot at the end of its prompt.
            branch_points = (*prompt.branch_points, len(prompt.ids) - 1)
            whole = Prompt(list(request.sequence.tokens), turn_start=prompt.turn_start, branch_points=branch_points)
            self._decoded_replies.append(DecodedReply(whole, length, replace(request.scope, is_idle_work=True)))

    def _step_idle_prefill(self) -> bool:
        """Take the next step of prefilling an earlier reply, if one is due. Returns False if none is."""
        if self._idle_prefill:
            self._prefill(self._idle_prefill)
            if not self._idle_prefill.prefill:
                self._end_idle_prefill()
            return True
        is_idle = not self.running and not self.waiting and self._clock() - self._idle_since >= _IDLE_SECONDS
        if not is_idle or not self._decoded_replies:
            return False
        reply = self._decoded_replies.pop()
        request = PrefillRequest(self.executor.new_sequence(), reply.prompt, GenerationOptions(seed=0), reply.scope)
        # With one new token it has been prefilled since, and with more than the reply's its prompt has been evicted.
        if 1 < request.new_tokens(self.executor) <= reply.length + 1:
            request.may_retry = False  # nobody waits for it, so it is not worth the risk of a ban
            self._idle_prefill = request
            self._start(request)
            if request.error:
                self._end_idle_prefill()
        return True

    def _end_idle_prefill(self) -> None:
        if request := self._idle_prefill:
            self._idle_prefill = None
            self._release(request)

    # Failures and accounting

    def _fail(self, requests: Collection[Request], error: BaseException) -> None:
        """End the requests whose work has raised an error. State that it may have corrupted is dropped, never stored.

        If macOS has killed the work, each request is instead preempted once: it goes back to the head of the queue,
        and its state is computed again. There is no third try, as repeated kills get a process banned from the GPU.
        """
        for request in requests:
            self.executor.prefix_cache.withdraw(request.sequence)
            if isinstance(error, NotFinite):
                self.executor.discard(request.sequence)
            elif gpu_failure(error):
                request.sequence.discard_state()
        if not isinstance(error, NotFinite):
            self._recover(error)
        is_killed = isinstance(gpu_failure(error), CommandBufferKilled)
        preempted = []
        for request in [request for request in requests if not request.done]:
            if is_killed and request.may_retry:
                request.preempt()
                self.running.remove(request)
                preempted.append(request)
            else:
                request.fail(translate_gpu_error(error))
        if preempted:
            log.warning("macOS stopped the GPU's work, which is tried once more.")
            self.waiting[:0] = preempted

    def _recover(self, error: BaseException) -> None:
        """Prepare for other work after an error. If macOS has banned the process from the GPU, this raises."""
        if isinstance(gpu_failure(error), GPUBanned):
            for request in self.running:
                request.sequence.discard_state()
            raise error
        self.executor.recover(error)

    @contextmanager
    def _accounting(self, work: Work, requests: list[Request]) -> Iterator[None]:
        """Charge the block's time to a kind of work, and its reads of experts to every request that it serves."""
        experts = self.executor.expert_caches
        before = experts.counts if experts else (0, 0, 0)
        started = self._clock()
        yield
        self._spent[work] += self._clock() - started
        after = experts.counts if experts else before
        for request in requests:
            request.stats.expert_hits += after[0] - before[0]
            request.stats.expert_misses += after[1] - before[1]
            request.stats.bytes_read += after[2] - before[2]
            request.stats.peak_memory = mx.get_peak_memory()
