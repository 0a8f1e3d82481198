"""Requests: the work that one call on a session asks of the scheduler."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterable
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.dspark.policy import Policy
from ds4mlx.dspark.speculation import Drafting, Speculation
from ds4mlx.engine.events import Progress, Stats
from ds4mlx.engine.scheduling.executor import Executor
from ds4mlx.engine.state.sequence import SNAPSHOT_INTERVAL, NotFinite, Sequence
from ds4mlx.images.processor import Images
from ds4mlx.kv_cache.buffers import SPARE_ROWS
from ds4mlx.logprobs import Scores, score
from ds4mlx.metal.errors import to_numpy
from ds4mlx.sampling import Sampler

MAX_UNREAD = SPARE_ROWS - MAX_DECODE_TOKENS
"""A reply pauses with more unread tokens than this, so that a cancellation can always roll its cache back."""

_STORE_INTERVAL = 16384  # tokens of a prompt between writes to disk, so that a crash does not cost all of it


class Token(NamedTuple):
    """A generated token, with what it adds to the reply's stats once it is read."""

    id: int
    accepted: bool  # it was a draft
    step_tokens: int  # how many its step ran, if it is that step's first, and otherwise 0
    seconds: float  # since decoding began
    scores: Scores | None = None


class PromptScores(NamedTuple):
    """The scores of a prompt's tokens but the first."""

    scores: Scores


Output = Progress | PromptScores | Token | mx.array


class Request:
    """Work on one sequence. The engine thread does it, and the caller's thread takes its outputs with `read`."""

    def __init__(self, sequence: Sequence, stats: Stats) -> None:
        self.sequence = sequence
        self.stats = stats
        self.prefill: Generator[None, None, None] | None = None  # from its start until it is through
        self.long = False  # whether that prefill is more than a chunk
        self.overtaken = 0  # by how many later requests, while it waited for memory
        self.done = False  # it needs no more of the model
        self.failed = False
        self.last_read = time.monotonic()
        self.aborted: BaseException | None = None
        self._outputs: SimpleQueue[Output | BaseException | None] = SimpleQueue()

    # On the caller's thread

    def read(self) -> Output | None:
        """The next output, or None after the last. It waits for one, and raises the error that ended the request."""
        output = self.aborted or self._outputs.get()
        self.last_read = time.monotonic()
        if isinstance(output, BaseException):
            raise output
        return output

    def abort(self, error: BaseException) -> None:
        """Make `read` raise `error` from now on, even in a thread that is waiting."""
        self.aborted = error
        self._outputs.put(error)

    @property
    def has_output(self) -> bool:
        return not self._outputs.empty()

    # On the engine thread

    @property
    def length(self) -> int:
        """The tokens that its cache must hold."""
        raise NotImplementedError

    @property
    def paused(self) -> bool:
        """Whether it must wait for its caller before it takes another step."""
        return self.done

    def new_tokens(self, executor: Executor) -> int:
        """How many tokens it would prefill if it started now."""
        raise NotImplementedError

    def start(self, executor: Executor) -> None:
        """Set `prefill`. It is called again if the sequence's state is lost."""
        raise NotImplementedError

    def deliver(self) -> None:
        """Hand the caller what has been held back."""

    def fail(self, error: BaseException) -> None:
        self.deliver()
        self.done = True
        self.failed = True
        self.prefill = None
        self._outputs.put(error)

    def finish(self, executor: Executor) -> None:
        """Leave the sequence holding just what the caller has read."""
        raise NotImplementedError


class DecodeRequest(Request):
    """A reply to the prompt `ids`, which ends at the token `eos` or when the sequence has `limit` tokens.

    Unless `shared`, it neither draws on the prefix cache nor adds to it. `turn` is where the last message begins,
    and `forks` are other places where later prompts are likely to depart from this one.
    """

    def __init__(
        self,
        sequence: Sequence,
        ids: list[int],
        sampler: Sampler,
        stats: Stats,
        *,
        limit: int,
        eos: int,
        draft: Drafting,
        policy: Policy,
        shared: bool = False,
        turn: int = 0,
        forks: Iterable[int] = (),
        images: Images | None = None,
    ) -> None:
        super().__init__(sequence, stats)
        self.ids = ids
        self.sampler = sampler
        self.draft = draft
        self.drafts: list[int] = []  # of the step under way
        self._prompt = np.array(ids, np.int32)
        self._images = images or {}
        self._limit = limit
        self._eos = eos
        self._policy = policy
        self._shared = shared
        self._turn = turn
        self._forks = tuple(forks)
        self._generated = 0
        self._delivered = 0  # counted by the caller's thread, as it reads
        self._held: list[Token | None] = []
        self._lookup = (-1, 0)  # the prefix cache's version, and the new tokens that it left
        self._decoding_since = 0.0
        stats.prompt_tokens = len(ids)

    def read(self) -> Output | None:
        output = super().read()
        if isinstance(output, Token):
            self._delivered += 1
            self.stats.generated_tokens += 1
            self.stats.accepted += output.accepted
            self.stats.decode_seconds = output.seconds
            if output.step_tokens:
                self.stats.steps += 1
                self.stats.drafted += output.step_tokens - 1
        return output

    @property
    def delivered_length(self) -> int:
        """The length of the prompt and of the tokens that the caller has read."""
        return len(self.ids) + self._delivered

    @property
    def length(self) -> int:
        return len(self.ids) + self._generated

    @property
    def paused(self) -> bool:
        return self.done or self._generated - self._delivered > MAX_UNREAD

    def new_tokens(self, executor: Executor) -> int:
        if self.sampler.params.prompt_logprobs is not None:
            return len(self.ids)
        cache = executor.prefix_cache
        if self._lookup[0] != cache.version:
            held = cache.lookup(self._prompt) if self._shared else 0
            self._lookup = (cache.version, len(self.ids) - max(held, self.sequence.reusable(self._prompt)))
        return self._lookup[1]

    def start(self, executor: Executor) -> None:
        shared_length = 0
        if self.sampler.params.prompt_logprobs is not None:  # a cache holds no logits
            self.sequence.rewind(0)
        elif self._shared:
            shared_length = executor.prefix_cache.match(self.sequence, self._prompt)
        boundaries = [*self.sequence.adopt(self._prompt, self._turn, shared_length), *self._forks]
        self.sequence.images = self._images
        if self._shared:  # what it has taken over stays on offer during its prefill
            self.sequence.seek(len(self.ids) - 1, len(self.ids) - 1)
            executor.prefix_cache.publish(self.sequence, self._prompt)
        guess = None if executor.runner.drafter is None else partial(executor.draft, self.sequence, self.sampler.noise)
        self._speculation = Speculation(self.draft, self._policy, guess, self.ids)
        self.prefill = self._prefill(executor, boundaries)

    def propose(self, room: int, others: int) -> None:
        """Choose at most `room` drafts for a step that has `others` other members."""
        # A step ends where a snapshot is due, so that drafting does not move the snapshots.
        until_snapshot = -self.length % SNAPSHOT_INTERVAL
        self.drafts = self._speculation.propose(min(room, self._limit - self.length - 1, until_snapshot), others)
        if self.sampler.constraint:
            self.drafts = self.sampler.constraint.legal(self.drafts)

    def verify(self, chosen: list[int], logits: mx.array) -> list[int]:
        """The step's new tokens, from the sampler's choices: the drafts that it chose too, and one more."""
        new = self._speculation.verify(chosen)
        accepted = len(new) - 1
        if self._eos in new:
            del new[new.index(self._eos) + 1 :]
        if self.sampler.not_finite in new:
            raise NotFinite
        new = self.sampler.accept(new)
        alternatives = self.sampler.params.logprobs
        scores = None if alternatives is None else to_numpy(score(logits[: len(new)], new, alternatives))
        self._generated += len(new)
        seconds = time.perf_counter() - self._decoding_since
        for place, token in enumerate(new):
            own_scores = None if scores is None else scores[place]
            self._held.append(Token(token, place < accepted, 0 if place else len(chosen), seconds, own_scores))
        if new[-1] == self._eos or self.length >= self._limit:
            self.done = True
            self._held.append(None)
        return new

    def deliver(self) -> None:
        for token in self._held:
            self._outputs.put(token)
        self._held.clear()

    def finish(self, executor: Executor) -> None:
        # A reply that was read to its end never ran ahead of its reader, and so has spare rows left.
        whole = self.done and not self.failed and self._delivered == self._generated
        executor.finish(self.sequence, self.delivered_length, MAX_UNREAD if whole else 0, self._shared)

    def _prefill(self, executor: Executor, boundaries: list[int]) -> Generator[None, None, None]:
        sequence = self.sequence
        disk = executor.prefix_cache.disk if self._shared else None
        total = len(self.ids)
        started = time.perf_counter()
        reported = None
        stored = sequence.cache.length
        for covered in self._layers(executor, boundaries):
            sequence.check_finite()
            self.stats.prefill_seconds = time.perf_counter() - started
            if reported is None:
                self.stats.cached_tokens = covered
            if covered != reported and self._outputs.qsize() < MAX_UNREAD:  # a later report says all that this does
                self._outputs.put(Progress(covered, total))
                reported = covered
            if disk and sequence.cache.length - stored >= _STORE_INTERVAL:
                disk.insert(sequence.export_state())
                stored = sequence.cache.length
            yield
        sequence.check_finite()
        if self._shared:
            executor.prefix_cache.publish(sequence, self._prompt)
        self._outputs.put(Progress(total, total))
        self._decoding_since = time.perf_counter()

    def _layers(self, executor: Executor, boundaries: list[int]) -> Generator[int, None, None]:
        scores = yield from executor.prefill(self.sequence, boundaries, self.sampler.params.prompt_logprobs)
        if scores is not None:
            self._outputs.put(PromptScores(to_numpy(scores)))
