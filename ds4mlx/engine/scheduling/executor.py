"""What the scheduler does to the model and to sequences' caches."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import cast

import mlx.core as mx

from ds4mlx.engine.runner import ModelRunner, Segment
from ds4mlx.engine.state.prefix_cache import PrefixCache
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.offload.manager import ExpertCacheManager

DecodeBatch = list[tuple[Sequence, list[int]]]
"""The members of a decode step, each with its drafts."""


class Executor:
    """The scheduler's one way to run the model, so that `DistributedExecutor` can repeat each call on other ranks."""

    def __init__(
        self, runner: ModelRunner, prefix_cache: PrefixCache, expert_caches: ExpertCacheManager | None
    ) -> None:
        self.runner = runner
        self.prefix_cache = prefix_cache
        self.expert_caches = expert_caches

    def prefill(
        self, sequence: Sequence, boundaries: list[int], alternatives: int | None = None
    ) -> Generator[int, None, mx.array | None]:
        """Run all of a sequence's tokens but the last, which is the first step's, and yield the length covered.

        That leaves a snapshot just where a retry, or the next turn without this one's reasoning, departs from it.
        With a number of `alternatives`, it starts from the first token and returns the scores of all the others.
        """
        scores = None if alternatives is None else (yield from sequence.scores(1, alternatives))
        yield from sequence.prefill(len(sequence.tokens) - 1, boundaries)
        return scores

    def draft(self, sequence: Sequence, noise: Callable[[int], mx.array | None]) -> tuple[list[int], list[float]]:
        """The drafter's tokens and confidences. `noise` gives the sampler's for a number of positions."""
        assert self.runner.drafter is not None
        tokens, _, confidences = self.runner.draft(sequence.cache, noise(self.runner.drafter.spec.block_size))
        mx.eval(tokens, confidences)
        return cast(list[int], tokens.tolist()), cast(list[float], confidences.tolist())

    def step(self, batch: DecodeBatch) -> mx.array:
        """The lazy logits of each member's last token and drafts. Their rows are written past the caches' lengths."""
        return self.runner.step([Segment(sequence.cache, [sequence.tokens[-1], *drafts]) for sequence, drafts in batch])

    def commit(self, sequence: Sequence, tokens: list[int]) -> None:
        """Keep a step's new tokens, and roll back its rejected drafts."""
        sequence.commit(tokens)

    def discard(self, sequence: Sequence) -> None:
        """Drop a sequence's state, which is spoilt, and keep its tokens."""
        sequence.discard_state()

    def finish(self, sequence: Sequence, length: int, slack: int, store: bool) -> None:
        """End a generation at `length` tokens, as `Sequence.finish` does, and perhaps store it in the prefix cache."""
        sequence.finish(length, slack)
        if store:
            self.prefix_cache.insert(sequence)

    def recover(self, error: BaseException) -> None:
        """Make ready for other work after `error` has interrupted the model, or raise if that cannot be done."""
        self.runner.queued = None
        with suppress(RuntimeError):  # command buffers that were still in flight may fail too
            mx.synchronize()
        if self.expert_caches:
            self.expert_caches.drain()

    def idle(self) -> None:
        """Leave no read of an expert under way, and record which were used."""
        if self.expert_caches:
            self.expert_caches.drain()
            self.expert_caches.remember()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around everything that the scheduler does."""
        yield
