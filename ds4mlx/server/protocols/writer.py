"""What the writers of all the APIs share: a reply as a series of blocks, server-sent events, and timings."""

from __future__ import annotations

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from ds4mlx.outputs import Done, Event, Progress, Reasoning, Reply, Stats, Text, TokenLogprob, ToolCall, ToolCallDelta
from ds4mlx.server.errors import ApiError
from ds4mlx.text.json_values import Json, as_object, as_text
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tools import Tool


@dataclass(frozen=True)
class ResponseOptions:
    """What a writer must know of its request. All the choices of a response share it."""

    body: Json
    model: str  # the name of the model that answers, whichever the request has named
    stream: bool
    stream_tool_calls: bool  # send arguments as they are written, rather than once all calls are known to be good
    logprobs: bool
    return_progress: bool
    choices: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))


@dataclass(frozen=True)
class ChoiceOptions:
    """What a writer must know of its own choice."""

    prompt: Prompt
    room: int  # tokens of context that the prompt leaves
    index: int
    shares_prompt: bool  # with the choice before, whose usage counts it


@dataclass
class OutputBlock:
    """One part of a reply: its reasoning, its text, or a call, whose text is the arguments."""

    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    tool: Tool = field(default_factory=lambda: Tool(""))
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def freeform_input(self) -> str:
        """What a custom tool is given: its one argument, whatever the model has called it."""
        arguments = as_object(json.loads(self.text))
        return as_text(arguments.get("input", next(iter(arguments.values()), "")))


class ResponseWriter(ABC):
    """A writer of one reply, which turns its events into server-sent events or, at the end, into a document."""

    id_prefix: str
    reply: Reply  # once `is_done`

    def __init__(self, options: ResponseOptions, choice: ChoiceOptions) -> None:
        self.options = options
        self.choice = choice
        self.id = self.id_prefix + options.id
        self.stats = Stats()
        self.blocks: list[OutputBlock] = []
        self.has_calls = False
        self.is_done = False
        self._started = False

    def open(self) -> str:
        """What a stream says as soon as its request is accepted, before that has had its turn."""
        return ""

    def write(self, event: Event, stats: Stats) -> str:
        """The text to send for the reply's next event, which is empty unless the response is streamed."""
        self.stats = stats
        text = ""
        if self.options.stream and not self._started:
            self._started = True
            text = self.start_events()
        match event:
            case Progress(done, total) if self.options.stream and self.options.return_progress:
                milliseconds = round(stats.prefill_seconds * 1000)
                progress = {"total": total, "cache": stats.cached_tokens, "processed": done, "time_ms": milliseconds}
                text += self.progress_event({"prompt_progress": progress})
            case Reasoning():
                text += self._append(OutputBlock("reasoning"), event.text, event.logprobs)
            case Text():
                text += self._append(OutputBlock("text"), event.text, event.logprobs)
            case ToolCallDelta():
                text += self._append(self._call_block(event), event.text)
            case ToolCall() if not self.options.stream_tool_calls:
                text += self._append(self._call_block(event), event.arguments)
            case Done(reply):
                text += self._finish(reply)
        return text

    def close(self, writers: Sequence[Self]) -> str:
        """The end of the body, once all of the response's choices have finished. This writer is the first of them."""
        return "" if self.options.stream else compact(self.document(writers))

    def keep_alive_event(self) -> str:
        """What a stream says whenever it has been silent."""
        return ": keep-alive\n\n"

    def failure_event(self, error: Json) -> str:
        """What ends a stream that has failed. `error` is the body that a refusal would have had."""
        return error_event(error)

    @property
    def is_cut_off(self) -> bool:
        """No API has a finish reason for a broken call. Clients take it best as a reply that was cut off."""
        return self.reply.finish_reason in ("length", "invalid_tool_call")

    @property
    def finish_detail(self) -> Json:
        """The added field that says why a reply was cut off, if that was not for its length."""
        if self.reply.finish_reason == "invalid_tool_call":
            return {"finish_detail": "invalid_tool_call"}
        return {"finish_detail": self.reply.finish_detail} if self.reply.finish_detail else {}

    @property
    def timings(self) -> Json:
        """llama.cpp's added field, for the reply so far."""
        stats = self.stats
        timings: Json = {"cache_n": stats.cached_tokens, "draft_n": stats.drafted, "draft_n_accepted": stats.accepted}
        for phase, tokens, seconds in (
            ("prompt", stats.prompt_tokens - stats.cached_tokens, stats.prefill_seconds),
            ("predicted", stats.generated_tokens, stats.decode_seconds),
        ):
            timings[f"{phase}_n"] = tokens
            timings[f"{phase}_ms"] = seconds * 1000
            timings[f"{phase}_per_token_ms"] = seconds * 1000 / tokens if tokens else 0.0
        timings["prompt_per_second"] = stats.prefill_tokens_per_second
        timings["predicted_per_second"] = stats.tokens_per_second
        return {"timings": timings}

    def _call_block(self, call: ToolCall | ToolCallDelta) -> OutputBlock:
        self.has_calls = True
        declared = (tool for tool in self.choice.prompt.tools if tool.name == call.name)
        return OutputBlock("call", call.id, next(declared, None) or Tool(call.name, declared_name=call.name))

    def _append(self, new: OutputBlock, text: str, logprobs: Sequence[TokenLogprob] = ()) -> str:
        """Add a piece to the last block, or open `new` for it if it does not belong there."""
        events = ""
        last = self.blocks[-1] if self.blocks else None
        if not last or (last.kind, last.call_id) != (new.kind, new.call_id):
            if last and self.options.stream:
                events += self.block_stop_events(last)
            self.blocks.append(new)
            if self.options.stream:
                events += self.block_start_events(new)
        block = self.blocks[-1]
        block.pieces.append(text)
        block.logprobs += logprobs
        if self.options.stream:
            events += self.block_delta_events(block, text, logprobs)
        return events

    def _finish(self, reply: Reply) -> str:
        if reply.finish_detail == "invalid_answer":
            raise ApiError(422, as_text(reply.answer_error), "invalid_answer")
        self.reply = reply
        self.is_done = True
        if not self.options.stream:
            return ""
        events = ""
        if self.blocks and self.blocks[-1].kind == "call" and not reply.tool_calls:
            self.blocks.pop()  # it is left open, since agents run a call as soon as it is closed
        elif self.blocks:
            events = self.block_stop_events(self.blocks[-1])
        return events + self.finish_events()

    # What each API sends. In each of a block's events, the block is the last of `blocks`.

    def start_events(self) -> str:
        return ""

    @abstractmethod
    def progress_event(self, fields: Json) -> str:
        """An event that adds nothing to the reply, and carries `fields`."""

    def block_start_events(self, block: OutputBlock) -> str:
        return ""

    @abstractmethod
    def block_delta_events(self, block: OutputBlock, text: str, logprobs: Sequence[TokenLogprob]) -> str: ...

    def block_stop_events(self, block: OutputBlock) -> str:
        return ""

    @abstractmethod
    def finish_events(self) -> str: ...

    @abstractmethod
    def document(self, writers: Sequence[Self]) -> Json:
        """The whole response, given the writers of all its choices."""


def server_event(data: Json | str, name: str | None = None) -> str:
    text = data if isinstance(data, str) else compact(data)
    return f"event: {name}\ndata: {text}\n\n" if name else f"data: {text}\n\n"


def error_event(error: Json) -> str:
    """A refusal's body as an event. Anthropic's has a type, which names the event."""
    return server_event(error, error.get("type"))


def compact(document: Json) -> str:
    return json.dumps(document, separators=(",", ":"))


def logprob_entries(tokens: Iterable[TokenLogprob]) -> list[Json]:
    """Log probabilities in the shape of Chat Completions and Responses."""

    def entry(token: TokenLogprob) -> Json:
        return {"token": token_spelling(token.bytes), "logprob": token.logprob, "bytes": list(token.bytes)}

    return [entry(token) | {"top_logprobs": [entry(other) for other in token.top]} for token in tokens]


def token_spelling(data: bytes) -> str:
    """A token's text. A part of a character is written out in OpenAI's way, so that no two tokens look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
