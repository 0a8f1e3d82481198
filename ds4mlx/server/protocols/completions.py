"""The legacy Completions API, which deepseek-recipe does not cover: text in, its continuation out."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Mapping
from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.server.protocols.writer import COMMENT, server_event
from ds4mlx.text.events import Text
from ds4mlx.text.prompt import Prompt, checked_ids, continuation
from ds4mlx.text.reply import ReplyParser, ReplyPiece
from ds4mlx.text.tokenizer import Tokenizer


def completion_prompt(tokenizer: Tokenizer, body: Mapping[str, Any]) -> Prompt:
    """Text follows a begin token and holds no other control token. Ids are used as they are."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        ids = [tokenizer.bos_id, *tokenizer.encode(prompt)]
    elif isinstance(prompt, list) and prompt and not isinstance(prompt[0], str | list):
        ids = checked_ids(tokenizer, prompt)
    else:
        raise InputError("prompt must be one string or one list of token ids.")
    return continuation(tokenizer, ids, body.get("stop"))


class CompletionWriter:
    """The counterpart of ApiWriter."""

    opening = ""
    keep_alive = COMMENT

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, model: str, stream: bool) -> None:
        self.parser = ReplyParser(tokenizer, prompt)
        self._header = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._stream = stream
        self._prompt_tokens = len(prompt.ids)
        self._cached_tokens = 0
        self._generated_tokens = 0

    def start(self, cached_tokens: int) -> str:
        self._cached_tokens = cached_tokens
        return ""

    def push(self, token: int) -> str:
        self._generated_tokens += 1
        text = _joined(self.parser.push(token))
        return server_event(self._document(text)) if self._stream and text else ""

    def finish(self, ended: bool) -> str:
        rest = _joined(self.parser.finish(ended))
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated_tokens,
            "total_tokens": self._prompt_tokens + self._generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        document = self._document(rest if self._stream else self.parser.text, self.parser.finish_reason, usage)
        return server_event(document) + server_event("[DONE]") if self._stream else document

    def _document(self, text: str, finish_reason: str | None = None, usage: Mapping[str, Any] | None = None) -> str:
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
        return json.dumps({**self._header, "choices": [choice], "usage": usage})


def _joined(pieces: list[ReplyPiece]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, Text))
