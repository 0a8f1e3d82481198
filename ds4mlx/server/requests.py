"""From a request's body to an order for the worker. Everything that can be refused is refused here, before it waits."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from ds4mlx.errors import ContextError, InputError
from ds4mlx.sampling import SamplingParams
from ds4mlx.server.protocols.completions import CompletionWriter, completion_prompt
from ds4mlx.server.protocols.requests import Api, read_request
from ds4mlx.server.protocols.writer import ApiWriter
from ds4mlx.text.prompt import conversion, stop_strings

if TYPE_CHECKING:
    from ds4mlx.dspark.speculation import Drafting
    from ds4mlx.engine.engine import Engine

MAX_TOKENS = 65_536
"""Ends a reply that loops, when neither the request nor the server sets a limit."""

_UNSUPPORTED = {
    **dict.fromkeys(("logprobs", "top_logprobs", "logit_bias", "echo", "suffix", "audio"), "Leave it out."),
    **dict.fromkeys(("previous_response_id", "conversation"), "No response is stored: send the whole conversation."),
    "background": "Stream the response instead.",
    "functions": "Use tools.",
}


@dataclass(frozen=True)
class GenerationRequest:
    ids: list[int]
    params: SamplingParams
    max_tokens: int
    draft: Drafting
    stream: bool
    writer: ApiWriter | CompletionWriter


class RequestReader:
    """`defaults` are arguments of `generate`, and apply where a request is silent. Touches no tensor."""

    def __init__(self, engine: Engine, defaults: Mapping[str, Any]) -> None:
        self._engine = engine
        self._tokenizer = engine.tokenizer
        self._defaults = defaults
        self._think = defaults.get("think", True)
        self._stop = stop_strings(defaults.get("stop"))
        self._sampling_params({})  # a bad default should stop the server, not fail each request
        self._max_tokens(None, MAX_TOKENS)

    def conversation(self, api: Api, data: bytes) -> GenerationRequest:
        body = self._body(data)
        request = read_request(self._tokenizer, api, body, self._think)
        parsing = request.prompt.parsing
        parsing.stop_sequences = parsing.stop_sequences or self._stop
        limit = self._max_tokens(request.max_tokens, MAX_TOKENS)
        return self._generation(body, request.prompt.ids, limit, ApiWriter(self._tokenizer, request))

    def completion(self, data: bytes) -> GenerationRequest:
        body = self._body(data)
        prompt = completion_prompt(self._tokenizer, body | {"stop": body.get("stop") or self._stop})
        writer = CompletionWriter(self._tokenizer, prompt, body["model"], bool(body.get("stream")))
        return self._generation(
            body, prompt.ids, self._max_tokens(body.get("max_tokens"), 16), writer
        )  # OpenAI's default

    def count(self, api: Api, data: bytes) -> int:
        return len(read_request(self._tokenizer, api, self._body(data), self._think).prompt.ids)

    def _body(self, data: bytes) -> dict[str, Any]:
        with conversion():
            body = json.loads(data)
        if not isinstance(body, dict):
            raise InputError("The request's body must be a JSON object.")
        for name, remedy in _UNSUPPORTED.items():
            if body.get(name):
                raise InputError(f"ds4mlx does not support {name}. {remedy}")
        if any(body.get(name) not in (None, 1) for name in ("n", "best_of")):
            raise InputError("ds4mlx writes one reply to a request. Send several requests.")
        if not isinstance(body.get("stream"), bool | None):
            raise InputError("stream must be true or false.")
        body["model"] = body.get("model") or self._engine.name
        if not isinstance(body["model"], str) or len(body["model"]) > 256:  # every event repeats it
            raise InputError("model must be a name of up to 256 characters. Any such name will do.")
        return body

    def _sampling_params(self, body: Mapping[str, Any]) -> SamplingParams:
        """Read from the body itself, because deepseek-recipe replaces these values with DeepSeek's own."""
        names = [field.name for field in fields(SamplingParams)]
        sources = self._defaults, body
        with conversion():
            return SamplingParams(
                **{name: given[name] for given in sources for name in names if given.get(name) is not None}
            )

    def _max_tokens(self, asked: Any, fallback: int) -> int:
        limit = self._defaults.get("max_tokens", fallback) if asked is None else asked
        if type(limit) is not int or limit < 1:
            raise InputError(f"max_tokens must be a whole number from 1 up, not {limit!r}.")
        return limit

    def _generation(
        self, body: Mapping[str, Any], ids: list[int], limit: int, writer: ApiWriter | CompletionWriter
    ) -> GenerationRequest:
        context = self._engine.context
        if len(ids) >= context:  # in the words that make agents compact their history
            raise ContextError(
                f"prompt is too long: {len(ids)} tokens > {context - 1} maximum. "
                "Shorten the conversation, or restart the server with a larger --context."
            )
        draft = self._defaults.get("draft", "auto")
        return GenerationRequest(
            ids, self._sampling_params(body), min(limit, context - len(ids)), draft, bool(body.get("stream")), writer
        )
