"""OpenAI's legacy Completions API: text in, its continuation out."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.outputs import TokenLogprob
from ds4mlx.server.protocols.choices import ChoiceWriter
from ds4mlx.server.protocols.logprobs import legacy_columns, spelling
from ds4mlx.server.protocols.options import option, read_flag
from ds4mlx.server.protocols.writer import Block, ReplyOptions, ResponseOptions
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
        return [tokenizer.bos_id, *tokenizer.encode(as_text(prompt), limit)]
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], str | list):
        return prompt if len(prompt) > limit else checked_ids(tokenizer, prompt)  # too long to be worth checking
    raise InputError("prompt must be a string, a list of token ids, or a list of either.")


class CompletionWriter(ChoiceWriter):
    """The writer of a text completion."""

    id_prefix = "cmpl-"
    document_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, tokenizer: Tokenizer, options: ResponseOptions, reply: ReplyOptions) -> None:
        super().__init__(tokenizer, options, reply)
        ids = reply.prompt.ids
        added = isinstance(read_prompts(options.body)[0], str)  # a text's begin token is not the client's
        echoed = ids[added:] if read_flag(options.body, "echo") else []
        self._echo = tokenizer.decode(echoed)  # this and the next two are empty once they are sent
        self._first_token: bytes | None = None  # which nothing predicts
        self._scored: list[TokenLogprob] = []
        self._first_bytes = b"" if added else tokenizer.token_bytes(ids[0])
        self._offset = 0

    def add_prompt_logprobs(self, tokens: list[TokenLogprob]) -> None:
        self._first_token = self._first_bytes
        self._scored += tokens

    def add_logprob(self, token: TokenLogprob) -> None:
        """Every token is listed, the end token too: evaluation harnesses count from the end."""
        self._scored.append(token)

    def block_delta_events(self, block: Block, text: str) -> str:
        return self.chunk(self._unsent(text))

    def last_chunk(self) -> Json:
        return self.choice(self._unsent("") | self.ending())

    def whole_choice(self) -> Json:
        return self.choice(self._unsent(self.parser.text) | self.ending())

    def _unsent(self, text: str) -> Json:
        """A choice's text and log probabilities, which the first time begin with the echoed prompt's."""
        fields = {"text": self._echo + text, "logprobs": self._columns() if self.options.logprobs else None}
        self._echo = ""
        self._first_token = None
        self._scored = []
        return fields

    def _columns(self) -> Json:
        first = [] if self._first_token is None else [self._first_token]
        pieces = [*first, *(token.bytes for token in self._scored)]
        *offsets, self._offset = accumulate(map(_characters_begun, pieces), initial=self._offset)
        columns = legacy_columns(self._scored, offsets)
        for data in first:
            columns["tokens"].insert(0, spelling(data))
            columns["token_logprobs"].insert(0, None)
            columns["top_logprobs"].insert(0, None)
        return columns


def _characters_begun(data: bytes) -> int:
    return sum(not 0x80 <= byte < 0xC0 for byte in data)
