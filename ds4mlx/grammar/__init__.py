"""Constrained decoding: the sampler cannot write a broken call, or an answer that does not fit its schema."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from ds4mlx.grammar.constraint import ReplyGrammar
from ds4mlx.options import GenerationOptions
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tokenizer import Tokenizer


def reply_grammar(tokenizer: Tokenizer, prompt: Prompt, options: GenerationOptions) -> ReplyGrammar | None:
    """The rules for the reply to a prompt, or None if there are none. A strict schema is enforced or refused."""
    thinking = prompt.starts_in == "reasoning"
    is_free = not prompt.tools and not prompt.answer_format
    if prompt.raw and is_free and not (thinking and options.think_budget is not None):
        return None
    grammar = ReplyGrammar(
        tokenizer, thinking, options.think_budget, ends_loops=not prompt.raw and not options.ignore_eos
    )
    if is_free:
        return replace(grammar, banned=(tokenizer.dsml_id,)) if prompt.tool_choice == "none" else grammar

    # Imported here, so that llguidance is not loaded for a plain reply.
    from ds4mlx.grammar.answers import answer_matcher

    matcher = answer_matcher(tokenizer, prompt)
    if prompt.continues and not thinking:
        # The caller has begun the answer. A beginning that does not fit, such as a code fence, only leads up to it.
        begun = list(takewhile(lambda token: token not in tokenizer.control_ids, reversed(prompt.ids)))[::-1]
        if matcher.legal(begun) == len(begun):
            matcher.accept(begun)
    # If no answer follows, the parser takes calls from the end of the reasoning, where nothing constrains them.
    needs_answer = prompt.only_declared_tools or not prompt.parallel_tool_calls
    return replace(grammar, answer=matcher, needs_answer=needs_answer)
