"""The grammar of all that follows the reasoning: text, an answer in a given format, or tool calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ds4mlx.errors import InputError
from ds4mlx.grammar.calls import CallRules
from ds4mlx.grammar.lark import (
    TEXT,
    Lark,
    OverLimit,
    Unenforceable,
    json_value,
    literal,
    log_once,
    nested_grammar,
    refuse_or_log,
    regex,
)
from ds4mlx.grammar.matcher import Matcher
from ds4mlx.grammar.schemas import ANSWER_FORMS, COARSE_FORMS, EXACT, Form, RootSchema
from ds4mlx.text.answers import AnswerFormat
from ds4mlx.text.json_values import Json
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tokenizer import Tokenizer

_BLANK_LINE = r"/\n{1,2}/"


def answer_matcher(tokenizer: Tokenizer, prompt: Prompt) -> Matcher:
    """A matcher at the start of the answer, for a prompt that has tools or a format for it."""
    lark = _answer_grammar(tokenizer, prompt, ANSWER_FORMS)
    try:
        return Matcher(tokenizer, lark).copy()
    except InputError:  # each schema has compiled alone, but the whole grammar has more symbols than llguidance takes
        tools = tuple(tool if tool.strict else replace(tool, parameters={}, input_format=None) for tool in prompt.tools)
        matcher = Matcher(tokenizer, _answer_grammar(tokenizer, replace(prompt, tools=tools), COARSE_FORMS))
        log_once("The request's schemas together are too large, so those that are not strict are loosened.")
        return matcher.copy()


def _answer_grammar(tokenizer: Tokenizer, prompt: Prompt, forms: Sequence[Form]) -> str:
    lark = Lark()
    calls = CallRules(lark, tokenizer, prompt)
    if prompt.starts_in == "calls":
        return lark.text(calls.rest_of_block())
    if prompt.tool_choice == "required":  # text is not allowed first, as a model that has answered could never end
        return lark.text(calls.block(after=literal("\n\n")))
    if not prompt.answer_format:
        return lark.text(f"{TEXT} | {calls.block(after=TEXT)}")
    answer = _formatted(lark, prompt.answer_format, forms)
    return lark.text(f"{answer} | {calls.block(after=f'{_BLANK_LINE}?')}" if prompt.tools else answer)


def _formatted(lark: Lark, answer: AnswerFormat, forms: Sequence[Form]) -> str:
    if answer.regex is not None:
        try:
            return regex(answer.regex)
        except Unenforceable as error:
            refuse_or_log("The answer's regular expression", error, answer.strict)
            return TEXT
    try:
        if answer.grammar is not None:
            return lark.rule(nested_grammar(answer.grammar))
        schema = {"type": "object"} if answer.schema is None else answer.schema
        return f"{_BLANK_LINE}? {lark.rule(_json_answer(lark, schema, answer.strict, forms))}"
    except Unenforceable as error:
        subject = "schema" if answer.is_json else "grammar"
        raise InputError(f"The answer's {subject} cannot be enforced: {error}. Simplify it.") from None


def _json_answer(lark: Lark, schema: Json, strict: bool, forms: Sequence[Form]) -> str:
    """The body of a rule for the schema. What it leaves out is checked in the finished answer."""
    root = RootSchema(schema, lark.check_time)
    if "properties" in schema:  # whoever lists keys wants an object, though the standard would allow any other value
        schema = {"type": "object"} | schema
    if strict:
        return json_value(root.standalone(schema, EXACT))
    if schema and not root.merged(schema):
        references = f", and {min(root.unresolved)!r} leads to nothing within it" if root.unresolved else ""
        raise Unenforceable(f"it constrains nothing{references}")
    errors: list[Unenforceable] = []
    for form in forms:
        try:
            body = json_value(root.standalone(schema, form), strict=False)
        except Unenforceable as error:
            if isinstance(error, OverLimit) and not errors:  # later forms are larger, by no fault of the schema's
                raise
            errors.append(error)
            continue
        if root.unresolved:
            log_once(f"The answer's schema allows any value at {min(root.unresolved)!r}, which is not within it.")
        return body
    raise errors[0]
