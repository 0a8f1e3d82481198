"""What a generation reports while it runs, and what it returns."""

from __future__ import annotations

import builtins
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls", "invalid_tool_call"]
FinishDetail = Literal["loop", "invalid_answer"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log probability, and in `top` the likeliest tokens for its place, best first."""

    id: int
    logprob: float
    bytes: builtins.bytes  # may be only a part of a character
    top: tuple[TokenLogprob, ...] = ()

    @property
    def token(self) -> str:
        """Its bytes as text, with U+FFFD for a part of a character."""
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class Progress:
    """Prefill has covered `done` of the prompt's `total` tokens."""

    done: int
    total: int


@dataclass(frozen=True)
class PromptLogprobs:
    """The log probability of each of a prompt's tokens but the first."""

    entries: list[TokenLogprob]


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the model's thinking, with its tokens' log probabilities if they were asked for."""

    text: str
    logprobs: tuple[TokenLogprob, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Text:
    """The next piece of the answer, with its tokens' log probabilities if they were asked for."""

    text: str
    logprobs: tuple[TokenLogprob, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class ToolCall:
    """A complete call. `arguments` is the text of a JSON object."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ToolCallDelta:
    """The next piece of the arguments of a call that is still being written, and may yet turn out broken."""

    id: str
    name: str
    text: str


@dataclass
class Stats:
    """The counts and timings of one reply, kept up to date while it is generated."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt: those that needed no prefill
    generated_tokens: int = 0
    reasoning_tokens: int = 0  # of the generated ones
    steps: int = 0  # passes of the main model while decoding
    drafted: int = 0
    accepted: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    peak_memory: int = 0  # bytes
    expert_hits: int = 0  # these three count only when experts are streamed
    expert_misses: int = 0
    bytes_read: int = 0

    @property
    def prefill_tokens_per_second(self) -> float:
        prefilled = self.prompt_tokens - self.cached_tokens - 1  # the last is the first step's
        return prefilled / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def hit_rate(self) -> float | None:
        """The share of experts that were in the expert cache when needed, or None if all are resident."""
        needed = self.expert_hits + self.expert_misses
        return self.expert_hits / needed if needed else None


@dataclass(frozen=True)
class Reply:
    """A finished generation."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: FinishReason
    token_ids: list[int]  # all that was generated, the end token too
    stats: Stats = field(compare=False)
    model: str = ""
    parsed: Any = None  # with `schema`: the answer's value or instance, if the answer is whole and fits
    logprobs: list[TokenLogprob] | None = None  # if asked for, one for each of `token_ids`
    finish_detail: FinishDetail | None = None
    answer_error: str | None = None  # with "invalid_answer": where the answer breaks its schema
    stop_string: str | None = None  # the one that ended the answer

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-style message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Done:
    """The last event of a generation."""

    reply: Reply


Event = Progress | PromptLogprobs | Reasoning | Text | ToolCallDelta | ToolCall | Done
"""PromptLogprobs and ToolCallDelta come only to callers that ask for them."""


@dataclass(frozen=True)
class Status:
    """An engine's limits, and its load at one moment."""

    context: int
    max_sequences: int
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # the share of the KV caches' budget that running requests take
    failure: BaseException | None = None  # what has stopped the engine, if anything has
