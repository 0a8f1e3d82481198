"""OpenAI's Chat Completions API."""

from __future__ import annotations

from dataclasses import replace

from ds4mlx.errors import InputError
from ds4mlx.server.protocols.writer import Block, ResponseWriter, server_event
from ds4mlx.text.conversation import Message, read_chat_messages
from ds4mlx.text.json_values import Json
from ds4mlx.text.tools import Tool, read_tools


def read_history(body: Json) -> tuple[list[Message], list[Tool]]:
    if not body.get("messages"):
        raise InputError("messages must be a list of one or more messages.")
    messages, declared = read_chat_messages(body["messages"])
    if messages and messages[-1].role == "assistant" and body.get("continue_final_message") is True:
        messages[-1].prefix = True
    # This API has no tool search, so nothing could ever add a deferred tool.
    return messages, [replace(tool, deferred=False) for tool in (*read_tools(body.get("tools")), *declared)]


class ChatWriter(ResponseWriter):
    """The writer of a chat completion."""

    id_prefix = "chatcmpl-"

    def start_events(self) -> str:
        thinks = self.options.prompt.starts_in == "reasoning"
        opening = {"content": None, "reasoning_content": ""} if thinks else {"content": ""}
        return self._chunk({"role": "assistant", **opening})

    def block_start_events(self, block: Block) -> str:
        if block.kind != "call":
            return ""
        function = {"name": block.tool.declared_name, "arguments": ""}
        return self._call_chunk({"id": block.call_id, "type": "function", "function": function})

    def block_delta_events(self, block: Block, text: str) -> str:
        if block.kind == "call":
            return self._call_chunk({"function": {"arguments": text}})
        field = "content" if block.kind == "text" else "reasoning_content"
        return self._chunk({"content": None, "reasoning_content": None} | {field: text})

    def finish_events(self) -> str:
        choice = {"delta": {"content": "", "reasoning_content": None}, **self._finish()}
        return server_event(self._envelope("chat.completion.chunk", choice) | self._usage()) + server_event("[DONE]")

    def document(self) -> Json:
        message: Json = {"role": "assistant", "content": self.parser.text}
        if self.options.prompt.starts_in == "reasoning":
            message["reasoning_content"] = self.parser.reasoning
        if calls := [block for block in self.blocks if block.kind == "call"]:
            message["tool_calls"] = [{"index": index, **_call(block)} for index, block in enumerate(calls)]
        return self._envelope("chat.completion", {"message": message, **self._finish()}) | self._usage()

    def _call_chunk(self, call: Json) -> str:
        index = sum(block.kind == "call" for block in self.blocks) - 1
        return self._chunk({"tool_calls": [{"index": index, **call}]})

    def _chunk(self, delta: Json) -> str:
        return server_event(self._envelope("chat.completion.chunk", {"delta": delta, "finish_reason": None}))

    def _envelope(self, kind: str, choice: Json) -> Json:
        header = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return header | {"system_fingerprint": None, "choices": [{"index": 0, "logprobs": None, **choice}]}

    def _finish(self) -> Json:
        return {"finish_reason": "length" if self.is_cut_off else self.parser.finish_reason, **self.cause}

    def _usage(self) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.parser.reasoning_tokens},
            "prompt_cache_hit_tokens": self.cached_tokens,
            "prompt_cache_miss_tokens": self.prompt_tokens - self.cached_tokens,
        }
        return {"usage": usage}


def _call(block: Block) -> Json:
    name = block.tool.declared_name
    if block.tool.kind == "custom":
        return {"id": block.call_id, "type": "custom", "custom": {"name": name, "input": block.freeform_input}}
    return {"id": block.call_id, "type": "function", "function": {"name": name, "arguments": block.text}}
