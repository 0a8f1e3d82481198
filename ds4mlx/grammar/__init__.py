"""Constrained decoding: the sampler cannot write a broken call, or an answer that does not fit its schema."""

from __future__ import annotations

from itertools import takewhile
from numbers import Integral

from ds4mlx.errors import InputError
from ds4mlx.grammar.constraint import ReplyGrammar
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tokenizer import Tokenizer


def check_think_budget(budget: object) -> None:
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, Integral) or budget < 0):
        raise InputError(f"think_budget must be a whole number from 0 up, not {budget!r}.")


def reply_grammar(
    tokenizer: Tokenizer, prompt: Prompt, *, think_budget: int | None = None, lenient: bool = False
) -> ReplyGrammar | None:
    """The rules for the reply to a prompt, or None if there are none. A strict schema is enforced or refused.

    If `lenient`, the model may call a tool that the prompt does not declare, unless its tools are strict or forced.
    """
    check_think_budget(think_budget)
    thinking = prompt.starts_in == "reasoning"
    if prompt.raw:
        return ReplyGrammar(tokenizer, thinking, think_budget) if thinking and think_budget is not None else None
    if not prompt.tools and not prompt.answer_format:
        banned = (tokenizer.dsml_id,) if prompt.tool_choice == "none" else ()
        return ReplyGrammar(tokenizer, thinking, think_budget, banned=banned)

    # Imported here, so that llguidance is not loaded for a plain reply.
    from ds4mlx.grammar.answers import answer_matcher

    matcher = answer_matcher(tokenizer, prompt, lenient)
    if prompt.continues and not thinking:
        # The caller has begun the answer. A beginning that does not fit, such as a code fence, only leads up to it.
        begun = list(takewhile(lambda token: token not in tokenizer.control_ids, reversed(prompt.ids)))[::-1]
        if matcher.legal(begun) == len(begun):
            matcher.accept(begun)
    # If no answer follows, the parser takes calls from the end of the reasoning, where nothing constrains them.
    needs_answer = prompt.only_declared_tools or not prompt.parallel_tool_calls
    return ReplyGrammar(tokenizer, thinking, think_budget, matcher, needs_answer=needs_answer)
