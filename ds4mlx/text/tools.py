"""The tools that a model may call, read from their declarations in any of the APIs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast, get_args

import deepseek_recipe as recipe

from ds4mlx.errors import InputError
from ds4mlx.memo import caller_cache
from ds4mlx.text.answers import AnswerFormat
from ds4mlx.text.client_tools import client_tool
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, checked_schema, first_given, is_json

ToolChoice = Literal["auto", "none", "required"]
ToolKind = Literal["function", "custom", "tool_search", "shell", "local_shell", "apply_patch"]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str  # as the model reads and writes it
    description: str = ""
    parameters: Json = field(default_factory=dict)  # a JSON schema, which may be empty or invalid
    strict: bool = False  # the arguments must fit the schema
    deferred: bool = False  # the prompt leaves it out until a message adds it
    kind: ToolKind = "function"  # a custom tool takes one string, as `input`
    declared_name: str = ""  # as the client knows it
    namespace: str | None = None
    prompt_parameters: Json | None = None  # what the prompt shows, if that is not `parameters`
    input_format: AnswerFormat | None = None  # the regular expression or grammar of a custom tool's input


def markup_name(name: Any, namespace: Any = None) -> str:
    """A tool's name in a form that can stand between the quotes of a tag."""
    qualified = f"{as_text(namespace)}::{as_text(name)}" if namespace else as_text(name)
    return re.sub(r'["<>\r\n]', "_", qualified) or "unknown"


def read_tools(declarations: Any) -> list[Tool]:
    """The tools that a client can run. Hosted ones, such as web search, are left out."""
    tools: list[Tool] = []
    for declaration in as_list(first_given(declarations)):
        if not isinstance(declaration, dict):
            raise InputError(f"Each of the tools must be an object with a name, not {declaration!r}.")
        if declaration.get("type") == "namespace":
            tools += _namespace_tools(declaration)
        elif tool := _tool(declaration):
            tools.append(tool)
    return unique(tools)


def unique(tools: Iterable[Tool]) -> list[Tool]:
    """The first tool of each name."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        by_name.setdefault(tool.name, tool)
    return list(by_name.values())


def choose_tools(tools: Sequence[Tool], choice: Any) -> tuple[list[Tool], ToolChoice]:
    """The tools to offer and whether one must be called, from a `tool_choice` in any API's spelling or a name."""
    fields = choice if isinstance(choice, dict) else {"type": choice}
    kind = fields.get("type") or ("function" if "name" in fields or "function" in fields else "auto")
    if not isinstance(kind, str):
        raise InputError(f"tool_choice must be auto, none, required or a tool's name, not {choice!r}.")
    if kind == "none":
        return [], "none"
    if kind == "allowed_tools":
        allowed = as_object(fields.get("allowed_tools")) or fields
        names = {_chosen_name(as_object(entry)) for entry in as_list(allowed.get("tools"))}
        mode = "required" if allowed.get("mode") == "required" else "auto"
        return choose_tools([tool for tool in tools if tool.name in names], mode)
    if kind in ("required", "any"):
        if not tools:
            raise InputError("tool_choice requires a call, but there is no tool that the client can run.")
        return list(tools), "required"
    if kind == "auto":
        return list(tools), "auto"
    name = _chosen_name(fields)
    if not (named := [replace(tool, deferred=False) for tool in tools if tool.name == name]):
        raise InputError(f"tool_choice names {name}, which is not among the tools that the client can run.")
    return named, "required"


def read_arguments(arguments: Any) -> str:
    """The arguments of an earlier call as the text of a JSON object, whatever the client has kept of them."""
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):  # some clients encode them twice
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        arguments = {} if first_given(arguments) is None else {"input": arguments}
    return as_text(arguments)


def without_defaults(value: Any, schema: Any) -> Any:
    """`value` without the members that only repeat their default in `schema`."""
    if isinstance(value, list):
        return [without_defaults(item, as_object(schema).get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    properties = as_object(as_object(schema).get("properties"))
    return {
        key: without_defaults(item, properties.get(key))
        for key, item in value.items()
        if as_object(properties.get(key)).get("default", ...) != item
    }


def _chosen_name(choice: Json) -> str:
    named = as_object(choice.get("function") or choice.get("custom")) or choice
    return markup_name(named.get("name") or choice.get("type"), named.get("namespace"))


def _namespace_tools(declaration: Json) -> list[Tool]:
    namespace = as_text(declaration.get("name"))
    heading = as_text(declaration.get("description"))
    return [
        replace(
            tool,
            name=markup_name(tool.declared_name, namespace),
            description=f"{heading}\n{tool.description}" if heading else tool.description,
            namespace=namespace or None,
            deferred=False,
        )
        for tool in read_tools(declaration.get("tools"))
    ]


def _tool(declaration: Json) -> Tool | None:
    kind = as_text(declaration.get("type")) or "function"
    if builtin := client_tool(declaration):
        name = as_text(declaration.get("name")) or kind
        deferred = declaration.get("defer_loading") is True
        own_kind = cast(ToolKind, kind) if kind in get_args(ToolKind) else "function"
        return Tool(markup_name(name), *builtin, deferred=deferred, kind=own_kind, declared_name=name)
    fields = as_object(declaration.get(kind)) or declaration  # Chat Completions nests them
    name = "tool_search" if kind == "tool_search" else as_text(fields.get("name"))
    schema = first_given(*map(fields.get, ("parameters", "input_schema", "inputSchema")))
    if isinstance(schema, str) and is_json(schema):
        schema = json.loads(schema)
    client_search = kind == "tool_search" and fields.get("execution") == "client"
    if not name or not (kind in ("function", "custom") or client_search):
        return None
    tool = Tool(
        name=markup_name(name),
        description=as_text(fields.get("description")),
        parameters=checked_schema(as_object(schema), f"The schema of the tool {name!r}"),
        strict=fields.get("strict") is True,
        deferred=declaration.get("defer_loading") is True,
        kind="tool_search" if client_search else "function",
        declared_name=name,
    )
    if kind == "custom" and schema is None:  # Anthropic's custom tools are plain functions
        return _freeform(tool, as_object(fields.get("format")))
    # DeepSeek's API shortens the schema of a strict OpenAI function, but loses its definitions in doing so.
    if tool.strict and "parameters" in fields and "$defs" not in tool.parameters:
        hosted = _hosted_form(json.dumps({"type": "function", "name": "f", "parameters": schema, "strict": True}))
        return replace(tool, prompt_parameters=hosted.parameters if hosted else None)
    return tool


def _freeform(tool: Tool, text_format: Json) -> Tool:
    """A tool that takes free text, as a function of one string."""
    grammar = as_object(text_format.get("grammar")) or text_format
    syntax = as_text(grammar.get("syntax"))
    description = "The tool's whole input, as plain text."
    if definition := as_text(grammar.get("definition")):
        description += f" It must match this {syntax} grammar:\n{definition}"
        input_format = AnswerFormat(regex=definition) if syntax == "regex" else AnswerFormat(grammar=definition)
        tool = replace(tool, input_format=input_format)
    if tool.name == "apply_patch" and (known := _hosted_form('{"type": "custom", "name": "apply_patch"}')):
        return replace(tool, kind="custom", description=known.description or "", parameters=known.parameters)
    properties = {"input": {"type": "string", "description": description}}
    parameters = {"type": "object", "properties": properties, "required": ["input"], "additionalProperties": False}
    return replace(tool, kind="custom", parameters=parameters)


@caller_cache(maxsize=256)
def _hosted_form(declaration: str) -> recipe.ToolDefinition | None:
    """How DeepSeek's own API would show a Responses tool to the model, or None if it would refuse it."""
    body = f'{{"model": "DeepSeek-V4.1-Flash", "input": "Hi", "tools": [{declaration}]}}'
    try:
        return recipe.ResponsesRequest(body).convert(recipe.ConversionOptions()).conversation.tools[0]
    except (recipe.ConversionError, ValueError):
        return None
