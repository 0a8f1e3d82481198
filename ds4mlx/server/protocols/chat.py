"""OpenAI's Chat Completions API."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ds4mlx.errors import InputError
from ds4mlx.outputs import TokenLogprob
from ds4mlx.server.protocols.choices import ChoiceWriter
from ds4mlx.server.protocols.writer import OutputBlock, logprob_entries
from ds4mlx.text.conversation import Message, read_chat_messages
from ds4mlx.text.json_values import Json
from ds4mlx.text.tools import Tool, read_tools


def read_history(body: Json) -> tuple[list[Message], list[Tool]]:
    if not body.get("messages"):
        raise InputError("messages must be a list of one or more messages.")
    messages, declared = read_chat_messages(body["messages"])
    # This API has no tool search, so nothing could ever add a deferred tool.
    return messages, [replace(tool, deferred=False) for tool in (*read_tools(body.get("tools")), *declared)]


class ChatWriter(ChoiceWriter):
    """The writer of a chat completion."""

    id_prefix = "chatcmpl-"
    document_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def start_events(self) -> str:
        thinks = self.choice.prompt.starts_in == "reasoning"
        opening = {"content": None, "reasoning_content": ""} if thinks else {"content": ""}
        return self.chunk({"delta": {"role": "assistant", **opening}})

    def progress_event(self, fields: Json) -> str:
        return self.chunk({"delta": {"content": None}}, fields)

    def block_start_events(self, block: OutputBlock) -> str:
        if block.kind == "call" and block.tool.kind != "custom":
            return self._call_chunk(_call(block))
        return ""

    def block_delta_events(self, block: OutputBlock, text: str, logprobs: Sequence[TokenLogprob]) -> str:
        if block.kind == "call":
            return "" if block.tool.kind == "custom" else self._call_chunk({"function": {"arguments": text}})
        field = "content" if block.kind == "text" else "reasoning_content"
        delta = {"content": None, "reasoning_content": None} | {field: text}
        return self.chunk({"delta": delta, "logprobs": self._logprobs({block.kind: logprobs})})

    def block_stop_events(self, block: OutputBlock) -> str:
        """A custom tool's call is sent whole, since its input is known only when its arguments are complete JSON."""
        return self._call_chunk(_call(block)) if block.tool.kind == "custom" else ""

    def last_fields(self) -> Json:
        return {"delta": {"content": "", "reasoning_content": None}}

    def whole_fields(self) -> Json:
        message: Json = {"role": "assistant", "content": self.reply.text}
        if self.choice.prompt.starts_in == "reasoning":
            message["reasoning_content"] = self.reply.reasoning
        if calls := [block for block in self.blocks if block.kind == "call"]:
            message["tool_calls"] = [{"index": index, **_call(block)} for index, block in enumerate(calls)]
        return {"message": message, "logprobs": self._logprobs({block.kind: block.logprobs for block in self.blocks})}

    def _logprobs(self, by_kind: dict[str, Sequence[TokenLogprob]]) -> Json | None:
        """The log probabilities of blocks. Those of the reasoning have a field of their own, as in DeepSeek's API."""
        if not self.options.logprobs:
            return None
        fields = {"content": logprob_entries(by_kind.get("text", [])), "refusal": None}
        if "reasoning" in by_kind:
            fields["reasoning_content"] = logprob_entries(by_kind["reasoning"])
        return fields

    def _call_chunk(self, call: Json) -> str:
        index = sum(block.kind == "call" for block in self.blocks) - 1
        return self.chunk({"delta": {"tool_calls": [{"index": index, **call}]}})


def _call(block: OutputBlock) -> Json:
    name = block.tool.declared_name
    if block.tool.kind == "custom":
        return {"id": block.call_id, "type": "custom", "custom": {"name": name, "input": block.freeform_input}}
    return {"id": block.call_id, "type": "function", "function": {"name": name, "arguments": block.text}}
