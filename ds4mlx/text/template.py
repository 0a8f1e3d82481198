"""The chat template: from a conversation to token ids, by way of deepseek-recipe's renderer."""

from __future__ import annotations

import secrets
from itertools import pairwise
from typing import Literal

import deepseek_recipe as recipe

from ds4mlx.config import Config
from ds4mlx.images.processor import Image, Images
from ds4mlx.options import EFFORTS
from ds4mlx.text.content import plain_text
from ds4mlx.text.conversation import Conversation, Message
from ds4mlx.text.tokenizer import Tokenizer
from ds4mlx.text.tool_call_cache import ToolCallCache
from ds4mlx.text.tools import Tool

_IMAGE = secrets.token_hex(16)  # the renderer finds an image's place by its spelling, which no user's text may hold


def apply_chat_template(
    tokenizer: Tokenizer, conversation: Conversation, tool_calls: ToolCallCache, limit: int | None = None
) -> tuple[list[int], Images]:
    """The prompt's ids and images. A turn with calls that this model wrote gets back the ids that were sampled."""
    texts, controls = _render(tokenizer.config, conversation)
    *runs, ids_after = tokenizer.encode_each(texts, limit)
    turns = (message for message in conversation.messages if message.role == "assistant")
    pictures = (part for message in conversation.messages for part in message.parts if isinstance(part, Image))
    ids: list[int] = []
    images = {}
    opened = None  # where the open assistant turn's <think> or </think> is
    for run, control in zip(runs, controls, strict=True):
        ids += run
        if control == _IMAGE:
            images[len(ids)] = image = next(pictures)
            ids += image.ids
            continue
        token = tokenizer.control(control)
        ids.append(token)
        if token == tokenizer.assistant_id:
            opened = len(ids)
        elif token == tokenizer.eos_id:
            turn = next(turns)
            if opened is not None and turn.tool_calls:
                sampled = tool_calls.find(ids[opened], turn, conversation.tools)
                ids[opened:] = sampled or ids[opened:]
            opened = None
    return ids + ids_after, images


def _render(config: Config, conversation: Conversation) -> tuple[list[str], list[str]]:
    """The plain text before, between and after the prompt's control tokens, and those tokens."""
    v41 = config.generation.prompt_encoding == "v41"
    effort = None if isinstance(conversation.think, bool) else conversation.think
    answer = conversation.answer_format
    any_object = answer is not None and answer.is_json and answer.schema is None
    # The renderer forces a call by opening it, which leaves no room for reasoning.
    opens_call = conversation.tool_choice == "required" and not conversation.think
    native = recipe.Conversation(
        [_message(message, bool(conversation.think)) for message in conversation.messages],
        thinking_mode=bool(conversation.think),
        tools=[_definition(tool) for tool in conversation.tools],
        tool_choice="required" if opens_call else "auto",
        reasoning_effort="high" if v41 else _v4_effort(config, effort),
        response_format="json_object" if any_object else "text",
        response_schema=answer.schema if answer else None,
        response_regex=answer.regex if answer else None,
    )
    rendered = (recipe.DeepseekV41Encoding() if v41 else recipe.DeepseekV4Encoding()).render_conversation(native)
    text = rendered.prompt
    edges = [0, *(edge for span in rendered.special_ranges for edge in span), None]
    pieces = [text[start:end] for start, end in pairwise(edges)]
    texts = pieces[::2]
    controls = pieces[1::2]
    if v41 and effort is not None:
        # The model takes any number, but the library only three. The line follows the begin and system tokens.
        texts[2] = texts[2].replace("Reasoning Effort: 75", f"Reasoning Effort: {effort}", 1)
    return texts, controls


def _message(message: Message, thinking: bool) -> recipe.Message:
    sources = [recipe.BytesImageSource(b"") for part in message.parts if isinstance(part, Image)]  # it reads no pixel
    text = plain_text(message.parts, _IMAGE)
    match message.role:
        case "system":
            return recipe.SystemMessage(text, tools=[_definition(tool) for tool in message.tools] or None)
        case "user":
            return recipe.UserMessage(text, sources, image_token=_IMAGE)
        case "assistant":
            calls = [recipe.ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls]
            reasoning = message.reasoning if thinking else None  # V4's renderer would show it in either mode
            return recipe.AssistantMessage(text, reasoning, calls or None, message.prefix)
        case "tool":
            # With an id, the renderer would sort the results again.
            return recipe.ToolMessage(text, None, sources, image_token=_IMAGE)
        case "latest_reminder":
            return recipe.LatestReminderMessage(text)


def _definition(tool: Tool) -> recipe.ToolDefinition:
    parameters = tool.parameters if tool.prompt_parameters is None else tool.prompt_parameters
    return recipe.ToolDefinition(tool.name, tool.description, parameters, defer_loading=tool.deferred)


def _v4_effort(config: Config, effort: int | None) -> Literal["low", "high", "max"]:
    """The library's name for the preamble that V4-Flash wants. Its texts are 0731's, but its default is not."""
    if effort is None or effort <= EFFORTS["low"]:
        return "low"  # no preamble
    if config.effort_profile == "preview":  # it has one preamble, for max: the one that 0731 gives to high
        return "high" if effort == EFFORTS["max"] else "low"
    return "max" if effort == EFFORTS["max"] else "high"
