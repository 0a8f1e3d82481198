"""Requests: the work that callers ask of the scheduler. Only the engine thread calls their methods."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from enum import Enum
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.dspark.speculation import Speculation
from ds4mlx.engine.executor import Executor
from ds4mlx.engine.forward import Forward
from ds4mlx.engine.sequence import SNAPSHOT_INTERVAL, NotFinite, Sequence
from ds4mlx.engine.store.prefix_cache import CacheScope
from ds4mlx.kv_cache.buffers import SPARE_ROWS
from ds4mlx.logprobs import Scores, score
from ds4mlx.metal.errors import to_numpy
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Progress, Stats
from ds4mlx.sampling import Sampler
from ds4mlx.streams import OutputQueue
from ds4mlx.text.prompt import Prompt

MAX_UNREAD = SPARE_ROWS - MAX_DECODE_TOKENS
"""A reply pauses with more unread tokens than this, so that a cancellation can always roll its cache back."""

_STORE_INTERVAL = 16384  # tokens of a prompt between writes to disk, so that a crash does not cost all of it


class Token(NamedTuple):
    """A generated token, with what it adds to the reply's stats once it is read."""

    id: int
    accepted: bool  # it was a draft
    step_tokens: int  # on a step's first token: how many rows the request had in that step. Otherwise 0
    seconds: float  # since decoding began
    scores: Scores | None = None  # its log probability and those of the alternatives


class PromptScores(NamedTuple):
    """The log probabilities of a prompt's tokens but the first."""

    scores: Scores


class Signal(Enum):
    """The two outputs that end a request."""

    END = "end"  # the model has no more to give, and the reader should now finish the request
    FINISHED = "finished"  # it has left the scheduler, and its state is in the prefix cache


Output = Progress | PromptScores | Token | mx.array | Signal


class Request:
    """Work on one sequence. The engine thread does it, and the caller's thread reads its `outputs`."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.outputs: OutputQueue[Output] = OutputQueue()
        self.stats = Stats()
        self.is_started = False  # it has changed its sequence, and `finish` has yet to be called
        self.prefill: Iterator[None] | None = None  # while that is under way; each item is one layer's work
        self.is_long = False  # that prefill is more than a chunk
        self.overtaken = 0  # by how many later requests, while it waited for memory
        self.may_retry = True  # if macOS kills its work
        self.done = False  # it needs no more of the model
        self.error: BaseException | None = None
        self.last_read = 0.0  # on the scheduler's clock

    @property
    def length(self) -> int:
        """How many tokens its KV cache must hold."""
        raise NotImplementedError

    @property
    def read_length(self) -> int:
        """How many tokens its sequence would keep if it were cancelled now: those that the caller has read."""
        raise NotImplementedError

    @property
    def paused(self) -> bool:
        """Whether it must wait for its caller before it takes another step."""
        return self.done

    def new_tokens(self, executor: Executor) -> int:
        """How many tokens it would prefill if it started now."""
        raise NotImplementedError

    def start(self, executor: Executor) -> None:
        """Set `prefill`. It is called again after `preempt`."""
        raise NotImplementedError

    def preempt(self) -> None:
        """Stop, as the sequence has lost its state. Its tokens stay, and `start` computes the state again."""
        self.deliver()
        self.prefill = None
        self.may_retry = False

    def deliver(self) -> None:
        """Put the last step's tokens into `outputs`. The scheduler calls this once the GPU has its next work."""

    def mark_read(self, output: Output) -> None:
        """Note that the caller has read an output."""

    def fail(self, error: BaseException) -> None:
        """End with an error, which the caller gets after the outputs that came before it."""
        self.deliver()
        self.done = True
        self.error = error
        self.prefill = None
        self.outputs.put(error)

    def finish(self, executor: Executor) -> None:
        """Leave the sequence holding just what the caller has read."""
        raise NotImplementedError


class ForwardRequest(Request):
    """Tokens to append to a sequence, as `Session.logits` and its like do. Its one output is that of `forward`."""

    def __init__(self, sequence: Sequence, ids: list[int], forward: Forward) -> None:
        super().__init__(sequence)
        self._ids = ids
        self._forward = forward
        self._old_length = len(sequence.tokens)
        self._is_read = False

    @property
    def length(self) -> int:
        return self._old_length + len(self._ids)

    @property
    def read_length(self) -> int:
        return self.length if self._is_read else self._old_length

    def new_tokens(self, executor: Executor) -> int:
        return self.length - self.sequence.cache.length

    def start(self, executor: Executor) -> None:
        self.sequence.tokens[self._old_length :] = self._ids
        self.prefill = self._run(executor)

    def mark_read(self, output: Output) -> None:
        self._is_read = True

    def finish(self, executor: Executor) -> None:
        executor.truncate(self.sequence, self.read_length)

    def _run(self, executor: Executor) -> Iterator[None]:
        result = yield from executor.forward(self.sequence, self._forward)  # type: ignore[misc]
        assert result is not None
        self.done = True
        self.outputs.put(result)


class PrefillRequest(Request):
    """The prefill of all of a prompt's tokens but the last, which is the first decode step's.

    It starts from the longest prefix that its sequence holds or, if it has a `scope`, that the prefix cache does.
    """

    def __init__(
        self, sequence: Sequence, prompt: Prompt, options: GenerationOptions, scope: CacheScope | None
    ) -> None:
        super().__init__(sequence)
        self.prompt = prompt
        self.options = options
        self.scope = scope
        self.stats.prompt_tokens = len(prompt.ids)
        self._ids = np.array(prompt.ids, np.int32)
        self._cached = 0  # the tokens that would need no prefill, as of the prefix cache's `_cache_version`
        self._cache_version: int | None = None

    @property
    def length(self) -> int:
        return len(self._ids)

    @property
    def read_length(self) -> int:
        return len(self._ids)

    def new_tokens(self, executor: Executor) -> int:
        cache = executor.prefix_cache
        if self._cache_version != cache.version and self.options.prompt_logprobs is None:
            self._cache_version = cache.version
            self._cached = self.sequence.resumable(self._ids, self.options.is_repeatable)
            if self.scope:
                self._cached = max(self._cached, cache.lookup(self._ids, self.scope, self.options.is_repeatable))
        return self.length - self._cached

    def start(self, executor: Executor) -> None:
        self.prefill = self._prefill(executor, self._reuse_prefix(executor))

    def preempt(self) -> None:
        super().preempt()
        self._cache_version = None

    def finish(self, executor: Executor) -> None:
        executor.finish(self.sequence, self.read_length, 0, self.scope)

    def _reuse_prefix(self, executor: Executor) -> Forward:
        """Give the sequence the prompt's tokens and the best cached state for them. Returns the pass that is left."""
        sequence = self.sequence
        prefilled_only = self.options.is_repeatable  # a decode step rounds otherwise than a prefill does
        shared_length = 0
        if self.options.prompt_logprobs is not None:  # a cache holds no logits
            sequence.rewind(0)
        elif self.scope:
            shared_length = executor.prefix_cache.match(sequence, self._ids, self.scope, prefilled_only)
        branch_points = (*sequence.set_prompt(self._ids, shared_length), *self.prompt.branch_points)
        sequence.images = self.prompt.images
        end = len(self._ids) - 1
        if self.scope:  # other requests can still use the prefix during this prefill
            sequence.seek(end, end, prefilled_only)
            executor.prefix_cache.publish(sequence, self.scope)
        return Forward(
            end, prefilled_only=prefilled_only, turn_start=self.prompt.turn_start, branch_points=branch_points
        )

    def _after_prefill(self) -> None:
        self.done = True
        self.outputs.put(Signal.END)

    def _prefill(self, executor: Executor, forward: Forward) -> Iterator[None]:
        sequence = self.sequence
        total = len(self._ids)
        started = time.perf_counter()
        reported = None
        stored = sequence.cache.length
        for covered in self._layers(executor, forward):
            sequence.check_finite()
            self.stats.prefill_seconds = time.perf_counter() - started
            if reported is None:
                self.stats.cached_tokens = covered
            if covered != reported and len(self.outputs) < MAX_UNREAD:  # a later report says all that this does
                self.outputs.put(Progress(covered, total))
                reported = covered
            if self.scope and sequence.cache.length - stored >= _STORE_INTERVAL:
                executor.prefix_cache.save(sequence.export_state(), self.scope)
                stored = sequence.cache.length
            yield
        sequence.check_finite()
        if self.scope:
            executor.prefix_cache.publish(sequence, self.scope)
        self.outputs.put(Progress(total, total))
        self._after_prefill()

    def _layers(self, executor: Executor, forward: Forward) -> Generator[int, None, None]:
        if (alternatives := self.options.prompt_logprobs) is None:
            yield from executor.forward(self.sequence, forward)
            return
        scores = yield from executor.forward(self.sequence, Forward(0, "scores", alternatives))
        assert scores is not None
        yield from executor.forward(self.sequence, forward)
        self.outputs.put(PromptScores(to_numpy(scores)))


class GenerationRequest(PrefillRequest):
    """A prompt's prefill and then its reply, which ends at the end token or when the sequence has `limit` tokens."""

    def __init__(
        self,
        sequence: Sequence,
        prompt: Prompt,
        options: GenerationOptions,
        scope: CacheScope | None,
        sampler: Sampler,
        limit: int,
    ) -> None:
        super().__init__(sequence, prompt, options, scope)
        self.sampler = sampler
        self.drafts: list[int] = []  # of the step under way
        self._limit = limit
        self._generated = 0
        self._read = 0  # of the generated tokens
        self._undelivered: list[Token | Signal] = []
        self._decoding_since = 0.0  # stays 0 until the prefill is through

    @property
    def length(self) -> int:
        return len(self._ids) + self._generated

    @property
    def read_length(self) -> int:
        return len(self._ids) + self._read

    @property
    def paused(self) -> bool:
        return self.done or self._generated - self._read > MAX_UNREAD

    def start(self, executor: Executor) -> None:
        if self._decoding_since:
            reply = self.sequence.tokens[len(self._ids) :]
            forward = self._reuse_prefix(executor)
            self.sequence.tokens.extend(reply)
            self.prefill = self._recompute(executor, forward._replace(output="replay"))
            return
        super().start(executor)
        mode = executor.can_draft and self.options.draft
        guess = partial(executor.draft, self.sequence, self.sampler.noise)
        self._speculation = Speculation(mode, executor.draft_policy, guess, self.prompt.ids)

    def propose(self, room: int, others: int) -> None:
        """Choose at most `room` drafts for a step that `others` other requests share."""
        # A step ends where a snapshot is due, so that drafting does not move the snapshots.
        until_snapshot = -self.length % SNAPSHOT_INTERVAL
        self.drafts = self._speculation.propose(min(room, self._limit - self.length - 1, until_snapshot), others)
        if self.sampler.constraint:
            self.drafts = self.sampler.constraint.legal(self.drafts)

    def verify(self, chosen: list[int], logits: mx.array) -> list[int]:
        """The step's new tokens, from the sampler's choices: the drafts that it chose too, and one more."""
        eos = self.sampler.eos_id
        new = self._speculation.verify(chosen)
        accepted = len(new) - 1
        if eos in new:
            del new[new.index(eos) + 1 :]
        if self.sampler.not_finite in new:
            raise NotFinite
        new = self.sampler.accept(new)
        alternatives = self.options.logprobs
        scores = None if alternatives is None else to_numpy(score(logits[: len(new)], new, alternatives))
        self._generated += len(new)
        seconds = time.perf_counter() - self._decoding_since
        for place, token in enumerate(new):
            step_tokens = len(chosen) if place == 0 else 0
            own_scores = None if scores is None else scores[place]
            self._undelivered.append(Token(token, place < accepted, step_tokens, seconds, own_scores))
        if new[-1] == eos or self.length >= self._limit:
            self.done = True
            self._undelivered.append(Signal.END)
        return new

    def deliver(self) -> None:
        for output in self._undelivered:
            self.outputs.put(output)
        self._undelivered.clear()

    def mark_read(self, output: Output) -> None:
        if isinstance(output, Token):
            self._read += 1

    def finish(self, executor: Executor) -> None:
        # Only a reply that was read to its end has used none of the ring buffers' spare rows to roll back.
        is_whole = self.done and not self.error and self._read == self._generated
        executor.finish(self.sequence, self.read_length, MAX_UNREAD if is_whole else 0, self.scope)

    def _after_prefill(self) -> None:
        self._decoding_since = time.perf_counter()

    def _recompute(self, executor: Executor, forward: Forward) -> Iterator[None]:
        """Rebuild the state of a reply that was preempted. Its caller sees only a pause."""
        for _ in executor.forward(self.sequence, forward):
            self.sequence.check_finite()
            yield
        self.sequence.check_finite()
