"""From what a caller gives to the ids that the model reads, by way of deepseek-recipe's renderer."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any, Literal

import deepseek_recipe as recipe

from ds4mlx.config import Config
from ds4mlx.errors import InputError
from ds4mlx.text.events import ToolCall
from ds4mlx.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
PromptLike = str | Sequence[Message] | Sequence[int]

EFFORTS = {"low": 50, "high": 75, "xhigh": 75, "max": 100}


@dataclass(frozen=True)
class Prompt:
    """The ids to prefill, and what it takes to read the reply to them."""

    ids: list[int]
    parsing: recipe.ParsingOptions
    tool_names: frozenset[str] = frozenset()
    messages: list[dict[str, Any]] | None = None  # the conversation, if it was given as text or messages


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: PromptLike,
    *,
    think: bool | int = True,
    tools: Sequence[Mapping[str, Any]] | None = None,
    stop: str | Sequence[str] | None = (),
) -> Prompt:
    """`prompt` is one user message, a list of OpenAI-style messages, or token ids, which are used as they are."""
    stops = stop_strings(stop)
    if not isinstance(think, Integral) or not (isinstance(think, bool) or 1 <= int(think) <= 100):
        raise InputError(f"think must be True, False or an effort from 1 to 100, not {think!r}.")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(items, list | tuple | range) or not items:
        raise InputError("A prompt is a string, a list of messages or a list of token ids, and cannot be empty.")
    if not isinstance(items[0], Mapping):
        if tools:
            raise InputError("Token ids are used as they are, so tools cannot be added to them. Pass messages.")
        return _from_ids(tokenizer, items, stops)

    with conversion():
        messages = json.loads(json.dumps(items))  # a copy, so that the caller may go on editing
        body = {"model": "any", "messages": with_system_roles(messages), "tools": tools or None}
        body["thinking"] = {"type": "enabled" if think else "disabled"}
        request = recipe.ChatCompletionRequest(serialized(body)).convert(conversion_options(tokenizer.config, "any"))
        parsing = request.parsing_options
        parsing.stop_sequences = stops
    ids = encode_conversation(tokenizer, request.conversation, None if isinstance(think, bool) else int(think))
    return Prompt(ids, parsing, tool_names(request.conversation), messages)


def checked_ids(tokenizer: Tokenizer, ids: Sequence[Any]) -> list[int]:
    for place, token in enumerate(ids):
        if not (isinstance(token, int | Integral) and not isinstance(token, bool) and 0 <= int(token) < tokenizer.size):
            raise InputError(f"Token ids are whole numbers from 0 to {tokenizer.size - 1}; item {place} is {token!r}.")
    return [int(token) for token in ids]


def stop_strings(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else () if stop is None else stop
    if not isinstance(stops, list | tuple | set) or not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return list(stops)


def continuation(tokenizer: Tokenizer, ids: list[int], stop: Any) -> Prompt:
    """A prompt whose reply is all text, whatever tokens it holds."""
    # The parser swallows a stray </think>. Have it look instead for the one token that it is never given.
    markers = recipe.SpecialTokens(thinking_end=tokenizer.spellings[tokenizer.eos_id])
    with conversion():
        parsing = recipe.ParsingOptions(
            parse_tool_calls=False, stop_sequences=stop_strings(stop), special_tokens=markers
        )
    return Prompt(ids, parsing)


def _from_ids(tokenizer: Tokenizer, items: Sequence[Any], stops: list[str]) -> Prompt:
    prompt = continuation(tokenizer, checked_ids(tokenizer, items), stops)
    if prompt.ids[-1] == tokenizer.think_id:
        prompt.parsing.thinking_initial_stage = recipe.ThinkingInitialStage.ReasoningStart
        prompt.parsing.special_tokens = recipe.SpecialTokens()
    return prompt


@contextmanager
def conversion() -> Iterator[None]:
    """Turns the several ways in which deepseek-recipe and json refuse a request into InputError."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError("The text is not valid Unicode. Save or send it as UTF-8.") from error
    except (recipe.ConversionError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"The request cannot be used: {error}") from error


def serialized(body: Mapping[str, Any]) -> bytes:
    return json.dumps(body, ensure_ascii=False, allow_nan=False).encode()


def conversion_options(config: Config, model: str) -> recipe.ConversionOptions:
    """Options under which `model`, whatever it is, names the loaded model."""
    v41 = config.generation.prompt_encoding == "v41"
    version = recipe.ModelVersion.DeepseekV41Flash if v41 else recipe.ModelVersion.DeepseekV4Pro
    most = 2**31 - 1  # a reply's limit is cut to the room in the context, not refused
    options = recipe.ConversionOptions(thinking_max_tokens_upper_bound=most, non_thinking_max_tokens_upper_bound=most)
    return options.with_model_alias(model, version)


def with_system_roles(messages: Sequence[Any]) -> list[Any]:
    """OpenAI's newer name for a system message is `developer`."""
    return [m | {"role": "system"} if isinstance(m, dict) and m.get("role") == "developer" else m for m in messages]


def tool_names(conversation: recipe.Conversation) -> frozenset[str]:
    added = (m.tools or () for m in conversation.messages if isinstance(m, recipe.SystemMessage))
    return frozenset(tool.name for tools in (conversation.tools, *added) for tool in tools)


def revised(conversation: recipe.Conversation, **changes: Any) -> recipe.Conversation:
    kept = "messages thinking_mode tools tool_choice reasoning_effort response_schema response_regex"
    fields = {name: getattr(conversation, name) for name in kept.split()}
    fields["response_format"] = "json_object" if conversation.response_format == "json_object" else "text"
    return recipe.Conversation(**fields | changes)


def encode_conversation(tokenizer: Tokenizer, conversation: recipe.Conversation, effort: int | None) -> list[int]:
    """`effort` is from 1 to 100, or None for the model's default. The conversation's own is not read."""
    if any(message.image_sources for message in conversation.messages):
        raise InputError("ds4mlx reads text only. Remove the images from the conversation.")
    texts, controls = _render(tokenizer.config, conversation, effort)
    *runs, ids_after = tokenizer.encode_each(texts)
    turns = (message for message in conversation.messages if message.role == "assistant")
    ids: list[int] = []
    opened = None  # where the open assistant turn's <think> or </think> is
    for run, token in zip(runs, map(tokenizer.control, controls), strict=True):
        ids += [*run, token]
        if token == tokenizer.assistant_id:
            opened = len(ids)
        elif token == tokenizer.eos_id:
            turn = next(turns)
            if opened is not None and turn.tool_calls:
                calls = [ToolCall(call.id, call.name, call.arguments) for call in turn.tool_calls]
                if sampled := tokenizer.tool_call_cache.find(
                    ids[opened], turn.content, turn.reasoning_content or "", calls
                ):
                    ids[opened:] = sampled
            opened = None
    return ids + ids_after


def _render(config: Config, conversation: recipe.Conversation, effort: int | None) -> tuple[list[str], list[str]]:
    """The prompt's control tokens, and the plain text before, between and after them."""
    v41 = config.generation.prompt_encoding == "v41"
    conversation = revised(conversation, reasoning_effort="high" if v41 else _v4_effort(config, effort))
    rendered = (recipe.DeepseekV41Encoding() if v41 else recipe.DeepseekV4Encoding()).render_conversation(conversation)
    text = rendered.prompt
    edges = [0, *(edge for span in rendered.special_ranges for edge in span), None]
    pieces = [text[start:end] for start, end in pairwise(edges)]
    texts = pieces[::2]
    controls = pieces[1::2]
    if v41 and conversation.thinking_mode and effort is not None:
        # The model takes any number, but the library only three. The line follows the begin and system tokens.
        texts[2] = texts[2].replace("Reasoning Effort: 75", f"Reasoning Effort: {effort}", 1)
    return texts, controls


def _v4_effort(config: Config, effort: int | None) -> Literal["low", "high", "max"]:
    """The library's name for the preamble that V4-Flash wants. Its texts are 0731's, but its default is not."""
    if effort is None or effort <= EFFORTS["low"]:
        return "low"  # no preamble
    if config.effort_profile == "preview":  # it has one preamble, for max: the one that 0731 gives to high
        return "high" if effort == EFFORTS["max"] else "low"
    return "max" if effort == EFFORTS["max"] else "high"
