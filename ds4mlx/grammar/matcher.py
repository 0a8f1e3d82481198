"""llguidance, behind the few calls that the sampler needs. It is imported only for tools or a schema."""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Sequence
from typing import Self
from weakref import WeakKeyDictionary

import llguidance
import numpy as np
from numpy.typing import NDArray

from ds4mlx.errors import InputError
from ds4mlx.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
# A real mask follows many tokens at once, so a trial that follows one byte gets a tenth of the usual fuel.
_TRIAL_LIMITS = llguidance.LLParserLimits(step_lexer_fuel=20_000, verbose_errors=False)
_TRIAL_LENGTH = 128
_TRIAL_BYTES = b"a0A" + bytes(range(128))  # in order of preference

_vocabularies: WeakKeyDictionary[Tokenizer, llguidance.LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


class Matcher:
    """A grammar and a position in it. A mask has one bit for each token, set if the token may come next."""

    def __init__(self, tokenizer: Tokenizer, lark: str) -> None:
        self._start = llguidance.LLMatcher(_vocabulary(tokenizer), lark, log_level=0, limits=_LIMITS)
        self._state = self._start
        self._tokens: list[int] = []
        self._words = -(-tokenizer.size // 32)  # llguidance's own masks may have a spare one
        self._check()

    def copy(self) -> Self:
        """A matcher at the same position. Only copies may advance, so one grammar can serve many replies."""
        other = copy.copy(self)
        other._state = self._state.deep_copy()
        other._tokens = list(self._tokens)
        return other

    def legal(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` could come next."""
        return self._state.validate_tokens(list(tokens))

    def accept(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        self._state.consume_tokens(list(tokens))
        self._check()

    def masks(self, drafts: Sequence[int]) -> list[NDArray[np.uint32]]:
        """The mask of the next token, and one after each draft up to the first illegal one. The position stays."""
        masks = [self._mask()]
        self._check()
        for token in drafts:
            if not masks[-1][token // 32] >> token % 32 & 1:
                break
            self._state.consume_token(token)
            masks.append(self._mask())
        if len(masks) > 1 and not self._state.rollback(len(masks) - 1):
            # A draft has led past one of llguidance's limits. That must not end a reply which goes another way.
            self._state = self._start.deep_copy()
            self._state.consume_tokens(self._tokens)
            return self.masks(drafts[: len(masks) - 2])
        return masks

    def _mask(self) -> NDArray[np.uint32]:
        return np.frombuffer(self._state.compute_bitmask(), np.uint32, self._words)

    def _check(self) -> None:
        if self._state.is_error():
            reason = _reason(self._state.get_error())
            raise InputError(f"The tools or the schema cannot be enforced: {reason}. Simplify them.")


def compile_error(lark: str) -> str:
    """Why a grammar without token ids does not compile, or nothing if it does."""
    return _reason(llguidance.LLMatcher.validate_grammar(lark, limits=_LIMITS))


def exhausts_lexer(lark: str) -> bool:
    """Whether a grammar that compiles would pass llguidance's limit on a mask's work in mid-reply.

    Nested counted repetitions do, if a text can be split among them in many ways. A trial writes one short text.
    """
    trial = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), lark, log_level=0, limits=_TRIAL_LIMITS)
    for _ in range(_TRIAL_LENGTH):
        allowed = trial.compute_logit_bias()
        byte = next((byte for byte in _TRIAL_BYTES if allowed[byte]), None)
        if byte is None or not trial.consume_token(byte):
            break
    return "lexer error" in trial.get_error()


class _Vocabulary:
    """A tokenizer as llguidance reads one. No regular expression matches a special token."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.eos_token_id = tokenizer.eos_id
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted(tokenizer.control_ids)

    def __call__(self, text: str) -> list[int]:
        raise NotImplementedError("Only a grammar that forces tokens needs to encode text.")


def _vocabulary(tokenizer: Tokenizer) -> llguidance.LLTokenizer:
    with _building:
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = llguidance.LLTokenizer(_Vocabulary(tokenizer))  # type: ignore[arg-type]
        return _vocabularies[tokenizer]


def _reason(error: str) -> str:
    """An error of llguidance in one line, without what it says of a grammar and of options that the user never sees."""
    if "oneOf constraints" in error:
        return "the branches of a oneOf may overlap, which anyOf would allow"
    if "grammar.symbols.len()" in error:
        return "the schemas are too large"
    if pattern_error := re.search(r"regex parse error:.*?^error: ([^\n]*)", error, re.DOTALL | re.MULTILINE):
        return f"in a pattern, {pattern_error[1]}"
    line = error.strip().partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:300]
