"""The drafter's Markov chain: each draft biases the logits of the next, with no trip to the host."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import Launch, Launcher, Shape
from ds4mlx.metal.op import Arguments, Op, close
from ds4mlx.metal.ops.matvec import linear
from ds4mlx.quant.matrix import DENSE, Matrix

_Chain = tuple[mx.array, mx.array, mx.array]
_THREADS = 256  # and tokens, for each threadgroup


class MarkovHead(NamedTuple):
    """The drafter's Markov and confidence weights: dense, in the dtype that they are stored in."""

    embed: mx.array  # [vocab, rank]
    head: mx.array  # [vocab, rank]
    confidence: mx.array  # [1, dim + rank]


def markov_chain(
    logits: mx.array, hidden: mx.array, noise: mx.array | None, first: mx.array, weights: MarkovHead
) -> _Chain:
    """The drafts, int32 [block], their logits with the Markov term, and their raw confidences, float32 [block].

    `logits` and `noise` are float32 [block, vocab], `hidden` is [block, dim], and `first`, int32 [1], is the token
    before the first draft. A draft is the first argmax of its logits plus noise.
    """
    token = first
    steps = []
    for i in range(len(logits)):
        memory = weights.embed[token].astype(mx.float32)
        biased = logits[i : i + 1] + linear(memory, Matrix(DENSE, weights.head), mx.float32)
        token = mx.argmax(biased if noise is None else biased + noise[i : i + 1], axis=1).astype(mx.int32)
        confidence = (mx.concatenate([hidden[i : i + 1], memory], axis=1) * weights.confidence).sum(axis=1)
        steps.append((token, biased, confidence))
    tokens, biased, confidence = (mx.concatenate(list(parts)) for parts in zip(*steps, strict=True))
    return tokens, biased, confidence


def _launch(
    gpu: Launcher, logits: mx.array, hidden: mx.array, noise: mx.array | None, first: mx.array, weights: MarkovHead
) -> _Chain:
    embed, head, confidence = weights
    shared = [logits, embed, head] if noise is None else [logits, embed, head, noise]
    state = [first]
    for draft in range(len(logits)):
        state = gpu(_plan_step, embed.shape, draft, noise is not None)(shared + state)
    biased, bids = state
    launch = gpu(_plan_drafts, embed.shape, hidden.shape, hidden.dtype)
    drafts, confidences = launch([bids, first, hidden, embed, confidence])
    return drafts, biased, confidences


def _sizes(table: Shape) -> dict[str, int]:
    vocab, rank = table
    return {"VOCAB": vocab, "RANK": rank, "THREADS": _THREADS, "PARTS": math.ceil(vocab / _THREADS)}


def _plan_step(table: Shape, draft: int, noisy: bool) -> Launch | None:
    if table[1] % 4:  # the kernels load four channels at a time
        return None
    sizes = _sizes(table)
    state = ("earlier_logits", "earlier_bids") if draft else ("first",)
    return Launch(
        "markov_step",
        inputs=("logits", "embed", "head") + (("noise",) if noisy else ()) + state,
        outputs={"biased": ((draft + 1, table[0]), mx.float32), "bids": ((draft + 1, sizes["PARTS"], 2), mx.uint32)},
        constants=sizes | {"FOLLOWS": draft > 0, "NOISY": noisy},
        threadgroups=(sizes["PARTS"], 1, 1),
        threads=_THREADS,
    )


def _plan_drafts(table: Shape, hidden: Shape, dtype: mx.Dtype) -> Launch:
    block, dim = hidden
    return Launch(
        "markov_drafts",
        inputs=("bids", "first", "hidden", "embed", "weight"),
        outputs={"drafts": ((block,), mx.int32), "confidence": ((block,), mx.float32)},
        constants={**_sizes(table), "T": dtype, "DIM": dim},
        threadgroups=(block, 1, 1),
        threads=_THREADS,
    )


def _agrees(got: _Chain, expected: _Chain, args: Arguments) -> bool:
    """A near-tie may go either way, and the chains then part, so they are compared as far as that draft."""
    drafts, logits, _ = got
    if not ((drafts >= 0) & (drafts < logits.shape[1])).all():
        return False
    end = next((i + 1 for i in range(len(drafts)) if drafts[i] != expected[0][i]), len(drafts))
    noise = args[2]
    merits = (expected[1] if noise is None else expected[1] + noise)[:end]
    ours = mx.take_along_axis(merits, drafts[:end, None], axis=1)
    same = close((logits[:end], got[2][:end]), (expected[1][:end], expected[2][:end]), args)
    return same and close(ours, merits.max(axis=1, keepdims=True), args)


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    """A chain has the length of the drafter's block, whatever `rows` is."""
    if not config.draft:
        return
    draw = RandomInputs()
    block = config.draft.block_size
    rank = config.draft.markov_rank
    vocab = config.vocab_size
    dim = config.hidden_size
    embed, head = (draw.normal(vocab, rank, dtype=mx.bfloat16, spread=rank**-0.25) for _ in range(2))
    weights = MarkovHead(embed, head, draw.normal(1, dim + rank, dtype=mx.bfloat16, spread=dim**-0.5))
    for noise in None, draw.normal(block, vocab):
        yield draw.normal(block, vocab), draw.normal(block, dim, dtype=dtype), noise, mx.array([vocab - 1]), weights


MARKOV_CHAIN = Op(
    markov_chain,
    row_args=0,
    launch=_launch,
    examples=_examples,
    agrees=_agrees,
    activations=(0, 1),
)
