"""OpenAI's Responses API."""

from __future__ import annotations

import json
import time
from dataclasses import replace
from itertools import count
from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.server.protocols.logprobs import token_entries
from ds4mlx.server.protocols.writer import Block, ReplyOptions, ResponseOptions, ResponseWriter, server_event
from ds4mlx.text.content import plain_text, read_content
from ds4mlx.text.conversation import Message, read_call, read_role
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, first_given, well_formed
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tokenizer import Tokenizer
from ds4mlx.text.tools import Tool, read_tools

_CALLS = "function_call custom_tool_call tool_search_call local_shell_call shell_call apply_patch_call computer_call"
_UNREADABLE = "[An earlier part of the conversation is not available.]"
_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh"


def read_history(body: Json) -> tuple[list[Message], list[Tool]]:
    instructions = plain_text(read_content(body.get("instructions")))
    if not instructions and body.get("input") in (None, []):
        raise InputError("input must be a string or a list of one or more items.")
    items = [item if isinstance(item, dict) else {"content": item} for item in as_list(body.get("input"))]
    history = _History(items)
    for item in items:
        history.add(item)
    system = [Message("system", [instructions])] if instructions else []
    return system + history.messages, read_tools(body.get("tools")) + history.tools


class _History:
    """The messages that a list of input items makes. Several items in a row are one assistant turn."""

    def __init__(self, items: list[Json]) -> None:
        self.messages: list[Message] = []
        self.tools: list[Tool] = []  # those that the items declare
        self._outputs = {as_text(item.get("call_id")) for item in items if _kind(item).endswith("_output")}
        self._calling: Message | None = None  # the turn whose outputs are all still to come

    def add(self, item: Json) -> None:
        kind = _kind(item)
        if kind in _CALLS.split():
            self._add_call(item)
        elif kind.endswith("_output"):
            self._add_output(item)
        elif kind == "reasoning":
            if text := "\n".join(part for part in read_content(item.get("content")) if isinstance(part, str)):
                turn = self._turn(has_text=False)
                turn.reasoning = f"{turn.reasoning}\n{text}" if turn.reasoning else text
        elif kind == "additional_tools":
            self.tools += read_tools(item.get("tools"))
        elif kind in ("compaction", "item_reference"):
            self.messages.append(Message("user", [_UNREADABLE]))
        elif kind in ("message", "agent_message"):
            parts = read_content(item.get("content"))
            if (role := read_role(item.get("role"))) == "assistant":
                self._turn().parts += parts
            else:
                self.messages.append(Message(role, parts))
        elif kind.startswith("input_"):  # a part without a message around it
            self.messages.append(Message("user", read_content(item)))

    def _turn(self, has_text: bool = True) -> Message:
        """The open assistant turn, or a new one if that has calls, or has text that it may not have."""
        last = self.messages[-1] if self.messages else None
        if not last or last.role != "assistant" or last.tool_calls or (last.parts and not has_text):
            self.messages.append(last := Message("assistant"))
        return last

    def _add_call(self, item: Json) -> None:
        turn = self._calling
        # Codex may record a message between the calls of one turn. But after an interrupted call, a new turn begins.
        if not turn or not (turn is self.messages[-1] or turn.tool_calls[-1].id in self._outputs):
            turn = self._calling = self._turn()
        turn.tool_calls.append(read_call(item))

    def _add_output(self, item: Json) -> None:
        self._calling = None
        call_id = as_text(item.get("call_id"))
        if _kind(item) != "tool_search_output":
            self.messages.append(Message("tool", read_content(item.get("output")), tool_call_id=call_id))
            return
        declarations = [declaration for declaration in as_list(item.get("tools")) if isinstance(declaration, dict)]
        listing = json.dumps(well_formed(list(map(_listed, declarations))), ensure_ascii=False, separators=(",", ":"))
        self.messages.append(Message("tool", [listing], tool_call_id=call_id))
        if found := read_tools(declarations):
            self.messages.append(Message("system", tools=[replace(tool, deferred=False) for tool in found]))
            self.tools += [replace(tool, deferred=True) for tool in found]


def _kind(item: Json) -> str:
    return as_text(item.get("type")) or "message"


def _listed(declaration: Json) -> Json:
    """A declaration with the fields that the API reports."""
    if declaration.get("type") == "namespace":
        tools = [_listed(as_object(tool)) for tool in as_list(declaration.get("tools"))]
        return {key: declaration.get(key) for key in ("type", "name", "description")} | {"tools": tools}
    if declaration.get("type") == "function":
        return {key: declaration.get(key) for key in ("type", "name", "description", "parameters", "strict")}
    return declaration


class ResponsesWriter(ResponseWriter):
    """The writer of an OpenAI response."""

    id_prefix = "resp_"

    def __init__(self, tokenizer: Tokenizer, options: ResponseOptions, reply: ReplyOptions) -> None:
        super().__init__(tokenizer, options, reply)
        self._sequence_numbers = count()
        self._settings = _settings(options.body, reply.prompt)
        if options.stream:  # the openai client takes no event before response.created
            waiting = self._response("in_progress")
            self.opening = self._event("created", response=waiting) + self._event("in_progress", response=waiting)

    def keep_alive_event(self) -> str:
        """Codex's idle timer ignores comments."""
        return self._event("in_progress", response=self._response("in_progress") | {"instructions": None, "tools": []})

    def failure_event(self, error: Json) -> str:
        """The openai client looks for `error`, and Codex for a failed response."""
        cause = {"code": "server_error", "message": error["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": cause}, **error)

    def block_start_events(self, block: Block) -> str:
        index = len(self.blocks) - 1
        item = self._item(index, done=False)
        added = self._event("output_item.added", output_index=index, item=item)
        return added if block.kind == "call" else added + self._item_event("content_part.added", part=_part(block))

    def block_delta_events(self, block: Block, text: str) -> str:
        if block.kind == "reasoning":
            return self._item_event("reasoning_text.delta", delta=text)
        if block.kind == "text":
            return self._item_event("output_text.delta", delta=text, logprobs=token_entries(block.new_logprobs))
        return self._item_event("function_call_arguments.delta", delta=text) if block.tool.kind == "function" else ""

    def block_stop_events(self, block: Block) -> str:
        events = ""
        if block.kind == "reasoning":
            events += self._item_event("reasoning_text.done", text=block.text)
        elif block.kind == "text":
            events += self._item_event("output_text.done", text=block.text, logprobs=token_entries(block.logprobs))
        elif block.tool.kind == "function":
            events += self._item_event("function_call_arguments.done", arguments=block.text)
        elif block.tool.kind == "custom":
            events += self._item_event("custom_tool_call_input.delta", delta=block.freeform_input)
            events += self._item_event("custom_tool_call_input.done", input=block.freeform_input)
        if block.kind != "call":
            events += self._item_event("content_part.done", part=_part(block))
        index = len(self.blocks) - 1
        return events + self._event("output_item.done", output_index=index, item=self._item(index))

    def finish_events(self) -> str:
        response = self.document()
        return self._event(response["status"], response=response)

    def document(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.parser.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }
        result = {"output": [self._item(index) for index in range(len(self.blocks))], "usage": usage}
        if self.is_cut_off:
            details = {"reason": "max_output_tokens", **self.cause}
            return self._response("incomplete") | result | {"incomplete_details": details}
        return self._response("completed") | result | {"completed_at": int(time.time())}

    def _response(self, status: str) -> Json:
        header = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model}
        return header | {"status": status, "output": []} | self._settings

    def _item(self, index: int, done: bool = True) -> Json:
        block = self.blocks[index]
        cut = done and self.parser.finished and self.is_cut_off and block is self.blocks[-1] and block.kind != "call"
        item = {"id": self._item_id(index), "status": "incomplete" if cut else "completed" if done else "in_progress"}
        content = [_part(block)] if done else []
        if block.kind == "reasoning":
            reasoning = {"content": content, "summary": [], "encrypted_content": f"{self.id}-{index}"}
            return {"type": "reasoning", **item, **reasoning}
        if block.kind == "text":
            phase = "commentary" if self.parser.part == "calls" else "final_answer"
            return {"type": "message", **item, "role": "assistant", "phase": phase, "content": content}
        item["call_id"] = block.call_id
        if block.tool.kind == "tool_search":
            arguments = json.loads(block.text or "{}")
            return {"type": "tool_search_call", **item, "execution": "client", "arguments": arguments}
        item["name"] = block.tool.declared_name
        if block.tool.namespace:
            item["namespace"] = block.tool.namespace
        if block.tool.kind == "custom":
            return {"type": "custom_tool_call", **item, "input": block.freeform_input if done else ""}
        return {"type": "function_call", **item, "arguments": block.text}

    def _item_id(self, index: int) -> str:
        block = self.blocks[index]
        prefixes = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
        return f"{prefixes[block.tool.kind if block.kind == 'call' else block.kind]}_{self.id}_{index}"

    def _item_event(self, kind: str, **fields: Any) -> str:
        index = len(self.blocks) - 1
        place = {} if self.blocks[index].kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(index), output_index=index, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        name = f"response.{kind}"
        return server_event({"type": name, **fields, "sequence_number": next(self._sequence_numbers)}, name)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "annotations": [], "logprobs": token_entries(block.logprobs), "text": block.text}


def _settings(body: Json, prompt: Prompt) -> Json:
    """The fields in which a response repeats its request, and those that are empty until it ends."""
    defaults: Json = {
        **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "prompt_cache_key", "user")),
        **{"safety_identifier": None, "temperature": 1.0, "top_p": 1.0, "top_logprobs": 0, "metadata": {}},
        **{"frequency_penalty": 0.0, "presence_penalty": 0.0},
    }
    given = {name: well_formed(body[name]) for name in defaults if first_given(body.get(name)) is not None}
    effort = as_object(body.get("reasoning")).get("effort")
    text_format = as_object(as_object(body.get("text")).get("format")) or {"type": "text"}
    return {
        **defaults,
        **given,
        **dict.fromkeys(("completed_at", "content_filters", "error", "incomplete_details", "moderation", "usage")),
        **dict.fromkeys(("previous_response_id", "prompt_cache_retention")),
        **{"background": False, "service_tier": "default", "store": False, "truncation": "disabled"},
        "tools": [_flat_tool(tool) for tool in as_list(first_given(well_formed(body.get("tools"))))],
        "tool_choice": _tool_choice(body, prompt),
        "parallel_tool_calls": prompt.parallel_tool_calls,
        "reasoning": {"effort": effort if effort in _EFFORTS else None, "summary": None},
        "text": {"format": well_formed(text_format), "verbosity": None},
    }


def _flat_tool(declaration: Json) -> Json:
    """A declaration in this API's shape, though it may have come in that of Chat Completions."""
    kind = as_text(declaration.get("type")) or "function"
    return (as_object(declaration.get(kind)) or declaration) | {"type": kind}


def _tool_choice(body: Json, prompt: Prompt) -> Json | str:
    given = as_object(body.get("tool_choice"))
    is_own_spelling = given.get("type") in ("function", "custom", "allowed_tools") and given["type"] not in given
    return well_formed(given) if is_own_spelling else prompt.tool_choice
