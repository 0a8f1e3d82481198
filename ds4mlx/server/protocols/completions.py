"""OpenAI's legacy Completions API: text in, its continuation out."""

from __future__ import annotations

from ds4mlx.errors import InputError
from ds4mlx.server.protocols.options import option
from ds4mlx.server.protocols.writer import Block, ResponseWriter, server_event
from ds4mlx.text.json_values import Json, as_text
from ds4mlx.text.prompt import checked_ids
from ds4mlx.text.tokenizer import Tokenizer

_FILL_IN_THE_MIDDLE = "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"


def read_prompt_ids(tokenizer: Tokenizer, body: Json, limit: int) -> list[int]:
    """Text follows a begin token and holds no other control token. Ids are used as they are."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if (suffix := option(body, "suffix")) is not None:
        if not isinstance(prompt, str) or not isinstance(suffix, str):
            raise InputError("With a suffix, both it and the prompt must be strings.")
        if not all(map(tokenizer.has_control, _FILL_IN_THE_MIDDLE)):
            raise InputError("This model's tokenizer cannot fill in the middle. Leave suffix out.")
        begin, hole, end = map(tokenizer.control, _FILL_IN_THE_MIDDLE)
        before, after = tokenizer.encode_each([as_text(prompt), as_text(suffix)], limit)
        return [tokenizer.bos_id, begin, *before, hole, *after, end]
    if isinstance(prompt, str):
        return [tokenizer.bos_id, *tokenizer.encode(as_text(prompt), limit)]
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], str | list):
        return prompt if len(prompt) > limit else checked_ids(tokenizer, prompt)  # too long to be worth checking
    raise InputError("prompt must be one string or one list of token ids.")


class CompletionWriter(ResponseWriter):
    """The writer of a text completion."""

    id_prefix = "cmpl-"

    def block_delta_events(self, block: Block, text: str) -> str:
        return server_event(self._completion(text))

    def finish_events(self) -> str:
        return server_event(self._completion("", self.parser.finish_reason, self._usage())) + server_event("[DONE]")

    def document(self) -> Json:
        return self._completion(self.parser.text, self.parser.finish_reason, self._usage())

    def _completion(self, text: str, finish_reason: str | None = None, usage: Json | None = None) -> Json:
        header = {"id": self.id, "object": "text_completion", "created": self.created, "model": self.model}
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
        return header | {"choices": [choice], "usage": usage}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
