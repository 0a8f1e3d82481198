"""The grammar of a block of tool calls, in the markup (DSML) of V4.1 or of V4.

llguidance's lexer is greedy and never backs up. So a terminal of free text also takes the "<" or "</" of the tag after
it, and ends at the DSML token, which no regular expression can match.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ds4mlx.grammar.lark import (
    TEXT,
    Lark,
    Unenforceable,
    json_value,
    literal,
    nested_grammar,
    one_of,
    refuse_or_log,
    regex,
)
from ds4mlx.grammar.schemas import ARGUMENT_FORM, EXACT, RootSchema, assertions
from ds4mlx.grammar.strings import StringRules
from ds4mlx.text.answers import AnswerFormat
from ds4mlx.text.json_values import Json, as_list, as_object
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tokenizer import Tokenizer
from ds4mlx.text.tools import Tool

_ANY_NAME = r'/[^"<>\r\n]{1,64}/'
_WRITABLE_NAME = re.compile(r'[^"\n]{1,512}')
_END_OF_ARGUMENTS = r"/\n?<\//"  # V4.1 leaves an empty line in a call without parameters
_MAX_PERMUTED = 64
_MAY_DECLARE_NAMES = {"patternProperties", "anyOf", "oneOf", "allOf", "$ref"}
_ABOUT_WHOLE_OBJECT = {
    *_MAY_DECLARE_NAMES,
    *("enum", "const", "not", "if", "minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}


class _Values(NamedTuple):
    """What a parameter may hold."""

    strings: str | None  # a terminal for those that are written as they are, with string="true"
    json: str | None  # the body of a rule for those with string="false"


class CallRules:
    """A writer of the rules for one prompt's calls."""

    def __init__(self, lark: Lark, tokenizer: Tokenizer, prompt: Prompt) -> None:
        self._lark = lark
        self._prompt = prompt
        self._any_tool = prompt.lenient and not prompt.only_declared_tools
        self._dsml = f"<[{tokenizer.dsml_id}]>"
        v41 = tokenizer.config.generation.prompt_encoding == "v41"
        self._gap = " " if v41 else ""  # between the DSML token and a tag's name
        self._block = "calls" if v41 else "tool_calls"

    def block(self, after: str) -> str:
        """Text that matches the terminal `after`, and then a block."""
        lead = self._lark.terminal(f'{after} "<"')
        opening = self._tag(f"{self._block}>\n")
        return f"{lead} {opening} {self.rest_of_block()}"

    def rest_of_block(self) -> str:
        """A block from just after its opening tag. Nothing may follow it, so the reply ends there."""
        invokes = []
        for tool in self._prompt.tools:
            opening = self._named_tag("invoke", literal(tool.name), ">\n")
            invokes.append(f"{opening} {self._arguments(tool)}")
        if self._any_tool:
            opening = self._named_tag("invoke", _name_other_than([tool.name for tool in self._prompt.tools]), ">\n")
            invokes.append(f"{opening} {self._any_arguments()}")
        closing = self._tag("invoke>\n")
        call = self._lark.rule(f'"<" {one_of(invokes)} {closing}')
        calls = f"{call}+" if self._prompt.parallel_tool_calls else call
        return f'{calls} "</" {self._tag(f"{self._block}>")}'

    def _arguments(self, tool: Tool) -> str:
        """A call's parameters, and the "</" that follows them."""
        if tool.input_format:
            try:
                return f"{self._formatted_input(tool.input_format)} {_END_OF_ARGUMENTS}"
            except Unenforceable as error:
                refuse_or_log(f"The grammar of the tool {tool.name!r}", error, tool.strict)
        try:
            return self._declared_arguments(tool)
        except Unenforceable as error:
            refuse_or_log(f"The schema of the tool {tool.name!r}", error, tool.strict)
            return self._any_arguments()

    def _any_arguments(self) -> str:
        return f"{self._parameter(_ANY_NAME, _Values(TEXT, json_value({})))}* {_END_OF_ARGUMENTS}"

    def _formatted_input(self, text: AnswerFormat) -> str:
        """The one parameter of a custom tool whose input has a regular expression or a grammar."""
        if text.regex is not None:
            return self._parameter('"input"', _Values(regex(text.regex), None))
        opening = self._named_tag("parameter", '"input"', ' string="true">')
        value = self._lark.rule(nested_grammar(text.grammar or ""))
        closing = self._tag("parameter>\n")
        # If the grammar ends in a terminal of free text, that has taken the "</".
        return self._lark.rule(f'"<" {opening} {value} "</"? {closing}')

    def _declared_arguments(self, tool: Tool) -> str:
        root = RootSchema(tool.parameters, self._lark.check_time)
        fields, required, additional = _parameters(root, tool.strict)
        rules = {
            name: self._parameter(literal(name), self._values(tool, root, f"parameter {name!r}", schema))
            for name, schema in fields.items()
            if schema is not False and _WRITABLE_NAME.fullmatch(name)
        }
        if impossible := required - rules.keys():
            raise Unenforceable(f"no call can have its required parameter {min(impossible)!r}")
        others = []
        if additional is not False:
            values = self._values(tool, root, "additional parameters", additional)
            others.append(self._parameter(_name_other_than(list(fields)), values))
        if tool.strict and len(rules) > _MAX_PERMUTED:
            in_order = " ".join(rule if name in required else f"{rule}?" for name, rule in rules.items())
            return f"{in_order} {self._lark.permutation([], 0, others, _END_OF_ARGUMENTS)}"
        required_first = [rules[name] for name in sorted(rules, key=lambda name: name not in required)]
        once = required_first[:_MAX_PERMUTED]
        repeatable = required_first[_MAX_PERMUTED:] + others
        arguments = self._lark.permutation(once, min(len(required), len(once)), repeatable, _END_OF_ARGUMENTS)
        if tool.strict or not rules or "arguments" in fields:
            return arguments
        wrapped = self._parameter('"arguments"', _Values(None, json_value({"type": "object"})))  # the parser unwraps it
        return one_of([arguments, f"{wrapped} {_END_OF_ARGUMENTS}"])

    def _values(self, tool: Tool, root: RootSchema, subject: str, schema: Any) -> _Values:
        try:
            document = root.standalone(schema, EXACT if tool.strict else ARGUMENT_FORM)
            as_json = json_value(document)
        except Unenforceable as error:
            refuse_or_log(f"The schema of the {subject} of the tool {tool.name!r}", error, tool.strict)
            return _Values(TEXT, json_value({}))
        rules = StringRules(self._lark, document)
        strings = rules.strings(document)
        return _Values(strings.terminal, None if strings.is_all and rules.is_exact else as_json)

    def _parameter(self, name: str, values: _Values) -> str:
        """A parameter whose name matches the terminal `name`."""
        forms = []
        if values.strings:
            opening = self._named_tag("parameter", name, ' string="true">')
            value = self._lark.terminal(f'{values.strings} "</"')
            forms.append(f"{opening} {value}")
        if values.json:
            opening = self._named_tag("parameter", name, ' string="false">')
            forms.append(f'{opening} {self._lark.rule(values.json)} "</"')
        closing = self._tag("parameter>\n")
        return self._lark.rule(f'"<" {one_of(forms)} {closing}')

    def _tag(self, text: str) -> str:
        """A tag from its DSML token on."""
        return f"{self._dsml} {literal(self._gap + text)}"

    def _named_tag(self, kind: str, name: str, rest: str) -> str:
        before = literal(f'{self._gap}{kind} name="')
        after = literal(f'"{rest}')
        return f"{self._dsml} {self._lark.terminal(f'{before} {name} {after}')}"


def _name_other_than(names: list[str]) -> str:
    return f"({_ANY_NAME} & ~{one_of([literal(name) for name in names])})" if names else _ANY_NAME


def _parameters(root: RootSchema, strict: bool) -> tuple[Json, set[str], Any]:
    """The schemas of a tool's parameters by name, the names that it requires, and the schema of any other."""
    if strict:
        schema = assertions(as_object(root.dereferenced(root.schema, strict)))
        if others := schema.keys() & _ABOUT_WHOLE_OBJECT:
            raise Unenforceable(f"its top level may not use {', '.join(sorted(others))}")
    else:
        schema = root.merged(root.schema)
    additional = True if schema.keys() & _MAY_DECLARE_NAMES else schema.get("additionalProperties", True)
    fields = dict(as_object(schema.get("properties")))
    required = [name for name in as_list(schema.get("required")) if isinstance(name, str)]
    for name in required:
        fields.setdefault(name, additional)
    if strict and "properties" in schema and "additionalProperties" not in schema:
        additional = False
    return fields, set(required), additional
