"""OpenAI's legacy Completions API: text in, its continuation out."""

from __future__ import annotations

from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.server.protocols.options import option
from ds4mlx.server.protocols.writer import Block, ChoiceWriter
from ds4mlx.text.json_values import Json, as_text
from ds4mlx.text.prompt import checked_ids
from ds4mlx.text.tokenizer import Tokenizer

_FILL_IN_THE_MIDDLE = "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"


def read_prompts(body: Json) -> list[Any]:
    """`prompt` is a text, a list of token ids, or a list of either."""
    prompt = body.get("prompt")
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


def read_prompt_ids(tokenizer: Tokenizer, prompt: Any, body: Json, limit: int) -> list[int]:
    """Text follows a begin token and holds no other control token. Ids are used as they are."""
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
    raise InputError("prompt must be a string, a list of token ids, or a list of either.")


class CompletionWriter(ChoiceWriter):
    """The writer of a text completion."""

    id_prefix = "cmpl-"
    document_kind = "text_completion"
    chunk_kind = "text_completion"

    def block_delta_events(self, block: Block, text: str) -> str:
        return self.chunk({"text": text})

    def last_chunk(self) -> Json:
        return self.choice({"text": "", **self.ending()})

    def whole_choice(self) -> Json:
        return self.choice({"text": self.parser.text, **self.ending()})
