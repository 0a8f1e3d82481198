"""What the writers of Chat Completions and Completions share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from ds4mlx.server.protocols.options import read_flag
from ds4mlx.server.protocols.writer import ChoiceOptions, ResponseOptions, ResponseWriter, server_event
from ds4mlx.text.json_values import Json


class ChoiceWriter(ResponseWriter):
    """A writer for the two APIs whose response is a list of choices, and whose streams interleave them."""

    document_kind: str
    chunk_kind: str

    def __init__(self, options: ResponseOptions, choice: ChoiceOptions) -> None:
        super().__init__(options, choice)
        self._has_usage_chunk = read_flag(options.body, "stream_options.include_usage")
        self._always_usage = read_flag(options.body, "stream_options.continuous_usage_stats")  # vLLM's
        self._always_timings = read_flag(options.body, "timings_per_token")  # llama.cpp's

    def chunk(self, fields: Json, extra: Json | None = None) -> str:
        """An event with `fields` in its one choice, and `extra` beside the choices."""
        chunk = self._envelope(self.chunk_kind, [self._entry(fields)]) | (extra or {})
        if self._always_usage:
            chunk |= _usage([self])
        if self._always_timings:
            chunk |= self.timings
        return server_event(chunk)

    def finish_events(self) -> str:
        extra = self.timings
        if self.options.choices == 1 and not self._has_usage_chunk:
            extra |= _usage([self])
        return self.chunk(self.last_fields() | self._ending(), extra)

    def close(self, writers: Sequence[Self]) -> str:
        if not self.options.stream:
            return super().close(writers)
        events = ""
        if self._has_usage_chunk:
            events = server_event(self._envelope(self.chunk_kind, []) | _usage(writers) | self.timings)
        return events + server_event("[DONE]")

    def document(self, writers: Sequence[Self]) -> Json:
        choices = [writer.whole_choice() for writer in writers]
        return self._envelope(self.document_kind, choices) | _usage(writers) | self.timings

    def whole_choice(self) -> Json:
        return self._entry(self.whole_fields() | self._ending())

    @abstractmethod
    def last_fields(self) -> Json:
        """The choice's content in the event that ends it."""

    @abstractmethod
    def whole_fields(self) -> Json:
        """The choice's content in a response that is not streamed."""

    def _entry(self, fields: Json) -> Json:
        return {"index": self.choice.index, "logprobs": None, "finish_reason": None, **fields}

    def _ending(self) -> Json:
        return {"finish_reason": "length" if self.is_cut_off else self.reply.finish_reason, **self.finish_detail}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        header = {"id": self.id, "object": kind, "created": self.options.created, "model": self.options.model}
        return header | {"system_fingerprint": None, "choices": choices, "usage": None}


def _usage(writers: Sequence[ChoiceWriter]) -> Json:
    """The usage of some choices. A prompt counts once, however many of them share it."""
    prompts = [writer.stats for writer in writers if writer is writers[0] or not writer.choice.shares_prompt]
    read = sum(stats.prompt_tokens for stats in prompts)
    cached = sum(stats.cached_tokens for stats in prompts)
    written = sum(writer.stats.generated_tokens for writer in writers)
    usage = {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": sum(writer.stats.reasoning_tokens for writer in writers)},
        "prompt_cache_hit_tokens": cached,
        "prompt_cache_miss_tokens": read - cached,
    }
    return {"usage": usage}
