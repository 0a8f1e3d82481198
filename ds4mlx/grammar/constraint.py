"""What the sampler may write: free reasoning that is always closed, and then an answer that fits its grammar."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds4mlx.text.loops import LoopDetector
from ds4mlx.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ds4mlx.grammar.matcher import Matcher

Mask = NDArray[np.uint32]
"""One bit for each token of the vocabulary, set if the token is allowed."""


@dataclass(frozen=True)
class ReplyGrammar:
    """The rules for the reply to one prompt, made by `reply_grammar`. Any number of replies may share it."""

    tokenizer: Tokenizer
    thinking: bool  # the reply starts in its reasoning
    think_budget: int | None = None
    answer: Matcher | None = None  # at the start of what follows the reasoning; None if that is free text
    banned: tuple[int, ...] = ()  # tokens that a free answer may not hold
    needs_answer: bool = False  # the answer may not be blank even if the model closes its thought itself
    ends_loops: bool = False  # a thought that has fallen into a loop is closed


class _State(NamedTuple):
    """Where a reply stands, apart from its place in the answer's grammar."""

    thinking: bool
    thought: int = 0  # tokens of reasoning
    missing: int = 0  # bytes that the reasoning's last character still needs
    owes_answer: bool = False  # the answer may not be blank, and so far it is


class Constraint:
    """One reply's progress through a `ReplyGrammar`."""

    def __init__(self, grammar: ReplyGrammar) -> None:
        self._grammar = grammar
        self._tokenizer = grammar.tokenizer
        self._matcher = grammar.answer and grammar.answer.copy()
        self._state = _State(grammar.thinking)
        self._think_budget = grammar.think_budget
        self._loops = LoopDetector(grammar.tokenizer) if grammar.ends_loops else None
        self._all = np.full(-(-grammar.tokenizer.size // 32), 0xFFFFFFFF, np.uint32)

    @property
    def has_matcher(self) -> bool:
        return self._matcher is not None

    def end_thinking(self) -> None:
        """Close the thought at the next whole character, as a budget that has run out does."""
        self._think_budget = 0

    def legal(self, drafts: list[int]) -> list[int]:
        """The drafts up to the first that the answer's grammar rules out. This is much cheaper than their masks."""
        if self._matcher is None or self._state.thinking or not drafts:
            return drafts
        return drafts[: self._matcher.legal(drafts)]

    def allowed(self, drafts: Sequence[int] = ()) -> np.ndarray | None:
        """Which tokens may come next and after each draft, [1 + drafts, vocab], or None if all may.

        No token is ever taken from a row after an illegal draft or an end token, so those rows are arbitrary.
        """
        eos = self._tokenizer.eos_id
        live = drafts[: drafts.index(eos)] if eos in drafts else drafts
        states = [self._state]
        for token in live:
            states.append(self._after(states[-1], token))
        thoughts = sum(state.thinking for state in states)
        rows = [self._thought_mask(state) for state in states[:thoughts]]
        if answers := states[thoughts:]:
            free = [self._without(self._all, self._grammar.banned)] * len(answers)
            legal = self._matcher.masks(live[thoughts:]) if self._matcher else free
            rows += [self._answer_mask(state, mask) for state, mask in zip(answers, legal, strict=False)]
        if all(row is self._all for row in rows):
            return None
        packed = np.stack(rows + [self._all] * (len(drafts) + 1 - len(rows)))
        return np.unpackbits(packed.view(np.uint8), axis=1, count=self._tokenizer.size, bitorder="little").view(bool)

    def accept(self, tokens: Sequence[int]) -> list[int]:
        """Advance, and return the tokens as the reply has them: an end token in the thought becomes </think>.

        Tokens after one that completes a loop are dropped, so drafts do not move the place where the thought ends.
        """
        accepted = []
        answer = []
        for token in tokens:
            state = self._state
            self._state = self._after(state, token)
            if token == self._tokenizer.eos_id:
                token = self._tokenizer.think_end_id if state.thinking else token
            elif not state.thinking:
                answer.append(token)
            accepted.append(token)
            if self._state.thinking and self._loops and self._loops.push(token):
                self.end_thinking()
                break
        if self._matcher and answer:
            self._matcher.accept(answer)
        return accepted

    def _after(self, state: _State, token: int) -> _State:
        tokenizer = self._tokenizer
        if not state.thinking:
            return state._replace(owes_answer=state.owes_answer and not tokenizer.token_bytes(token).strip())
        if token in (tokenizer.eos_id, tokenizer.think_end_id):
            closed_for_it = token == tokenizer.eos_id or self._over_budget(state)
            return _State(False, owes_answer=closed_for_it or self._grammar.needs_answer)
        return _State(True, state.thought + 1, _missing_bytes(state.missing, tokenizer.token_bytes(token)))

    def _over_budget(self, state: _State) -> bool:
        return self._think_budget is not None and state.thought >= self._think_budget

    def _thought_mask(self, state: _State) -> Mask:
        """Past the budget, a character that has been begun is finished, and then the thought is closed."""
        if not self._over_budget(state):
            return self._all
        tokenizer = self._tokenizer
        endings = [token for token, length in tokenizer.character_endings.items() if length <= state.missing]
        return ~self._without(self._all, endings or [tokenizer.think_end_id])

    def _answer_mask(self, state: _State, legal: Mask) -> Mask:
        if not state.owes_answer:
            return legal
        unfinished = self._without(legal, [self._tokenizer.eos_id, self._tokenizer.think_end_id])
        return unfinished if unfinished.any() else legal

    @staticmethod
    def _without(mask: Mask, tokens: Sequence[int]) -> Mask:
        mask = mask.copy() if tokens else mask
        for token in tokens:
            mask[token // 32] &= ~np.uint32(1 << token % 32)
        return mask


def _missing_bytes(missing: int, data: bytes) -> int:
    """How many bytes a text's last UTF-8 character lacks after `data`, if it lacked `missing` before."""
    for byte in data[-4:]:
        is_continuation = 0x80 <= byte < 0xC0
        missing = max(missing - 1, 0) if is_continuation else (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
    return missing
