"""The executor: what the scheduler does to the model and to sequences' caches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

import mlx.core as mx

from ds4mlx.dspark.policy import Policy
from ds4mlx.engine.forward import Forward, ForwardPass, run_forward
from ds4mlx.engine.runner import ModelRunner, Segment
from ds4mlx.engine.sequence import Sequence
from ds4mlx.engine.store.prefix_cache import CacheScope, PrefixCache
from ds4mlx.offload.manager import ExpertCacheManager
from ds4mlx.sampling import Sampler

DecodeBatch = list[tuple[Sequence, list[int]]]
"""The sequences of a decode step, each with its drafts."""


class Executor:
    """The owner of the weights, and the scheduler's one way to run them.

    `DistributedExecutor` repeats each call on other ranks, and tests put a script in the model's place.
    """

    def __init__(
        self, runner: ModelRunner, context: int, prefix_cache: PrefixCache, expert_caches: ExpertCacheManager | None
    ) -> None:
        self.runner = runner
        self.prefix_cache = prefix_cache
        self.expert_caches = expert_caches
        self.draft_policy = Policy()
        self._empty_cache = runner.new_cache(context)

    @property
    def can_draft(self) -> bool:
        return self.runner.drafter is not None

    def new_sequence(self) -> Sequence:
        """An empty sequence. Its arrays are copied on write, so this does no MLX work and any thread may call it."""
        return Sequence(copy.deepcopy(self._empty_cache))

    def forward(self, sequence: Sequence, forward: Forward) -> ForwardPass:
        return run_forward(self.runner, sequence, forward)

    def draft(self, sequence: Sequence, noise: Callable[[int], mx.array | None]) -> tuple[list[int], list[float]]:
        """The drafter's tokens and confidences. `noise` gives the sampler's for a number of positions."""
        assert self.runner.drafter is not None
        tokens, _, confidences = self.runner.draft(sequence.cache, noise(self.runner.drafter.spec.block_size))
        mx.eval(tokens, confidences)
        return cast(list[int], tokens.tolist()), cast(list[float], confidences.tolist())

    def step(self, batch: DecodeBatch) -> mx.array:
        """The lazy logits of each sequence's last token and drafts. Their rows are written past the caches' lengths."""
        return self.runner.step([Segment(sequence.cache, [sequence.tokens[-1], *drafts]) for sequence, drafts in batch])

    def sample(self, sampler: Sampler, logits: mx.array, drafts: list[int]) -> mx.array:
        """One sequence's lazy choices: a token to follow its last, and one to follow each draft."""
        return sampler.choose(logits, drafts)

    def commit(self, sequence: Sequence, tokens: list[int]) -> None:
        """Keep a step's new tokens, and roll back its rejected drafts."""
        sequence.commit(tokens)

    def discard(self, sequence: Sequence) -> None:
        """Drop a sequence's state, which is corrupted, and keep its tokens."""
        sequence.discard_state()

    def finish(self, sequence: Sequence, length: int, max_rollback: int, scope: CacheScope | None) -> None:
        """End a generation as `Sequence.finish` does. With a scope, the prefix cache keeps its state."""
        sequence.finish(length, max_rollback)
        if scope:
            self.prefix_cache.insert(sequence, scope)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """End a forward pass that is no generation, with the sequence's first `length` tokens."""
        if length < len(sequence.tokens):
            mx.eval(sequence.cache.arrays)
            sequence.rewind(length)

    def recover(self, error: BaseException) -> None:
        """Make ready for other work after `error` has interrupted the model, or raise if that cannot be done."""
        with suppress(RuntimeError):  # command buffers that were still in flight may fail too
            mx.synchronize()
        if self.expert_caches:
            self.expert_caches.drain()

    def idle(self) -> None:
        """Leave no read of an expert under way, and record which were used."""
        if self.expert_caches:
            self.expert_caches.drain()
            self.expert_caches.remember()

    def close(self) -> None:
        """Let go of the weights and the cached prefixes."""
        self.prefix_cache.clear()
        del self.runner

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context of all of the scheduler's work, in which several ranks watch for a lost peer."""
        yield
