"""From sampled tokens to reasoning, text and tool calls."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Literal

import deepseek_recipe as recipe

from ds4mlx.text.events import Reasoning, Text, ToolCall
from ds4mlx.text.markup import Markup, is_json
from ds4mlx.text.prompt import Prompt
from ds4mlx.text.tokenizer import Tokenizer

ReplyPiece = Reasoning | Text | ToolCall


class Stream:
    """deepseek-recipe's stream processor, which turns tokens into one protocol's chunks, made to lose no text."""

    def __init__(self, tokenizer: Tokenizer, parsing: recipe.ParsingOptions, generator: Any) -> None:
        if parsing.thinking_initial_stage is None:  # which would drop the newlines that a reply starts with
            parsing.thinking_initial_stage = recipe.ThinkingInitialStage.ContentContinuation
        self._tokenizer = tokenizer
        self._processor = recipe.StreamProcessor(generator, parsing, tokenizer.native)
        self._partial: list[int] = []  # tokens that end inside a character

    @property
    def stopped(self) -> bool:
        return self._processor.finished

    def start(self, prompt_tokens: int = 0, cached_tokens: int = 0) -> list[Any]:
        usage = recipe.PromptUsage(prompt_tokens=prompt_tokens, prompt_cache_hit_tokens=cached_tokens)
        return self._processor.push(recipe.InferenceChunk.ready(prompt_usage=usage))

    def push(self, token: int) -> list[Any]:
        self._partial.append(token)
        if self._tokenizer.decode(self._partial[-4:]).endswith("\ufffd"):  # a character is at most four bytes
            return []
        tokens = self._partial
        self._partial = []
        return self._processor.push(recipe.InferenceChunk.tokens(tokens))

    def finish(self, ended: bool, unseen: int = 0) -> list[Any]:
        """`unseen` tokens were generated but not pushed, and count towards the usage."""
        chunks: list[Any] = []
        # The library would drop a last, unfinished character along with the text that shares its tokens.
        rest = recipe.InferenceChunk.text(self._tokenizer.decode(self._partial), len(self._partial) + unseen)
        reason = recipe.InferenceFinishReason.Stop if ended else recipe.InferenceFinishReason.Length
        for chunk in rest, recipe.InferenceChunk.finish(reason):
            if not self.stopped:
                chunks += self._processor.push(chunk)
        return chunks


class ReplyParser:
    """Reads one reply. Reasoning and text come out as they arrive; calls come out of `finish`, all of them or none."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt) -> None:
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: Literal["stop", "length", "tool_calls", "invalid_tool_call"] = "length"
        self.stopped = False  # a stop string has matched
        self.calling = False  # the finished reply set out to call a tool, whether or not it managed
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._tokens: list[int] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[str, str, list[str]]] = []  # id, name and the pieces of the arguments, unchecked
        request = recipe.ConversationRequest(recipe.Conversation(), recipe.ModelVersion.DeepseekV41Flash)
        self._stream = Stream(tokenizer, prompt.parsing, recipe.ChatCompletionRequest.chunk_generator(request, "", ""))
        self._stream.start()

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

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
        if token == self._tokenizer.eos_id or self.stopped:  # the library would spell the end token out
            return []
        self._tokens.append(token)
        pieces = self._read(self._stream.push(token))
        self.stopped = self._stream.stopped
        return pieces

    def finish(self, ended: bool) -> list[ReplyPiece]:
        """`ended` says that the model wrote its end token, rather than running out of tokens."""
        pieces = self._read(self._stream.finish(ended))
        self.finish_reason = "stop" if ended or self.stopped else "length"
        if not self._prompt.parsing.parse_tool_calls or self.stopped:
            return pieces
        ids = self._prompt.ids
        # The prompt may hold more of the turn than its first token: a forced call starts with the opening tag.
        turn = ids[len(ids) - ids[::-1].index(self._tokenizer.assistant_id) :] + self._tokens
        markup = Markup(self._tokenizer, turn)
        self.calling = markup.present or bool(self._calls)
        if not self.calling or not (ended or markup.closed):
            return pieces
        calls = [ToolCall(call_id, name, "".join(arguments)) for call_id, name, arguments in self._calls]
        usable = all(call.name in self._prompt.tool_names and is_json(call.arguments) for call in calls)
        if not (usable and markup.is_sound() and markup.calls == len(calls)):
            self.finish_reason = "invalid_tool_call"
            return pieces
        self.tool_calls = calls
        self.finish_reason = "tool_calls"
        self._tokenizer.tool_call_cache.keep([*turn, self._tokenizer.eos_id], self.text, self.reasoning, calls)
        return [*pieces, *calls]

    def _read(self, chunks: Sequence[Any]) -> list[ReplyPiece]:
        pieces: list[ReplyPiece] = []
        for chunk in chunks:
            delta = json.loads(chunk.to_json())["choices"][0]["delta"]
            if reasoning := delta.get("reasoning_content"):
                self._reasoning.append(reasoning)
                pieces.append(Reasoning(reasoning))
            if text := delta.get("content"):
                self._text.append(text)
                pieces.append(Text(text))
            for call in delta.get("tool_calls") or ():
                if "id" in call:
                    self._calls.append((call["id"], call["function"]["name"], []))
                self._calls[-1][2].append(call["function"]["arguments"])
        return pieces
