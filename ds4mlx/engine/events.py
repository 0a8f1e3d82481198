"""What a generation reports while it runs, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ds4mlx.text.events import Reasoning, Text, TokenLogprob, ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "invalid_tool_call"]


@dataclass
class Stats:
    """The counts and timings of one reply, kept up to date while it is generated."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt: those that needed no prefill
    generated_tokens: int = 0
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
        """The share of experts that were in the expert cache when needed; None when all are resident."""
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
    parsed: Any = None  # with `schema`: the answer's value or instance, if the answer is whole
    logprobs: list[TokenLogprob] | None = None  # if asked for, one for each of `token_ids`
    finish_detail: Literal["loop"] | None = None  # why it ended as "length" before its limit

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Progress:
    """Prefill has covered `done` of the prompt's `total` tokens."""

    done: int
    total: int


@dataclass(frozen=True)
class Done:
    """The last event of a generation."""

    reply: Reply


Event = Progress | Reasoning | Text | ToolCall | Done
