"""Choosing tokens.

A sample is the argmax of the filtered logits plus Gumbel noise, and the noise is a function of the seed and the
position alone. So a token does not depend on how many were chosen with it, and the drafter can use the same noise to
guess what the model will draw: drafting changes the speed and never the tokens.
"""

from __future__ import annotations

import hashlib
import math
import secrets
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain

import mlx.core as mx
import numpy as np

from ds4mlx.errors import InputError
from ds4mlx.grammar.constraint import Constraint, ReplyGrammar
from ds4mlx.options import GenerationOptions

_UNWANTED = -1e30  # finite, so that a grammar which allows nothing but the end token still gets it


class Sampler:
    """The sampler of one reply: its options, its position, its place in the grammar and the penalties' counts."""

    def __init__(
        self,
        options: GenerationOptions,
        vocab: int,
        prompt: Sequence[int],
        grammar: ReplyGrammar | None = None,
        eos_id: int = -1,
    ) -> None:
        self.options = options
        self.vocab = vocab
        self.eos_id = eos_id
        self.not_finite = vocab  # what `choose` gives, in place of a token, for logits that hold NaN or infinity
        self.seed = secrets.randbits(64) if options.seed is None else options.seed
        self.position = len(prompt)  # of the next token
        self.constraint = Constraint(grammar) if grammar else None
        self._earliest_end = math.inf if options.ignore_eos else len(prompt) + options.min_tokens
        self._bias = _dense_bias(options.logit_bias, vocab) if options.logit_bias else None
        self._counts = np.zeros(vocab, np.float32)  # of each token in the reply
        self._recent = None
        if options.repetition_penalty != 1:
            self._recent = _RecentTokens(prompt, vocab, options.repetition_context_size)

    def noise(self, count: int) -> mx.array | None:
        """What is added to the logits of the next `count` tokens, [count, vocab]; nothing at temperature 0."""
        if not self.options.temperature:
            return None
        names = (f"{self.seed} {self.position + i}".encode() for i in range(count))
        keys = np.frombuffer(b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names), "<u4")
        gumbel = mx.vmap(lambda key: mx.random.gumbel((self.vocab,), key=key))(mx.array(keys.reshape(count, 2)))
        return gumbel * self.options.temperature

    def choose(self, logits: mx.array, drafts: Sequence[int] = ()) -> mx.array:
        """A token for each row of `logits`. Row i is chosen as if the first i `drafts` had been."""
        finite = mx.abs(logits.max(axis=1)) < math.inf
        if self._recent:
            factor = self.options.repetition_penalty
            penalized = mx.where(logits > 0, logits / factor, logits * factor)
            logits = mx.where(mx.array(self._recent.masks(drafts)), penalized, logits)
        if self.options.presence_penalty or self.options.frequency_penalty:
            logits = self._penalize_reply(logits, drafts)
        if self.position < self._earliest_end:
            too_early = mx.arange(len(logits))[:, None] < min(self._earliest_end - self.position, len(logits))
            logits = mx.where(too_early & (mx.arange(self.vocab) == self.eos_id), _UNWANTED, logits)
        if self._bias is not None:
            logits = logits + mx.array(self._bias)
        if self.constraint and (allowed := self.constraint.allowed(drafts)) is not None:
            logits = mx.where(mx.array(allowed), logits, -mx.inf)
        if (noise := self.noise(len(logits))) is not None:
            logits = self._filter(logits) + noise
        return mx.where(finite, mx.argmax(logits, axis=1), self.not_finite)

    def accept(self, tokens: list[int]) -> list[int]:
        """Advance, and return the tokens that the reply keeps, as `Constraint.accept` does."""
        if self.constraint:
            tokens = self.constraint.accept(tokens)
        self.position += len(tokens)
        for token in tokens:
            self._counts[token] += 1
            if self._recent:
                self._recent.append(token)
        return tokens

    def _penalize_reply(self, logits: mx.array, drafts: Sequence[int]) -> mx.array:
        options = self.options
        counts = np.tile(self._counts, (len(logits), 1))
        for row, token in enumerate(drafts, 1):
            counts[row:, token] += 1
        times = mx.array(counts)
        return logits - options.presence_penalty * (times > 0) - options.frequency_penalty * times

    def _filter(self, logits: mx.array) -> mx.array:
        """-inf for the tokens that are ruled out. Each filter is a floor under the logits, so the best always stays."""
        options = self.options
        floor = None
        if options.top_p < 1 or 0 < options.top_k < self.vocab:
            best = -mx.sort(-logits, axis=1)[:, : min(options.top_k, self.vocab) or None]
            mass = mx.softmax((best - best[:, :1]) / max(options.temperature, 1e-30), axis=1)
            outside = mx.cumsum(mass, axis=1, inclusive=False) >= (options.top_p if options.top_p < 1 else math.inf)
            floor = mx.where(outside, best[:, :1], best).min(axis=1, keepdims=True)
        if options.min_p:
            least = logits.max(axis=1, keepdims=True) + options.temperature * math.log(options.min_p)
            floor = least if floor is None else mx.maximum(floor, least)
        return logits if floor is None else mx.where(logits >= floor, logits, -mx.inf)


class _RecentTokens:
    """The tokens that the repetition penalty covers: the latest `size` of the prompt and the reply, or all of them."""

    def __init__(self, prompt: Sequence[int], vocab: int, size: int | None) -> None:
        self._size = sys.maxsize if size is None else min(size, sys.maxsize)
        self._tokens = deque((token for token in prompt if token >= 0), self._size)  # images have negative ids
        self._counts = np.bincount(np.array(self._tokens, np.int64), minlength=vocab)

    def append(self, token: int) -> None:
        self._counts[token] += 1
        if len(self._tokens) == self._size:
            self._counts[self._tokens[0] if self._tokens else token] -= 1
        self._tokens.append(token)

    def masks(self, drafts: Sequence[int]) -> np.ndarray:
        """Which tokens are covered now, and after each draft: [1 + drafts, vocab]."""
        counts = self._counts.copy()
        masks = [counts > 0]
        oldest_first = chain(self._tokens, drafts)
        for length, token in enumerate(drafts, len(self._tokens) + 1):
            counts[token] += 1
            if length > self._size:
                counts[next(oldest_first)] -= 1
            masks.append(counts > 0)
        return np.stack(masks)


def _dense_bias(bias: Mapping[int, float], vocab: int) -> np.ndarray:
    if max(bias) >= vocab:
        raise InputError(f"logit_bias names token {max(bias)}, but token ids go from 0 to {vocab - 1}.")
    dense = np.zeros(vocab, np.float32)
    dense[list(bias)] = list(bias.values())
    return dense
