"""From a request's outputs to the events of its reply. This runs on the reader's thread, beside the next step."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ds4mlx.engine.request import GenerationRequest, Output, PrefillRequest, PromptScores, Signal, Token
from ds4mlx.engine.thread import EngineThread
from ds4mlx.logprobs import token_logprob
from ds4mlx.outputs import Done, Event, Progress, PromptLogprobs, Reply, TokenLogprob
from ds4mlx.streams import ReplyStream
from ds4mlx.text.answers import AnswerFormat, InvalidAnswer
from ds4mlx.text.prompt import InputProcessor
from ds4mlx.text.reply import ReplyParser

log = logging.getLogger("ds4mlx")


class Owner(Protocol):
    """What a stream needs of its engine. The stream holds the engine, which stops once nothing holds it."""

    name: str
    inputs: InputProcessor


class RequestStream(ReplyStream):
    """The reply to a request in this process. With `call_deltas`, it also reports calls while they are written."""

    def __init__(self, request: PrefillRequest, engine: Owner, thread: EngineThread, call_deltas: bool) -> None:
        super().__init__(request.outputs, request.stats)
        self.request = request
        self._thread = thread
        self._engine = engine
        self._tokenizer = engine.inputs.tokenizer
        self._call_deltas = call_deltas
        self._parser = ReplyParser(self._tokenizer, request.prompt, request.options)
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._finishing = False

    def end_thinking(self) -> None:
        if isinstance(self.request, GenerationRequest) and (constraint := self.request.sampler.constraint):
            self._thread.post(constraint.end_thinking)

    def _abandon(self) -> None:
        self._thread.finish(self.request)

    def _process(self, output: Output | Done) -> Sequence[Event]:
        if isinstance(output, Done):
            return [output]
        if output is Signal.FINISHED:
            return self._last_events()
        if self._finishing:  # the engine ran on past a stop string
            return []
        events: Sequence[Event] = []
        if isinstance(output, Progress):
            events = [output]
        elif isinstance(output, PromptScores):
            events = [PromptLogprobs([token_logprob(self._tokenizer, scores) for scores in output.scores])]
        elif isinstance(output, Token):
            events = self._token_events(output)
        self._thread.mark_read(self.request, output)
        if output is Signal.END or self._parser.stopped:
            self._finishing = True
            self._thread.finish(self.request)
        return events

    def _token_events(self, token: Token) -> Sequence[Event]:
        self._token_ids.append(token.id)
        logprob = None
        if token.scores is not None:
            logprob = token_logprob(self._tokenizer, token.scores)
            self._logprobs.append(logprob)
        pieces = self._parser.push(token.id, logprob)
        stats = self.stats
        stats.generated_tokens += 1
        stats.reasoning_tokens = self._parser.reasoning_tokens
        stats.accepted += token.accepted
        stats.decode_seconds = token.seconds
        if token.step_tokens:
            stats.steps += 1
            stats.drafted += token.step_tokens - 1
        return [*pieces, *self._parser.call_deltas] if self._call_deltas else pieces

    def _last_events(self) -> Sequence[Event]:
        parser = self._parser
        pieces = parser.finish(ended=self._token_ids[-1:] == [self._tokenizer.eos_id])
        reply = Reply(
            parser.text,
            parser.reasoning,
            parser.tool_calls,
            parser.finish_reason,
            self._token_ids,
            self.stats,
            model=self._engine.name,
            logprobs=self._logprobs or None,
            finish_detail=parser.finish_detail,
            stop_string=parser.stop_string,
        )
        if reply.tool_calls and not parser.stopped:
            self._engine.inputs.remember_calls(self.request.prompt, reply)
        deltas = parser.call_deltas if self._call_deltas else []
        texts = pieces[: len(pieces) - len(reply.tool_calls)]
        return [*texts, *deltas, *reply.tool_calls, *self._done(reply)]

    def _done(self, reply: Reply) -> list[Done]:
        """The last event, or nothing if it follows through the queue.

        A whole answer is checked against all of its schema, of which the grammar may enforce only a part. That can take
        seconds, in which the reader's event loop must serve its other replies.
        """
        prompt = self.request.prompt
        is_whole = reply.finish_reason == "stop" and not reply.stop_string and not prompt.continues
        if not (prompt.answer_format and is_whole):
            return [Done(reply)]
        if prompt.answer_format.model:  # its validators are the caller's code, and stay on the caller's thread
            return [_checked(reply, prompt.answer_format)]
        threading.Thread(target=self._check, args=(reply, prompt.answer_format), daemon=True).start()
        return []

    def _check(self, reply: Reply, answer_format: AnswerFormat) -> None:
        try:
            self._outputs.put(_checked(reply, answer_format))
        except Exception as error:
            self._outputs.put(error)


def _checked(reply: Reply, answer_format: AnswerFormat) -> Done:
    try:
        return Done(replace(reply, parsed=answer_format.parse(reply.text)))
    except InvalidAnswer as error:
        log.warning("%s", error)
        return Done(replace(reply, finish_detail="invalid_answer", answer_error=str(error)))
