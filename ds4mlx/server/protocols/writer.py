"""What the writers of all the APIs share: a reply as a series of blocks, and server-sent events."""

from __future__ import annotations

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Literal, Self

from ds4mlx.outputs import Reasoning, Text, TokenLogprob, ToolCall, ToolCallDelta
from ds4mlx.text.json_values import Json, as_object, as_text
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.reply import ReplyParser, ReplyPiece
from ds4mlx.text.tokenizer import Tokenizer
from ds4mlx.text.tools import Tool


def server_event(data: Json | str, name: str | None = None) -> str:
    text = data if isinstance(data, str) else compact(data)
    return f"event: {name}\ndata: {text}\n\n" if name else f"data: {text}\n\n"


def compact(document: Json) -> str:
    return json.dumps(document, separators=(",", ":"))


@dataclass(frozen=True)
class ResponseOptions:
    """What a writer must know of its request. All the choices of a response share it."""

    body: Json
    stream: bool
    stream_tool_calls: bool  # send arguments as they are written, rather than once all calls are known to be good
    logprobs: bool = False
    choices: int = 1
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))


@dataclass(frozen=True)
class ReplyOptions:
    """What a writer must know of its own choice."""

    prompt: Prompt
    room: int  # tokens of context that the prompt leaves
    index: int = 0
    shares_prompt: bool = False  # with the choice before, whose usage counts it


@dataclass
class Block:
    """One part of a reply: its reasoning, its text, or a call, whose text is the arguments."""

    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    tool: Tool = field(default_factory=lambda: Tool(""))
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)  # of the tokens of its reasoning or its text
    new_logprobs: list[TokenLogprob] = field(default_factory=list)  # those of the last piece

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def freeform_input(self) -> str:
        """What a custom tool is given: its one argument, whatever the model has called it."""
        arguments = as_object(json.loads(self.text))
        return as_text(arguments.get("input", next(iter(arguments.values()), "")))


class ResponseWriter(ABC):
    """A writer of one reply, which turns its tokens into server-sent events or, at the end, into a document."""

    id_prefix: str

    def __init__(self, tokenizer: Tokenizer, options: ResponseOptions, reply: ReplyOptions) -> None:
        self.parser = ReplyParser(tokenizer, reply.prompt, lenient=True)
        self.options = options
        self.reply = reply
        self.id = self.id_prefix + options.id
        self.model = options.body["model"]
        self.created = options.created
        self.blocks: list[Block] = []
        self.prompt_tokens = len(reply.prompt.ids)
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.opening = ""  # what a stream says at once, before the request has had its turn
        self._tokenizer = tokenizer
        self._logprobs: list[TokenLogprob] = []  # of the tokens whose text the parser has not given out
        self._streams_calls = options.stream and options.stream_tool_calls

    @property
    def is_cut_off(self) -> bool:
        """No API has a finish reason for a broken call. Clients take it best as a reply that was cut off."""
        return self.parser.finish_reason in ("length", "invalid_tool_call")

    @property
    def cause(self) -> Json:
        """The added field that says why a reply was cut off, if that was not for its length."""
        is_broken = self.parser.finish_reason == "invalid_tool_call"
        detail = "invalid_tool_call" if is_broken else self.parser.finish_detail
        return {"finish_detail": detail} if detail else {}

    def start(self, cached_tokens: int) -> str:
        self.cached_tokens = cached_tokens
        return self.start_events() if self.options.stream else ""

    def add_prompt_logprobs(self, tokens: list[TokenLogprob]) -> None:
        """Take those of all the prompt's tokens but the first, which only Completions asks for."""
        raise NotImplementedError

    def add_logprob(self, token: TokenLogprob) -> None:
        """Take that of the token which is pushed next."""
        if token.id not in (self._tokenizer.think_end_id, self._tokenizer.eos_id) and self.parser.part != "calls":
            self._logprobs.append(token)

    def push(self, token: int) -> str:
        self.generated_tokens += 1
        part = self.parser.part
        events = self._add(self.parser.push(token))
        if self.parser.part != part:
            self._logprobs = []
        return events

    def finish(self, ended: bool) -> str:
        events = self._add(self.parser.finish(ended))
        if not self.options.stream:
            return ""
        if self.blocks and self.blocks[-1].kind == "call" and not self.parser.tool_calls:
            self.blocks.pop()  # it is left open, since agents run a call as soon as it is closed
        elif self.blocks:
            events += self.block_stop_events(self.blocks[-1])
        return events + self.finish_events()

    def close(self, choices: Sequence[Self]) -> str:
        """The end of the body, once all of the response's choices have finished. This writer is the first of them."""
        return "" if self.options.stream else compact(self.document())

    def keep_alive_event(self) -> str:
        """What a stream says whenever it has been silent."""
        return ": keep-alive\n\n"

    def failure_event(self, error: Json) -> str:
        """What ends a stream that has failed. `error` is the body that a refusal would have had."""
        return server_event(error, error.get("type"))

    def _add(self, pieces: Iterable[ReplyPiece]) -> str:
        events = ""
        for piece in pieces:
            if not isinstance(piece, ToolCall):
                events += self._append(piece)
            elif not self._streams_calls:
                events += self._append(ToolCallDelta(piece.id, piece.name, piece.arguments))
        if self._streams_calls:
            events += "".join(map(self._append, self.parser.call_deltas))
        return events

    def _append(self, piece: Reasoning | Text | ToolCallDelta) -> str:
        if isinstance(piece, ToolCallDelta):
            block = Block("call", piece.id, self._tool(piece.name))
        else:
            block = Block("reasoning" if isinstance(piece, Reasoning) else "text")
        events = ""
        previous = self.blocks[-1] if self.blocks else None
        if previous and (previous.kind, previous.call_id) == (block.kind, block.call_id):
            block = previous
        else:
            if previous and self.options.stream:
                events += self.block_stop_events(previous)
            self.blocks.append(block)
            if self.options.stream:
                events += self.block_start_events(block)
        block.new_logprobs = [] if block.kind == "call" else self._take_logprobs(piece.text)
        block.logprobs += block.new_logprobs
        block.pieces.append(piece.text)
        return events + self.block_delta_events(block, piece.text) if self.options.stream else ""

    def _take_logprobs(self, text: str) -> list[TokenLogprob]:
        """Those of the tokens that `text` came from: not of the line breaks that the parser has dropped before it."""
        tokens = self._logprobs
        self._logprobs = []
        return tokens if text.startswith("\n") else list(dropwhile(lambda t: not t.bytes.strip(b"\n"), tokens))

    def _tool(self, name: str) -> Tool:
        declared = (tool for tool in self.reply.prompt.tools if tool.name == name)
        return next(declared, None) or Tool(name, declared_name=name)

    # In each of the block's events, the block is the last of `blocks`.

    def start_events(self) -> str:
        return ""

    def block_start_events(self, block: Block) -> str:
        return ""

    @abstractmethod
    def block_delta_events(self, block: Block, text: str) -> str: ...

    def block_stop_events(self, block: Block) -> str:
        return ""

    @abstractmethod
    def finish_events(self) -> str: ...

    @abstractmethod
    def document(self) -> Json:
        """The whole response, if this is its only choice."""
