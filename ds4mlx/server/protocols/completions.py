"""OpenAI's legacy Completions API: a raw prompt in, its continuation out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.outputs import Event, PromptLogprobs, Stats, TokenLogprob
from ds4mlx.server.protocols.choices import ChoiceWriter
from ds4mlx.server.protocols.options import option, read_flag
from ds4mlx.server.protocols.writer import ChoiceOptions, OutputBlock, ResponseOptions, token_spelling
from ds4mlx.text.json_values import Json, as_text
from ds4mlx.text.tokenizer import Tokenizer

_FILL_IN_THE_MIDDLE = "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"


def read_prompts(body: Json) -> list[Any]:
    """`prompt` is a text, a list of token ids, or a list of either."""
    prompt = body.get("prompt")
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


def raw_ids(tokenizer: Tokenizer, text: str, limit: int, add_begin: bool) -> list[int]:
    """The ids of a text in which a spelled control token is that token. The begin token is never doubled."""
    ids = tokenizer.encode_raw(as_text(text), limit)
    if add_begin and ids[:1] != [tokenizer.bos_id]:
        return [tokenizer.bos_id, *ids]
    return ids


def read_prompt_ids(tokenizer: Tokenizer, prompt: Any, body: Json, limit: int) -> list[int]:
    """The unchecked ids of one prompt. With a suffix, both texts are a file's contents, and stay plain text."""
    if suffix := option(body, "suffix"):
        if not isinstance(prompt, str) or not isinstance(suffix, str):
            raise InputError("With a suffix, both it and the prompt must be strings.")
        if read_flag(body, "echo"):
            raise InputError("echo does not go with a suffix. Leave one of them out.")
        if not all(map(tokenizer.has_control, _FILL_IN_THE_MIDDLE)):
            raise InputError("This model's tokenizer cannot fill in the middle. Leave suffix out.")
        begin, hole, end = map(tokenizer.control, _FILL_IN_THE_MIDDLE)
        before, after = tokenizer.encode_each([as_text(prompt), as_text(suffix)], limit)
        return [tokenizer.bos_id, begin, *before, hole, *after, end]
    if isinstance(prompt, str):
        return raw_ids(tokenizer, prompt, limit, add_begin=read_flag(body, "add_special_tokens", True) or not prompt)
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], str | list):
        return prompt
    raise InputError("prompt must be a string, a list of token ids, or a list of either.")


@dataclass(frozen=True)
class Echo:
    """A prompt as the response repeats it."""

    text: str = ""
    first_token: bytes = b""  # which nothing predicts; empty if the server has added it

    @classmethod
    def of(cls, tokenizer: Tokenizer, given: Any, ids: list[int]) -> Echo:
        """The echo of a prompt that the client has `given` as text or as ids."""
        begin = tokenizer.decode([tokenizer.bos_id])
        if isinstance(given, str) and ids[0] == tokenizer.bos_id and not given.startswith(begin):
            return cls(tokenizer.decode(ids[1:]))
        return cls(tokenizer.decode(ids), tokenizer.token_bytes(ids[0]))


class CompletionWriter(ChoiceWriter):
    """The writer of a text completion."""

    id_prefix = "cmpl-"
    document_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, options: ResponseOptions, choice: ChoiceOptions, echo: Echo) -> None:
        super().__init__(options, choice)
        self._echo = echo
        self._prompt_logprobs: list[TokenLogprob] | None = None  # of all the prompt's tokens but the first
        self._has_echoed = False
        self._sent_tokens = 0  # of the reply
        self._offset = 0  # characters that the sent tokens have

    def write(self, event: Event, stats: Stats) -> str:
        if isinstance(event, PromptLogprobs):
            self._prompt_logprobs = list(event.entries)
        return super().write(event, stats)

    def progress_event(self, fields: Json) -> str:
        return self.chunk({"text": ""}, fields)

    def block_delta_events(self, block: OutputBlock, text: str, logprobs: Sequence[TokenLogprob]) -> str:
        return self.chunk(self._next_fields(text, logprobs))

    def last_fields(self) -> Json:
        """Every token is listed, the end token too: evaluation harnesses count from the end."""
        return self._next_fields("", (self.reply.logprobs or [])[self._sent_tokens :])

    def whole_fields(self) -> Json:
        return self._next_fields(self.reply.text, self.reply.logprobs or [])

    def _next_fields(self, text: str, tokens: Sequence[TokenLogprob]) -> Json:
        """A choice's text and log probabilities, which the first time begin with the echoed prompt's."""
        self._sent_tokens += len(tokens)
        rows = [_row(token) for token in tokens]
        if not self._has_echoed:
            self._has_echoed = True
            text = self._echo.text + text
            if self._prompt_logprobs is not None:
                rows = [(self._echo.first_token, None, None), *map(_row, self._prompt_logprobs), *rows]
        return {"text": text, "logprobs": self._columns(rows) if self.options.logprobs else None}

    def _columns(self, rows: list[_Row]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for data, logprob, alternatives in rows:
            columns["tokens"].append(token_spelling(data))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(alternatives)
            columns["text_offset"].append(self._offset)
            self._offset += sum(not 0x80 <= byte < 0xC0 for byte in data)  # the characters that begin in the token
        return columns


_Row = tuple[bytes, float | None, dict[str, float] | None]


def _row(token: TokenLogprob) -> _Row:
    """A token's bytes, its log probability, and its alternatives, which in this API include the token itself."""
    return token.bytes, token.logprob, {token_spelling(each.bytes): each.logprob for each in (*token.top, token)}
