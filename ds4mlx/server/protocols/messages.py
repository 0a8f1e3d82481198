"""Anthropic's Messages API."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from ds4mlx.errors import InputError
from ds4mlx.outputs import TokenLogprob
from ds4mlx.server.protocols.writer import OutputBlock, ResponseWriter, server_event
from ds4mlx.text.content import read_content
from ds4mlx.text.conversation import BILLING_HEADER, Message, read_assistant_message, read_role, tool_result
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, well_formed
from ds4mlx.text.tools import Tool, markup_name, read_tools


def read_history(body: Json) -> tuple[list[Message], list[Tool]]:
    if not body.get("messages"):
        raise InputError("messages must be a list of one or more messages.")
    tools = read_tools(body.get("tools"))
    messages = [] if body.get("system") is None else [_system_prompt(body["system"])]
    for item in as_list(body["messages"]):
        fields = item if isinstance(item, dict) else {"content": item}
        role = read_role(fields.get("role"))
        blocks = [b for b in as_list(fields.get("content")) if as_object(b).get("type") != "redacted_thinking"]
        if role not in ("assistant", "system"):
            messages += _user_turn(blocks, tools)
        elif not any(blocks):  # a reply that was only a broken call, or a system message that only carries settings
            continue
        elif role == "assistant":
            messages.append(read_assistant_message({"content": blocks}))
        else:
            messages.append(_system_message(blocks, tools))
    return messages, tools


def _system_prompt(system: Any) -> Message:
    parts = read_content(system)
    if isinstance(system, list) and parts and isinstance(parts[0], str) and BILLING_HEADER.match(parts[0]):
        del parts[0]
    return Message("system", parts)


def _system_message(blocks: list[Any], tools: list[Tool]) -> Message:
    message = Message("system")
    for block in blocks:
        if as_object(block).get("type") == "tool_addition":
            message.tools += _referenced(as_object(block.get("tool")).get("name"), tools)
        else:
            message.parts += read_content(block)
    return message


def _user_turn(blocks: list[Any], tools: list[Tool]) -> list[Message]:
    """The results of tools, then what the user says, then the deferred tools that the results have found."""
    results = [block for block in blocks if as_object(block).get("type") == "tool_result"]
    said = [block for block in blocks if as_object(block).get("type") != "tool_result"]
    messages = [
        tool_result(result.get("content"), as_text(result.get("tool_use_id")), is_error=result.get("is_error") is True)
        for result in results
    ]
    if said:
        messages.append(Message("user", read_content(said)))
    parts = (as_object(part) for result in results for part in as_list(result.get("content")))
    names = (part.get("tool_name") for part in parts if part.get("type") == "tool_reference")
    if found := [tool for name in names for tool in _referenced(name, tools)]:
        messages.append(Message("system", tools=found))
    return messages


def _referenced(name: Any, tools: list[Tool]) -> list[Tool]:
    return [replace(tool, deferred=False) for tool in tools if tool.name == markup_name(name)]


class MessagesWriter(ResponseWriter):
    """The writer of an Anthropic message."""

    id_prefix = "msg_"

    def keep_alive_event(self) -> str:
        return _event("ping")

    def start_events(self) -> str:
        return _event("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}))

    def progress_event(self, fields: Json) -> str:
        return _event("ping", **fields)

    def block_start_events(self, block: OutputBlock) -> str:
        content = self._content(block)
        if block.kind == "reasoning":
            content["signature"] = ""  # it follows in a delta
        return _event("content_block_start", index=len(self.blocks) - 1, content_block=content)

    def block_delta_events(self, block: OutputBlock, text: str, logprobs: Sequence[TokenLogprob]) -> str:
        kind, field = {
            "reasoning": ("thinking_delta", "thinking"),
            "text": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        return self._delta({"type": kind, field: text})

    def block_stop_events(self, block: OutputBlock) -> str:
        signature = self._delta({"type": "signature_delta", "signature": self.id}) if block.kind == "reasoning" else ""
        return signature + _event("content_block_stop", index=len(self.blocks) - 1)

    def finish_events(self) -> str:
        return _event("message_delta", delta=self._stop(), usage=self._usage(), **self.timings) + _event("message_stop")

    def document(self, writers: Sequence[Self]) -> Json:
        return self._message([self._content(block) for block in self.blocks], self._stop()) | self.timings

    def _delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=len(self.blocks) - 1, delta=delta)

    def _message(self, content: list[Json], stop: Json) -> Json:
        header = {"id": self.id, "type": "message", "role": "assistant", "model": self.options.model}
        return header | {"content": content, **stop, "usage": self._usage()}

    def _content(self, block: OutputBlock) -> Json:
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": self.id}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        arguments = json.loads(block.text or "{}", parse_float=lambda number: well_formed(float(number)))
        return {"type": "tool_use", "id": block.call_id, "name": block.tool.declared_name, "input": arguments}

    def _stop(self) -> Json:
        reply = self.reply
        if self.is_cut_off and self.stats.generated_tokens >= self.choice.room:
            reason = "model_context_window_exceeded"
        elif self.is_cut_off:
            reason = "max_tokens"
        elif reply.tool_calls:
            reason = "tool_use"
        else:
            reason = "end_turn" if reply.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": reply.stop_string, **self.finish_detail}

    def _usage(self) -> Json:
        stats = self.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": stats.cached_tokens,
            "output_tokens": stats.generated_tokens,
            "service_tier": "standard",
        }


def _event(kind: str, **fields: Any) -> str:
    return server_event({"type": kind, **fields}, kind)
