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
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import numpy as np

from ds4mlx.errors import InputError
from ds4mlx.grammar.constraint import Constraint, ReplyGrammar
from ds4mlx.logprobs import MAX_ALTERNATIVES

_MAX_BIAS = 1e4  # more would do no more, and would round the logits away


@dataclass(frozen=True)
class SamplingParams:
    """How to sample. Penalties and biases apply first, then the grammar, the temperature, top-k, top-p and min-p."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0  # divides the logit of any earlier token, or multiplies it if it is negative
    presence_penalty: float = 0.0  # is taken from the logit of any token of the reply
    frequency_penalty: float = 0.0  # likewise, for each time that it occurs
    logit_bias: Mapping[int, float] | None = None  # is added to the logits, by token id
    logprobs: int | None = None  # report each new token's log probability, with this many alternatives
    prompt_logprobs: int | None = None  # likewise for the prompt, all of which is then run afresh

    def __post_init__(self) -> None:
        alternatives = f"a whole number from 0 to {MAX_ALTERNATIVES}"
        rules: list[tuple[str, Any, str, Any]] = [
            ("temperature", Real, "0 or more", lambda value: 0 <= value <= sys.float_info.max),
            ("top_p", Real, "from 0 to 1", lambda value: 0 <= value <= 1),
            ("top_k", Integral, "a whole number, 0 for no limit", lambda value: value >= 0),
            ("min_p", Real, "from 0 to 1", lambda value: 0 <= value <= 1),
            ("seed", Integral | None, "a whole number", lambda value: True),
            ("repetition_penalty", Real, "above 0", lambda value: 0 < value <= sys.float_info.max),
            ("presence_penalty", Real, "a finite number", lambda value: abs(value) <= sys.float_info.max),
            ("frequency_penalty", Real, "a finite number", lambda value: abs(value) <= sys.float_info.max),
            ("logprobs", Integral | None, alternatives, lambda value: 0 <= (value or 0) <= MAX_ALTERNATIVES),
            ("prompt_logprobs", Integral | None, alternatives, lambda value: 0 <= (value or 0) <= MAX_ALTERNATIVES),
        ]
        for name, kind, wanted, holds in rules:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
            if value is not None:  # numpy's scalars would turn MLX arrays into numpy ones
                object.__setattr__(self, name, float(value) if kind is Real else int(value))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))


class Sampler:
    """The sampler of one reply: its parameters, its position, its place in the grammar and the penalties' counts."""

    def __init__(
        self, params: SamplingParams, vocab: int, prompt: Sequence[int], grammar: ReplyGrammar | None = None
    ) -> None:
        self.params = params
        self.vocab = vocab
        self.not_finite = vocab  # what `choose` gives, in place of a token, for logits that hold NaN or infinity
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.position = len(prompt)  # of the next token
        self.constraint = Constraint(grammar) if grammar else None
        self._bias = _dense_bias(params.logit_bias, vocab) if params.logit_bias else None
        self._penalized = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) != (1, 0, 0)
        self._prompted = np.zeros(vocab, bool)
        self._counts = np.zeros(vocab, np.float32)
        if self._penalized:
            self._prompted[[token for token in prompt if token >= 0]] = True  # but for images' positions

    def noise(self, count: int) -> mx.array | None:
        """What is added to the logits of the next `count` tokens, [count, vocab]; nothing at temperature 0."""
        if not self.params.temperature:
            return None
        names = (f"{self.seed} {self.position + i}".encode() for i in range(count))
        keys = np.frombuffer(b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names), "<u4")
        gumbel = mx.vmap(lambda key: mx.random.gumbel((self.vocab,), key=key))(mx.array(keys.reshape(count, 2)))
        return gumbel * self.params.temperature

    def choose(self, logits: mx.array, drafts: Sequence[int] = ()) -> mx.array:
        """A token for each row of `logits`. Row i is chosen as if the first i `drafts` had been."""
        finite = mx.abs(logits.max(axis=1)) < math.inf
        if self._penalized:
            logits = self._penalize(logits, drafts)
        if self._bias is not None:
            logits = logits + mx.array(self._bias)
        if self.constraint and (allowed := self.constraint.allowed(drafts)) is not None:
            logits = mx.where(mx.array(allowed), logits, -mx.inf)
        if (noise := self.noise(len(logits))) is not None:
            logits = self._filter(logits) + noise
        return mx.where(finite, mx.argmax(logits, axis=1), self.not_finite)

    def accept(self, tokens: list[int]) -> list[int]:
        """Advance, and return the tokens as the reply has them: the grammar may turn an end token into </think>."""
        if self.constraint:
            tokens = self.constraint.accept(tokens)
        self.position += len(tokens)
        for token in tokens:
            self._counts[token] += 1
        return tokens

    def _penalize(self, logits: mx.array, drafts: Sequence[int]) -> mx.array:
        params = self.params
        counts = np.tile(self._counts, (len(logits), 1))
        for row, token in enumerate(drafts, 1):
            counts[row:, token] += 1
        times = mx.array(counts)
        factor = params.repetition_penalty
        repeated = mx.where(logits > 0, logits / factor, logits * factor)
        logits = mx.where(mx.array(self._prompted) | (times > 0), repeated, logits)
        return logits - params.presence_penalty * (times > 0) - params.frequency_penalty * times

    def _filter(self, logits: mx.array) -> mx.array:
        """-inf for the tokens that are ruled out. Each filter is a floor under the logits, so the best always stays."""
        params = self.params
        floor = None
        if params.top_p < 1 or 0 < params.top_k < self.vocab:
            best = -mx.sort(-logits, axis=1)[:, : min(params.top_k, self.vocab) or None]
            mass = mx.softmax((best - best[:, :1]) / max(params.temperature, 1e-30), axis=1)
            outside = mx.cumsum(mass, axis=1, inclusive=False) >= (params.top_p if params.top_p < 1 else math.inf)
            floor = mx.where(outside, best[:, :1], best).min(axis=1, keepdims=True)
        if params.min_p:
            least = logits.max(axis=1, keepdims=True) + params.temperature * math.log(params.min_p)
            floor = least if floor is None else mx.maximum(floor, least)
        return logits if floor is None else mx.where(logits >= floor, logits, -mx.inf)


def _checked_bias(bias: Any) -> dict[int, float]:
    """The biases by token id. An id may be a string of digits, as JSON has no other keys."""
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not be {bias!r:.80}.")
    for token, value in bias.items():
        is_id = str(token).isdecimal() and len(str(token)) < 10
        if not is_id or isinstance(value, bool) or not isinstance(value, Real) or value != value:
            raise InputError(f"logit_bias must map token ids to numbers, not {token!r:.40} to {value!r:.40}.")
    return {int(token): float(min(max(value, -_MAX_BIAS), _MAX_BIAS)) for token, value in bias.items()}


def _dense_bias(bias: Mapping[int, float], vocab: int) -> np.ndarray:
    if max(bias) >= vocab:
        raise InputError(f"logit_bias names token {max(bias)}, but token ids go from 0 to {vocab - 1}.")
    dense = np.zeros(vocab, np.float32)
    dense[list(bias)] = list(bias.values())
    return dense
