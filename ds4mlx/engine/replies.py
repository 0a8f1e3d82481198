"""From what `Session.decode` yields to the events of `Session.stream_generate` and its reply."""

from __future__ import annotations

from collections.abc import Sequence

from ds4mlx.engine.events import Done, Event, Progress, Reply, Stats
from ds4mlx.logprobs import PromptLogprobs
from ds4mlx.text.answers import Schema, parse_answer
from ds4mlx.text.events import TokenLogprob
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.reply import ReplyParser
from ds4mlx.text.tokenizer import Tokenizer

Decoded = Progress | PromptLogprobs | TokenLogprob | int


class ReplyBuilder:
    """The collector of one reply's tokens, log probabilities and parsed pieces."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, schema: Schema | None, stats: Stats) -> None:
        self.parser = ReplyParser(tokenizer, prompt)
        self._eos = tokenizer.eos_id
        self._schema = schema
        self._stats = stats
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []

    def push(self, item: Decoded) -> Sequence[Event]:
        if isinstance(item, int):
            self._tokens.append(item)
            return self.parser.push(item)
        if isinstance(item, TokenLogprob):
            self._logprobs.append(item)
        return [item] if isinstance(item, Progress) else []

    def finish(self) -> list[Event]:
        """The last events, of which the very last is `Done`."""
        parser = self.parser
        pieces = parser.finish(ended=self._tokens[-1:] == [self._eos])
        answered = parser.finish_reason == "stop" and not parser.stop_string
        reply = Reply(
            parser.text,
            parser.reasoning,
            parser.tool_calls,
            parser.finish_reason,
            self._tokens,
            self._stats,
            parsed=parse_answer(parser.text, self._schema) if self._schema is not None and answered else None,
            logprobs=self._logprobs or None,
            finish_detail=parser.finish_detail,
        )
        return [*pieces, Done(reply)]
