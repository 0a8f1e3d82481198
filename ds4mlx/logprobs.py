"""Log probabilities of tokens, under the model's own distribution: before any penalty, bias, filter or grammar."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.outputs import TokenLogprob
from ds4mlx.text.tokenizer import Tokenizer

_BLOCK_ROWS = 128  # their logits take 66 MB at the release's vocabulary, and sorting them some six times that

Scores = NDArray[np.float32]
"""The result of `score` on the host, or one token's part of it."""


def score(logits: mx.array, ids: Sequence[int], alternatives: int) -> mx.array:
    """Pairs of an id and its log probability under each row of `logits`: float32 [tokens, 1 + alternatives, 2].

    A row's first pair is for its token in `ids`, and the others are for the likeliest tokens, best first.
    """
    columns = mx.array(list(ids), mx.uint32)[:, None]
    if alternatives:
        columns = mx.concatenate([columns, mx.argsort(-logits, axis=1)[:, :alternatives]], axis=1)
    logprobs = mx.take_along_axis(logits, columns, axis=1) - mx.logsumexp(logits, axis=1, keepdims=True)
    return mx.stack([columns.astype(mx.float32), logprobs], axis=2)


def score_hidden_states(
    head: Callable[[mx.array], mx.array], hidden: mx.array, ids: Sequence[int], alternatives: int
) -> mx.array:
    """`score` of `head(hidden)`, a block of rows at a time, so that the logits of only one are ever in memory."""
    blocks = []
    for start in range(0, len(ids), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        blocks.append(score(head(hidden[rows]), ids[rows], alternatives))
        mx.eval(blocks[-1])
    return mx.concatenate(blocks)


def token_logprob(tokenizer: Tokenizer, scores: Scores) -> TokenLogprob:
    """One token's part of `score`, as callers get it."""
    own, *top = (TokenLogprob(int(token), value, tokenizer.token_bytes(int(token))) for token, value in scores.tolist())
    return TokenLogprob(own.id, own.logprob, own.bytes, tuple(top))
