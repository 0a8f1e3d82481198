"""The one generation loop, under chat, the server and `generate`."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from typing import cast

import mlx.core as mx

from ds4mlx.dspark.speculation import Guess, Speculation
from ds4mlx.engine.events import Progress, Stats
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.sampling import Sampler

_SNAPSHOT_INTERVAL = 2048  # tokens of a reply


def prefill(sequence: Sequence, boundary: int, stats: Stats) -> Generator[Progress, None, None]:
    """Run all of the sequence's tokens but the last, which is the first step's.

    That leaves a snapshot just where a retry, or the next turn without this one's reasoning, departs from this prompt.
    """
    total = len(sequence.tokens)
    started = time.perf_counter()
    reported = None
    stats.prompt_tokens = total
    for done in sequence.prefill(total - 1, boundary):
        stats.prefill_seconds = time.perf_counter() - started
        if reported is None:
            stats.cached_tokens = done
        if done != reported:
            yield Progress(reported := done, total)
    yield Progress(total, total)


def decode(
    sequence: Sequence,
    sampler: Sampler,
    speculate: Callable[[Guess | None], Speculation],
    limit: int,
    eos: int,
    stats: Stats,
) -> Generator[int, None, None]:
    """Yield tokens until `eos`, or until the sequence has `limit`. However it ends, the sequence holds just those.

    A step waits for the GPU once, for its choices, and a drafted step once more, for its drafts. The next step is
    queued before a step's tokens are yielded, so whatever the caller does with them costs the GPU no time.
    """
    runner = sequence.runner
    cache = sequence.cache
    tokens = sequence.tokens
    started = time.perf_counter()
    delivered = len(tokens)

    def guess() -> tuple[list[int], list[float]]:
        assert runner.drafter is not None
        drafts, _, confidence = runner.draft(cache, sampler.noise(runner.drafter.spec.block_size))
        mx.eval(drafts, confidence)
        return cast(list[int], drafts.tolist()), cast(list[float], confidence.tolist())

    def queue_step() -> mx.array:
        drafts = speculation.propose(room=limit - len(tokens) - 1)
        chosen = sampler.choose(sequence.step([tokens[-1], *drafts]), drafts)
        mx.async_eval(chosen, cache.arrays)  # a write that no logit depends on would otherwise pile up, unevaluated
        return chosen

    speculation = speculate(None if runner.drafter is None else guess)
    try:
        step: mx.array | None = queue_step()
        while step is not None:
            new = speculation.verify(cast(list[int], step.tolist()))
            drafted = len(step) - 1
            kept = len(new) - 1
            if eos in new:
                del new[new.index(eos) + 1 :]
            sampler.accept(new)
            tokens += new
            cache.move(len(tokens) - 1)  # the rejected drafts' rows stay past the length: that is all of rollback
            if len(tokens) % _SNAPSHOT_INTERVAL < len(new):
                sequence.mark()
            step = None if new[-1] == eos or len(tokens) >= limit else queue_step()
            stats.steps += 1
            stats.drafted += drafted
            for place, token in enumerate(new):
                delivered += 1
                stats.generated_tokens += 1
                stats.accepted += place < kept
                stats.decode_seconds = time.perf_counter() - started
                yield token
    finally:
        mx.eval(cache.arrays)
        sequence.rewind(delivered)
        sequence.mark()
