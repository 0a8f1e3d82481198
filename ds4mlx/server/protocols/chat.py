"""OpenAI's Chat Completions API."""

from __future__ import annotations

from dataclasses import replace

from ds4mlx.errors import InputError
from ds4mlx.outputs import TokenLogprob
from ds4mlx.server.protocols.choices import ChoiceWriter
from ds4mlx.server.protocols.logprobs import token_entries
from ds4mlx.server.protocols.writer import Block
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


class ChatWriter(ChoiceWriter):
    """The writer of a chat completion."""

    id_prefix = "chatcmpl-"
    document_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def start_events(self) -> str:
        thinks = self.reply.prompt.starts_in == "reasoning"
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
        delta = {"content": None, "reasoning_content": None} | {field: text}
        return self.chunk({"delta": delta, "logprobs": self._scores({block.kind: block.new_logprobs})})

    def last_chunk(self) -> Json:
        return self.choice({"delta": {"content": "", "reasoning_content": None}, **self.ending()})

    def whole_choice(self) -> Json:
        message: Json = {"role": "assistant", "content": self.parser.text}
        if self.reply.prompt.starts_in == "reasoning":
            message["reasoning_content"] = self.parser.reasoning
        if calls := [block for block in self.blocks if block.kind == "call"]:
            message["tool_calls"] = [{"index": index, **_call(block)} for index, block in enumerate(calls)]
        logprobs = self._scores({block.kind: block.logprobs for block in self.blocks})
        return self.choice({"message": message, "logprobs": logprobs, **self.ending()})

    def _scores(self, by_kind: dict[str, list[TokenLogprob]]) -> Json | None:
        """Those of the reasoning have a field of their own, as in DeepSeek's API."""
        if not self.options.logprobs:
            return None
        reasoning = {"reasoning_content": token_entries(by_kind["reasoning"])} if "reasoning" in by_kind else {}
        return {"content": token_entries(by_kind.get("text", [])), "refusal": None, **reasoning}

    def _call_chunk(self, call: Json) -> str:
        index = sum(block.kind == "call" for block in self.blocks) - 1
        return self._chunk({"tool_calls": [{"index": index, **call}]})

    def _chunk(self, delta: Json) -> str:
        return self.chunk({"delta": delta})


def _call(block: Block) -> Json:
    name = block.tool.declared_name
    if block.tool.kind == "custom":
        return {"id": block.call_id, "type": "custom", "custom": {"name": name, "input": block.freeform_input}}
    return {"id": block.call_id, "type": "function", "function": {"name": name, "arguments": block.text}}
