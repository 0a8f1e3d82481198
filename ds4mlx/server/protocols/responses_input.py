"""The input of OpenAI's Responses API: from its items to messages, tools and settings."""

from __future__ import annotations

import json
from dataclasses import replace

from ds4mlx.errors import InputError
from ds4mlx.text.content import plain_text, read_content
from ds4mlx.text.conversation import Message, read_assistant_message, read_call, read_role, tool_result
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, first_given, well_formed
from ds4mlx.text.tools import Tool, read_tools

_HOSTED_CALLS = "mcp_call", "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"
_UNSUPPORTED_ITEMS = {
    "compaction": "Only the provider that wrote it can read it. Start a new conversation, or send the earlier items.",
    "compaction_trigger": "Ask for a summary in a message.",
}


def with_configuration_updates(body: Json) -> Json:
    """The request with the effort, format and tools that its `configuration_update` items leave in force."""
    body = dict(body)
    declared = {_tool_key(tool): tool for tool in map(as_object, as_list(body.get("tools")))}  # removed ones too
    for item in body["input"]:
        if item.get("type") != "configuration_update":
            continue
        for name in "reasoning", "text":
            body[name] = as_object(body.get(name)) | as_object(item.get(name))
        if update := as_object(item.get("tools")):
            body["tools"] = _updated_tools(body.get("tools"), update, declared)
    return body


def _updated_tools(tools: object, update: Json, declared: dict[tuple[str, str], Json]) -> list[Json]:
    active = {} if "replace" in update else {_tool_key(tool): tool for tool in map(as_object, as_list(tools))}
    for reference in map(as_object, as_list(update.get("remove"))):
        if reference.get("namespace"):
            raise InputError("A configuration_update cannot remove one tool of a namespace. Add the namespace anew.")
        active.pop(_tool_key(reference), None)
    for entry in map(as_object, as_list(update.get("replace", update.get("add")))):
        if definition := as_object(entry.get("definition")):
            declared[_tool_key(definition)] = definition
        key = _tool_key(definition or as_object(entry.get("reference")))
        if key not in declared:
            raise InputError(f"A configuration_update refers to the tool {key[1] or key[0]!r}, which was not declared.")
        active[key] = declared[key]
    return list(active.values())


def _tool_key(tool: Json) -> tuple[str, str]:
    return as_text(tool.get("type")), as_text(tool.get("name") or tool.get("server_label"))


def read_history(body: Json) -> tuple[list[Message], list[Tool]]:
    """`body["input"]` is a list of items that are written out, as `ResponseStore.resolve` returns it."""
    instructions = plain_text(read_content(body.get("instructions")))
    if not instructions and not body["input"]:
        raise InputError("input must be a string or a list of one or more items.")
    history = _History(body["input"])
    for item in body["input"]:
        history.add(item)
    system = [Message("system", [instructions])] if instructions else []
    return system + history.messages, read_tools(body.get("tools")) + history.tools


class _History:
    """The messages that a list of input items makes. Several items in a row are one assistant turn."""

    def __init__(self, items: list[Json]) -> None:
        self.messages: list[Message] = []
        self.tools: list[Tool] = []  # those that the items declare
        self._answered = {_call_id(item) for item in items if _kind(item).endswith("_output")}
        self._calling: Message | None = None  # the turn whose outputs are all still to come

    def add(self, item: Json) -> None:
        kind = _kind(item)
        if kind in _UNSUPPORTED_ITEMS:
            raise InputError(f"ds4mlx does not support a {kind} item. {_UNSUPPORTED_ITEMS[kind]}")
        if kind in _HOSTED_CALLS:
            self._add_hosted_call(item)
        elif kind.endswith("_call") or kind == "program":
            self._add_call(item)
        elif kind == "tool_search_output":
            self._add_found_tools(item)
        elif kind.endswith("_output"):
            self._add_output(item, item.get("output", item.get("result")))
        elif kind == "reasoning":
            parts = read_content(first_given(item.get("content"), item.get("summary")))
            self._add_reasoning("\n".join(part for part in parts if isinstance(part, str)))
        elif kind == "additional_tools":
            self.tools += read_tools(item.get("tools"))
        elif kind == "current_time_reminder":
            self.messages.append(Message("system", [f"The current time is {as_text(item.get('current_time'))}."]))
        elif kind in ("message", "agent_message"):
            self._add_message(item)
        elif kind.startswith("input_"):  # a part without a message around it
            self.messages.append(Message("user", read_content(item)))

    def _turn(self, may_have_text: bool = True) -> Message:
        """The open assistant turn, or a new one if that has calls, or has text that it may not have."""
        last = self.messages[-1] if self.messages else None
        if not last or last.role != "assistant" or last.tool_calls or (last.parts and not may_have_text):
            last = Message("assistant")
            self.messages.append(last)
        return last

    def _add_message(self, item: Json) -> None:
        role = read_role(item.get("role"))
        if role == "assistant":
            message = read_assistant_message({"content": item.get("content")})
            self._add_reasoning(message.reasoning)
            self._turn().parts += message.parts
        else:
            self.messages.append(Message(role, read_content(item.get("content"))))

    def _add_reasoning(self, text: str) -> None:
        if text:
            turn = self._turn(may_have_text=False)
            turn.reasoning = f"{turn.reasoning}\n{text}" if turn.reasoning else text

    def _add_call(self, item: Json) -> None:
        turn = self._calling
        # Codex may record a message between the calls of one turn. But after an interrupted call, a new turn begins.
        if not turn or not (turn is self.messages[-1] or turn.tool_calls[-1].id in self._answered):
            turn = self._turn()
            self._calling = turn
        turn.tool_calls.append(read_call(item))

    def _add_output(self, item: Json, content: object) -> None:
        self._calling = None
        self.messages.append(tool_result(content, _call_id(item), is_error=item.get("status") == "failed"))

    def _add_hosted_call(self, item: Json) -> None:
        """A call that another provider ran. The item holds its result too, if the client was given that."""
        if result := first_given(*map(item.get, ("output", "outputs", "results", "error"))):
            inputs = {name: item[name] for name in ("queries", "code") if name in item}
            self._add_call({"input": inputs} | item)
            self._add_output(item, result)

    def _add_found_tools(self, item: Json) -> None:
        declarations = [declaration for declaration in as_list(item.get("tools")) if isinstance(declaration, dict)]
        listing = well_formed([_listed(declaration) for declaration in declarations])
        self._add_output(item, json.dumps(listing, ensure_ascii=False, separators=(",", ":")))
        if found := read_tools(declarations):
            self.messages.append(Message("system", tools=[replace(tool, deferred=False) for tool in found]))
            self.tools += [replace(tool, deferred=True) for tool in found]


def _kind(item: Json) -> str:
    return as_text(item.get("type")) or "message"


def _call_id(item: Json) -> str:
    """The id of the call that an output answers. A local shell's output and a hosted call have it in `id`."""
    has_own = _kind(item) in ("local_shell_call_output", *_HOSTED_CALLS)
    return as_text(item.get("call_id") or (item.get("id") if has_own else None))


def _listed(declaration: Json) -> Json:
    """A declaration with the fields that the API reports."""
    if declaration.get("type") == "namespace":
        tools = [_listed(as_object(tool)) for tool in as_list(declaration.get("tools"))]
        return {key: declaration.get(key) for key in ("type", "name", "description")} | {"tools": tools}
    if declaration.get("type") == "function":
        return {key: declaration.get(key) for key in ("type", "name", "description", "parameters", "strict")}
    return declaration
