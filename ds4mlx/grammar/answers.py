"""The grammar of all that follows the reasoning: text, JSON or a match of a regular expression, or tool calls."""

from __future__ import annotations

from dataclasses import replace

import llguidance

from ds4mlx.errors import InputError
from ds4mlx.grammar.calls import CallRules
from ds4mlx.grammar.lark import TEXT, Lark, checked, json_value, literal, refuse_or_log
from ds4mlx.grammar.matcher import Matcher
from ds4mlx.grammar.schemas import Unenforceable, assertions, standalone
from ds4mlx.text.conversation import AnswerFormat
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tokenizer import Tokenizer

_BLANK_LINE = r"/\n{1,2}/"


def answer_matcher(tokenizer: Tokenizer, prompt: Prompt, lenient: bool) -> Matcher:
    """A matcher at the start of the answer, for a prompt that has tools or a format for it."""
    lark = _answer_grammar(tokenizer, prompt, lenient)
    try:
        return Matcher(tokenizer, lark).copy()
    except InputError:  # each schema has compiled alone, but thousands of them pass llguidance's limits
        loosened = tuple(tool if tool.strict else replace(tool, parameters={}) for tool in prompt.tools)
        if loosened == prompt.tools:
            raise
        matcher = Matcher(tokenizer, _answer_grammar(tokenizer, replace(prompt, tools=loosened), lenient))
        refuse_or_log("The list of tools", Unenforceable("their schemas together are too large"), strict=False)
        return matcher.copy()


def _answer_grammar(tokenizer: Tokenizer, prompt: Prompt, lenient: bool) -> str:
    lark = Lark()
    calls = CallRules(lark, tokenizer, prompt, lenient)
    if prompt.starts_in == "calls":
        return lark.text(calls.rest_of_block())
    if prompt.tool_choice == "required":  # text is not allowed first, as a model that has answered could never end
        return lark.text(calls.block(after=literal("\n\n")))
    if not prompt.answer_format:
        return lark.text(f"{TEXT} | {calls.block(after=TEXT)}")
    answer = _formatted(lark, prompt.answer_format)
    return lark.text(f"{answer} | {calls.block(after=f'{_BLANK_LINE}?')}" if prompt.tools else answer)


def _formatted(lark: Lark, answer: AnswerFormat) -> str:
    if answer.regex is not None:
        try:
            return checked(f"/{llguidance.regex_to_lark(answer.regex, 'dw')}/")
        except Unenforceable as error:
            refuse_or_log("The answer's regular expression", error, answer.strict)
            return TEXT
    schema = {"type": "object"} if answer.schema is None else answer.schema
    try:
        value = json_value(standalone(schema, schema, assertions))
    except Unenforceable as error:
        refuse_or_log("The answer's schema", error, answer.strict)
        value = json_value({})
    return f"{_BLANK_LINE}? {lark.rule(value)}"
