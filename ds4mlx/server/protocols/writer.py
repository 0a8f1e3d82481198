"""A reply in the words of the API that asked for it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ds4mlx.server.protocols.requests import MESSAGES, RESPONSES, ApiRequest
from ds4mlx.text.reply import ReplyParser, Stream
from ds4mlx.text.tokenizer import Tokenizer

_CALL_ID = re.compile(r'"(?:id|call_id)":"(call_\w+)"')

COMMENT = ": keep-alive\n\n"


def server_event(data: str, name: str | None = None) -> str:
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


class ApiWriter:
    """Turns tokens into the response's body: server-sent events, or at the end one JSON document.

    The library streams a call while it is being written, and an agent would run it however it ended. So a ReplyParser
    reads the tokens first, and those of a call reach the library's writer only once the parser has accepted it.
    """

    def __init__(self, tokenizer: Tokenizer, request: ApiRequest) -> None:
        self.parser = ReplyParser(tokenizer, request.prompt)
        self._tokenizer = tokenizer
        self._request = request
        self._stream = Stream(tokenizer, request.prompt.parsing, request.generator())
        self._held: list[int] | None = None
        self._response: Any = None
        self.opening = ""
        self.keep_alive = COMMENT  # what a stream says at once, and whenever it has been silent
        if request.api is MESSAGES:
            self.keep_alive = server_event('{"type":"ping"}', "ping")
        elif request.api is RESPONSES and request.stream:
            # Codex's idle timer ignores comments, and the openai client takes no event before response.created.
            # That event holds no usage, so a second stream can write it before the cache has been consulted.
            self.opening = self._write(Stream(tokenizer, request.prompt.parsing, request.generator()).start())
            self.keep_alive = server_event('{"type":"keepalive"}', "keepalive")

    def start(self, cached_tokens: int) -> str:
        usage = len(self._request.prompt.ids), cached_tokens
        self._response = self._request.api.response(*self._request.header, *usage)
        chunks = self._stream.start(*usage)
        return "" if self.opening else self._write(chunks)

    def push(self, token: int) -> str:
        spoke = self.parser.push(token) or self.parser.stopped
        if token == self._tokenizer.eos_id:
            return ""
        if self._held is not None:
            self._held.append(token)
            return self._write(self._release()) if spoke else ""  # it was not a call after all
        if token == self._tokenizer.dsml_id and not spoke:
            self._held = []
        return self._write(self._stream.push(token))

    def finish(self, ended: bool) -> str:
        parser = self.parser
        api = self._request.api
        parser.finish(ended)
        chunks = self._release() if parser.tool_calls or not parser.calling else []
        whole = parser.finish_reason in ("stop", "tool_calls")
        chunks += self._stream.finish(whole, unseen=len(self._held or ()) + ended)
        if parser.tool_calls:  # each of the library's writers makes up ids of its own
            first = next(match[1] for chunk in chunks if (match := _CALL_ID.search(chunk.to_json())))
            self._tokenizer.tool_call_cache.rename(parser.tool_calls[0].id, first)
        text = self._write(chunks)
        if not self._request.stream:
            text = self._response.to_json()
        elif last := api.response.sse_done_data():
            text += server_event(last)
        if parser.finish_reason == "invalid_tool_call":
            field, value = api.cut_off
            text = text.replace(f'"{field}":"{value}"', f'"{field}":"invalid_tool_call"')
        return text

    def _release(self) -> list[Any]:
        tokens = self._held or []
        self._held = None
        return [chunk for token in tokens for chunk in self._stream.push(token)]

    def _write(self, chunks: Sequence[Any]) -> str:
        if self._request.stream:
            name = self._request.api.response.sse_event_name
            return "".join(server_event(chunk.to_json(), name(chunk)) for chunk in chunks)
        for chunk in chunks:
            self._response.accumulate(chunk)
        return ""
