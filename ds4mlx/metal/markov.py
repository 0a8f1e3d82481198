"""The drafter's Markov chain: each draft biases the logits of the next, with no trip to the host."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx

from ds4mlx.metal.matvec import linear
from ds4mlx.metal.op import Op
from ds4mlx.quant.matrix import DENSE, Matrix


class MarkovHead(NamedTuple):
    """Dense weights, in the dtype that they are stored in."""

    embed: mx.array  # [vocab, rank]
    head: mx.array  # [vocab, rank]
    confidence: mx.array  # [1, dim + rank]


def markov_chain(
    logits: mx.array, hidden: mx.array, noise: mx.array | None, first: mx.array, weights: MarkovHead
) -> tuple[mx.array, mx.array, mx.array]:
    """The drafts, int32 [block], their logits with the Markov term, and their raw confidences, float32 [block].

    `logits` and `noise` are float32 [block, vocab], `hidden` is [block, dim], and `first`, int32 [1], is the token
    before the first draft. A draft is the first argmax of its logits plus noise.
    """
    token, steps = first, []
    for i in range(len(logits)):
        memory = weights.embed[token].astype(mx.float32)
        biased = logits[i : i + 1] + linear(memory, Matrix(DENSE, weights.head), mx.float32)
        token = mx.argmax(biased if noise is None else biased + noise[i : i + 1], axis=1).astype(mx.int32)
        confidence = (mx.concatenate([hidden[i : i + 1], memory], axis=1) * weights.confidence).sum(axis=1)
        steps.append((token, biased, confidence))
    tokens, biased, confidence = (mx.concatenate(list(parts)) for parts in zip(*steps, strict=True))
    return tokens, biased, confidence


MARKOV_CHAIN = Op(markov_chain, row_args=0)
