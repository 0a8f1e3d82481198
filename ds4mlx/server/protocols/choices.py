"""What the writers of Chat Completions and Completions share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from ds4mlx.server.protocols.writer import ResponseWriter, compact, server_event
from ds4mlx.text.json_values import Json, as_object


class ChoiceWriter(ResponseWriter):
    """A writer for the two APIs whose response is a list of choices, and whose streams interleave them."""

    document_kind: str
    chunk_kind: str

    def finish_events(self) -> str:
        usage = {"usage": self.usage([self])} if self.options.choices == 1 else {}
        return server_event(self._envelope(self.chunk_kind, [self.last_chunk()]) | usage)

    def close(self, choices: Sequence[Self]) -> str:
        if not self.options.stream:
            return compact(self._document(choices))
        events = ""
        if len(choices) > 1 and as_object(self.options.body.get("stream_options")).get("include_usage"):
            events = server_event(self._envelope(self.chunk_kind, []) | {"usage": self.usage(choices)})
        return events + server_event("[DONE]")

    def document(self) -> Json:
        return self._document([self])

    def chunk(self, choice: Json) -> str:
        return server_event(self._envelope(self.chunk_kind, [self.choice(choice)]))

    def choice(self, fields: Json) -> Json:
        return {"index": self.reply.index, "logprobs": None, "finish_reason": None, **fields}

    def ending(self) -> Json:
        return {"finish_reason": "length" if self.is_cut_off else self.parser.finish_reason, **self.cause}

    def usage(self, choices: Sequence[Self]) -> Json:
        prompts = [choice for choice in choices if not choice.reply.shares_prompt]
        read = sum(choice.prompt_tokens for choice in prompts)
        cached = sum(choice.cached_tokens for choice in prompts)
        written = sum(choice.generated_tokens for choice in choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(c.parser.reasoning_tokens for c in choices)},
            "prompt_cache_hit_tokens": cached,
            "prompt_cache_miss_tokens": read - cached,
        }

    @abstractmethod
    def last_chunk(self) -> Json:
        """The choice in the event that ends it."""

    @abstractmethod
    def whole_choice(self) -> Json:
        """The choice in a response that is not streamed."""

    def _document(self, choices: Sequence[Self]) -> Json:
        envelope = self._envelope(self.document_kind, [choice.whole_choice() for choice in choices])
        return envelope | {"usage": self.usage(choices)}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        header = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return header | {"system_fingerprint": None, "choices": choices, "usage": None}
