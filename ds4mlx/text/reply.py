"""From sampled tokens to reasoning, text and tool calls."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from itertools import dropwhile, groupby

from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import FinishDetail, FinishReason, Reasoning, Text, TokenLogprob, ToolCall, ToolCallDelta
from ds4mlx.text.loops import LoopDetector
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
    """A parser of one reply. Reasoning and text come out as they arrive, and calls from `finish`: all or none."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, options: GenerationOptions) -> None:
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: FinishReason = "length"
        self.finish_detail: FinishDetail | None = None
        self.call_deltas: list[ToolCallDelta] = []  # what the latest token added to the calls
        self.reasoning_tokens = 0
        self.part = prompt.starts_in
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._min_tokens = options.min_tokens
        self._tokens: list[int] = []
        # The sampler closes a thought that loops. Calls and formatted answers are data, and are left to max_tokens.
        self._loops = None if prompt.raw or prompt.answer_format or options.ignore_eos else LoopDetector(tokenizer)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""  # text that may turn out to lead up to a tag
        self._logprobs: list[TokenLogprob] = []  # of the tokens whose text has not been given out
        self._trim = self.part == "reasoning" and not prompt.continues  # line breaks that open a part are dropped
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._stops = StopStrings(options.stop)
        self._calls = ToolCallParser(prompt.tools, prompt.lenient, opened=self.part == "calls")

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

    def push(self, token: int, logprob: TokenLogprob | None = None) -> list[ReplyPiece]:
        self.call_deltas = []
        if token == self._tokenizer.eos_id or self.stopped:
            return []
        self._tokens.append(token)
        if self.part == "answer" and self._loops and self._loops.push(token) and len(self._tokens) > self._min_tokens:
            self.finish_detail = "loop"
            return []
        if token == self._tokenizer.think_end_id and self.part == "reasoning":
            pieces = self._read(self._flush())
            self.part = "answer"
            self._pending = ""
            self._logprobs = []
            self._trim = True
            return pieces
        if self.part == "reasoning":
            self.reasoning_tokens += 1
        elif token == self._tokenizer.think_end_id and not self._prompt.raw:
            return []
        elif token == self._tokenizer.dsml_id and self._prompt.tools:
            return self._read(self._flush() + MARK)
        if logprob and self.part != "calls":
            self._logprobs.append(logprob)
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        return self._read(text) if text else []

    def finish(self, ended: bool) -> list[ReplyPiece]:
        """`ended` says that the model wrote its end token, rather than running out of tokens."""
        self.call_deltas = []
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
        any_name = self._prompt.lenient and not self._prompt.only_declared_tools
        if not calls.is_whole or not all(any_name or call.name in names for call in calls.calls):
            self.finish_reason = "invalid_tool_call"
            return pieces
        self.tool_calls = calls.calls
        self.finish_reason = "tool_calls"
        return [*pieces, *self.tool_calls]

    def _flush(self) -> str:
        """The text of an unfinished character, if the tokens so far end in one."""
        return self._decoder.decode(b"", final=True)

    def _take_logprobs(self, text: str) -> tuple[TokenLogprob, ...]:
        """The log probabilities of the tokens that `text` came from, less those of line breaks that were dropped."""
        tokens = self._logprobs
        self._logprobs = []
        if text.startswith("\n"):
            return tuple(tokens)
        return tuple(dropwhile(lambda token: not token.bytes.strip(b"\n"), tokens))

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
        return [Reasoning(ready, self._take_logprobs(ready))] if ready else []

    def _read_answer(self, text: str, last: bool) -> list[ReplyPiece]:
        calling = text.endswith(f"<{MARK}")
        if calling:
            ready = text[:-2].rstrip("\n")
        else:
            text = text.replace(MARK, self._tokenizer.spellings[self._tokenizer.dsml_id])
            ready = text.removesuffix("<").rstrip("\n") if self._prompt.tools and not last else text
        self._pending = "" if calling else text[len(ready) :]
        if len(self._tokens) > self._min_tokens:
            ready = self._stops.feed(ready, last or calling)
        self._text.append(ready)
        if calling and not self.stopped:
            self.part = "calls"
            self._calls.feed(f"<{MARK}")
        return [Text(ready, self._take_logprobs(ready))] if ready else []

    def _take_calls_that_end_the_reasoning(self) -> None:
        """A block that nothing follows was meant to be run. Any other in the reasoning was only thought about."""
        runs = groupby(self._tokens[: self.reasoning_tokens], self._tokenizer.dsml_id.__eq__)
        text = "".join(MARK * len(list(run)) if marks else self._tokenizer.decode(run) for marks, run in runs)
        calls = ToolCallParser(self._prompt.tools, self._prompt.lenient)
        deltas = calls.feed(_BLOCK_START.split(text)[-1])
        if calls.is_whole and calls.state != "overrun":
            self.part = "calls"
            self._calls = calls
            self.call_deltas = deltas
