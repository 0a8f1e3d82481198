"""Forward passes over the tokens that a sequence holds. They are generators, and yield between layers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.engine.prefill import Chunk, LayerwisePrefill
from ds4mlx.engine.runner import ModelRunner, Segment
from ds4mlx.engine.sequence import Sequence
from ds4mlx.kv_cache.sequence_state import Landmarks
from ds4mlx.logprobs import score_hidden_states
from ds4mlx.models.block import ForwardState

ForwardPass = Generator[int, None, mx.array | None]
"""Yields the length that it has covered, first before any work and then after each layer. Returns its output."""


class Forward(NamedTuple):
    """A forward pass: prefill the first `start` tokens, and then compute `output` for the others.

    The outputs are "logits" [tokens, vocab], "hidden_states" [tokens, hidden], and "scores", the log probabilities
    of each token after `start`. "replay" has no output: it takes a reply's tokens but the last through decode steps,
    which gives their KV rows the bits that generating them gave.

    It holds only JSON values, so that it can be sent to other ranks.
    """

    start: int
    output: Literal["logits", "hidden_states", "scores", "replay"] | None = None
    alternatives: int = 0  # for each of the scores
    prefilled_only: bool = False  # rows that decode steps wrote are computed again
    turn_start: int = 0  # as in Landmarks: the prefill leaves a snapshot there
    branch_points: tuple[int, ...] = ()  # the same


def run_forward(runner: ModelRunner, sequence: Sequence, forward: Forward) -> ForwardPass:
    yield from _prefill(runner, sequence, forward)
    end = len(sequence.tokens)
    match forward.output:
        case "logits" if end - forward.start <= MAX_DECODE_TOKENS and min(sequence.tokens[forward.start :]) >= 0:
            return _step_logits(runner, sequence, end)  # a step takes no image
        case "logits":
            return (yield from _outputs(runner, sequence, runner.model.logits, end))
        case "hidden_states":
            return (yield from _outputs(runner, sequence, runner.model.hidden_states, end))
        case "scores":
            return (yield from _scores(runner, sequence, forward.alternatives))
        case "replay":
            while sequence.cache.length < end - 1:
                _step_logits(runner, sequence, min(sequence.cache.length + MAX_DECODE_TOKENS, end - 1))
                yield sequence.cache.length
    return None


def _prefill(runner: ModelRunner, sequence: Sequence, forward: Forward) -> Iterator[int]:
    """Prefill up to `forward.start` from the nearest state, and leave a snapshot at each of the landmarks."""
    end = forward.start
    sequence.seek(end, end, forward.prefilled_only)
    sequence.landmarks = Landmarks(forward.turn_start, end, tuple(forward.branch_points))
    if pending := sequence.pending_prefill:
        yield pending.covered
        start, min_prompt_length = pending.end, pending.chunks[-1].whole_at or 0
    else:
        yield sequence.cache.length
        start, min_prompt_length = sequence.cache.length, sequence.cache.min_prompt_length
    earliest = max(start + 1, min_prompt_length)
    cuts = sorted({length for length in sequence.landmarks.lengths if earliest <= length < end})
    chunks = [chunk for a, b in pairwise([start, *cuts, end]) for chunk in _chunks(runner, a, b, whole_at=b)]
    for layerwise in _layerwise_prefills(runner, sequence, chunks, pending):
        sequence.pending_prefill = layerwise
        for _ in layerwise.run():
            yield layerwise.covered
        _commit(sequence, layerwise)
    sequence.take_snapshot()


def _step_logits(runner: ModelRunner, sequence: Sequence, end: int) -> mx.array:
    """The logits of the few tokens from the cache's length to `end`, by one decode step."""
    cache = sequence.cache
    sequence.check_finite()
    logits = runner.step([Segment(cache, sequence.tokens[cache.length : end])])
    sequence.checksum = logits.max()
    mx.eval(logits, sequence.checksum, cache.arrays)
    sequence.check_finite()
    sequence.keep_decoded(end)
    return logits


def _scores(runner: ModelRunner, sequence: Sequence, alternatives: int) -> Generator[int, None, mx.array]:
    """The scores of the tokens that follow the first unprocessed one. The last token stays ahead of the cache."""
    model = runner.model

    def output(state: ForwardState) -> mx.array:
        span = state.batch.spans[0]
        following = sequence.tokens[span.start + 1 : span.end + 1]
        return score_hidden_states(model.head, model.hidden_states(state), following, alternatives)

    end = len(sequence.tokens) - 1
    if sequence.cache.length == end:
        return mx.array(np.zeros((0, 1 + alternatives, 2), np.float32))
    return (yield from _outputs(runner, sequence, output, end))


def _outputs(
    runner: ModelRunner, sequence: Sequence, output: Callable[[ForwardState], mx.array], end: int
) -> Generator[int, None, mx.array]:
    """Take the tokens from the cache's length to `end` through every layer, and join each chunk's `output`."""
    parts = []
    chunks = _chunks(runner, sequence.cache.length, end, whole_at=None)
    for layerwise in _layerwise_prefills(runner, sequence, chunks, None):
        for _ in layerwise.run():
            yield layerwise.covered
        parts += layerwise.outputs(output)
        mx.eval(parts)
        _commit(sequence, layerwise)
    outputs = mx.concatenate(parts)
    sequence.checksum = outputs.max()
    mx.eval(outputs, sequence.checksum)
    sequence.check_finite()
    return outputs


def _chunks(runner: ModelRunner, start: int, end: int, whole_at: int | None) -> list[Chunk]:
    size = runner.chunk
    return [Chunk(first, min(first + size, end), whole_at) for first in range(start, end, size)]


def _layerwise_prefills(
    runner: ModelRunner, sequence: Sequence, chunks: list[Chunk], layerwise: LayerwisePrefill | None
) -> Iterator[LayerwisePrefill]:
    """`layerwise`, if there is one, then the chunks in groups, each made in time to read its Engram rows ahead."""
    groups: list[list[Chunk]] = []
    for chunk in chunks:
        if groups and chunk.end - groups[-1][0].start <= runner.layerwise:
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    if chunks:
        sequence.cache.reserve(chunks[-1].end + MAX_DECODE_TOKENS)
    for group in groups:
        # A session keeps its cancelled prefill, which must not keep the weights once the engine is closed.
        following = LayerwisePrefill(weakref.proxy(runner), sequence.cache, group, sequence.images)
        if layerwise:
            layerwise.following = following
            yield layerwise
        layerwise = following
    if layerwise:
        layerwise.following = None
        yield layerwise
        mx.clear_cache()  # a chunk's scratch is gigabytes, which MLX would keep for the next


def _commit(sequence: Sequence, layerwise: LayerwisePrefill) -> None:
    sequence.pending_prefill = None
    earlier = 0 if sequence.checksum is None else sequence.checksum
    sequence.checksum = layerwise.checksum() + earlier
    mx.eval(sequence.checksum)
    sequence.add_snapshots(layerwise.commit())
