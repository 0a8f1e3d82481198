"""From sampled tokens to reasoning, text and tool calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

from ds4mlx.text.conversation import Message
from ds4mlx.text.events import Reasoning, Text, ToolCall, ToolCallDelta
from ds4mlx.text.loops import LOOP_TOKENS, LoopDetector
from ds4mlx.text.markup import MARK, ToolCallParser
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tokenizer import Tokenizer

ReplyPiece = Reasoning | Text | ToolCall

_BLOCK_START = re.compile(rf"(?=<{MARK} ?(?:tool_)?calls>)")


class StopStrings:
    """A filter that ends a text before its first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._held = ""

    def feed(self, text: str, last: bool = False) -> str:
        text = self._held + text
        self._held = ""
        if found := [(text.index(stop), len(stop), stop) for stop in self._stops if stop in text]:
            end, _, self.matched = min(found)
            return text[:end]
        starts = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in self._stops))
        end = len(text) if last or not self._stops else next(starts, len(text))
        self._held = text[end:]
        return text[:end]


class ReplyParser:
    """A parser of one reply. Reasoning and text come out as they arrive, and calls from `finish`: all or none.

    A `lenient` parser also delivers calls that the client will have to refuse, such as one to an undeclared tool, so
    that an agent can tell the model its mistake.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, lenient: bool = False) -> None:
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: Literal["stop", "length", "tool_calls", "invalid_tool_call"] = "length"
        self.finish_detail: Literal["loop"] | None = None  # why it ended as "length" before its limit
        self.call_deltas: list[ToolCallDelta] = []  # what the latest token added to the calls
        self.reasoning_tokens = 0
        self.finished = False
        self.part = prompt.starts_in
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._lenient = lenient
        self._tokens: list[int] = []
        self._loops = LoopDetector()
        self._partial: list[int] = []  # tokens that end inside a character
        self._pending = ""  # text that may turn out to lead up to a tag
        self._trim = self.part == "reasoning" and not prompt.continues  # line breaks that open a part are dropped
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._stops = StopStrings(prompt.stop)
        self._calls = ToolCallParser(prompt.tools, lenient, opened=self.part == "calls")

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply."""
        return self._stops.matched

    @property
    def stopped(self) -> bool:
        """Whether nothing that the model may still write could reach the caller."""
        return bool(self.finish_detail or self._stops.matched) or self._calls.state in ("overrun", "broken")

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-style message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    def push(self, token: int) -> list[ReplyPiece]:
        self.call_deltas = []
        if token == self._tokenizer.eos_id or self.stopped:
            return []
        self._tokens.append(token)
        if self._is_looping(token):
            self.finish_detail = "loop"
            return []
        if token == self._tokenizer.think_end_id and self.part == "reasoning":
            pieces = self._read(self._flush())
            self.part = "answer"
            self._pending = ""
            self._trim = True
            return pieces
        if self.part == "reasoning":
            self.reasoning_tokens += 1
        elif token == self._tokenizer.think_end_id and not self._prompt.raw:
            return []
        elif token == self._tokenizer.dsml_id and self._prompt.tools:
            return self._read(self._flush() + MARK)
        self._partial.append(token)
        if self._tokenizer.decode(self._partial[-4:]).endswith("\ufffd"):  # a character is at most four bytes
            return []
        return self._read(self._flush())

    def finish(self, ended: bool) -> list[ReplyPiece]:
        """`ended` says that the model wrote its end token, rather than running out of tokens."""
        self.call_deltas = []
        self.finished = True
        if self.finish_detail:
            return []
        pieces = [] if self.stopped else self._read(self._flush(), last=True)
        self.finish_reason = "stop" if ended or self.stopped else "length"
        if self.part != "calls" and ended and self._prompt.tools and not self.text.strip() and not self.stopped:
            self._take_calls_that_end_the_reasoning()
        calls = self._calls
        if self.part != "calls" or not (ended or self.stopped or calls.state == "closed"):
            return pieces
        names = {tool.name for tool in self._prompt.tools}
        any_name = self._lenient and not self._prompt.only_declared_tools
        if not calls.is_whole or not all(any_name or call.name in names for call in calls.calls):
            self.finish_reason = "invalid_tool_call"
            return pieces
        self.tool_calls = calls.calls
        self.finish_reason = "tool_calls"
        if not self.stopped:
            self._keep_turn()
        return [*pieces, *self.tool_calls]

    def _is_looping(self, token: int) -> bool:
        repeated = self._loops.push(token)
        if self._prompt.raw or repeated < LOOP_TOKENS["reasoning"]:
            return False
        if self.part == "reasoning":
            return True
        is_data = self.part == "calls" or self._prompt.answer_format or self.text.count("```") % 2
        return repeated >= LOOP_TOKENS["data" if is_data else "text"]

    def _flush(self) -> str:
        text = self._tokenizer.decode(self._partial)
        self._partial = []
        return text

    def _read(self, text: str, last: bool = False) -> list[ReplyPiece]:
        if self.part == "calls":
            self.call_deltas += self._calls.feed(text)
            return []
        text = self._pending + text
        if self._trim:
            text = text.lstrip("\n")
            self._trim = not text
        if self.part == "answer":
            return self._read_answer(text, last)
        ready = text if last else text.rstrip("\n")
        self._pending = text[len(ready) :]
        self._reasoning.append(ready)
        return [Reasoning(ready)] if ready else []

    def _read_answer(self, text: str, last: bool) -> list[ReplyPiece]:
        calling = text.endswith(f"<{MARK}")
        if calling:
            ready = text[:-2].rstrip("\n")
        else:
            text = text.replace(MARK, self._tokenizer.spellings[self._tokenizer.dsml_id])
            ready = text.removesuffix("<").rstrip("\n") if self._prompt.tools and not last else text
        self._pending = "" if calling else text[len(ready) :]
        ready = self._stops.feed(ready, last or calling)
        self._text.append(ready)
        if calling and not self.stopped:
            self.part = "calls"
            self._calls.feed(f"<{MARK}")
        return [Text(ready)] if ready else []

    def _take_calls_that_end_the_reasoning(self) -> None:
        """A block that nothing follows was meant to be run. Any other in the reasoning was only thought about."""
        runs = groupby(self._tokens[: self.reasoning_tokens], self._tokenizer.dsml_id.__eq__)
        text = "".join(MARK * len(list(run)) if marks else self._tokenizer.decode(run) for marks, run in runs)
        calls = ToolCallParser(self._prompt.tools, self._lenient)
        deltas = calls.feed(_BLOCK_START.split(text)[-1])
        if calls.is_whole and calls.state != "overrun":
            self.part = "calls"
            self._calls = calls
            self.call_deltas = deltas

    def _keep_turn(self) -> None:
        ids = self._prompt.ids
        # The prompt may hold more of the turn than its first token: a forced call starts with the opening tag.
        opening = ids[len(ids) - ids[::-1].index(self._tokenizer.assistant_id) :]
        message = Message("assistant", [self.text], self.reasoning, self.tool_calls)
        turn = [*opening, *self._tokens, self._tokenizer.eos_id]
        self._tokenizer.tool_call_cache.keep(turn, message, self._prompt.tools)
