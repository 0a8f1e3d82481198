"""Requests of the Chat Completions, Responses and Messages APIs, converted by deepseek-recipe.

The library passes over several things in silence. Here each of them is either honoured or refused.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import deepseek_recipe as recipe

from ds4mlx.errors import InputError
from ds4mlx.server.protocols import dialects
from ds4mlx.text import prompt as prompts
from ds4mlx.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Api:
    """What differs between the three protocols."""

    request: Any  # the library's classes
    response: Any
    adapt: Callable[[dict[str, Any]], None]
    id_prefix: str
    effort: tuple[str, ...]  # the path to the reasoning effort in a body
    cut_off: tuple[str, str]  # the field and the value that say that a reply ran out of tokens


CHAT = Api(
    recipe.ChatCompletionRequest,
    recipe.ChatCompletionResponse,
    dialects.adapt_chat,
    "chatcmpl-",
    ("reasoning_effort",),
    ("finish_reason", "length"),
)
RESPONSES = Api(
    recipe.ResponsesRequest,
    recipe.ResponsesResponse,
    dialects.adapt_responses,
    "resp_",
    ("reasoning", "effort"),
    ("reason", "max_output_tokens"),
)
MESSAGES = Api(
    recipe.MessagesRequest,
    recipe.MessagesResponse,
    dialects.adapt_messages,
    "msg_",
    ("output_config", "effort"),
    ("stop_reason", "max_tokens"),
)


@dataclass(frozen=True)
class ApiRequest:
    api: Api
    prompt: prompts.Prompt
    stream: bool
    max_tokens: int | None
    header: tuple[str, str, int]  # the reply's id, model and time
    generator: Callable[[], Any]  # gives one of the library's makers of chunks, which is good for one reply


def read_request(tokenizer: Tokenizer, api: Api, body: dict[str, Any], think: bool | int = True) -> ApiRequest:
    """`body` names a model, and is changed in place. `think` applies where it says nothing about thinking."""
    dialects.refuse_attachments(body)
    api.adapt(body)
    if forced := _forces_a_call(body.get("tool_choice")):  # the call is written in place of the reasoning
        body.pop("thinking", None)
    effort = _take_effort(api, body, forced)
    think = not forced and _template_thinking(body, think)
    with prompts.conversion():
        options = prompts.conversion_options(tokenizer.config, body["model"]).with_default_thinking_mode(bool(think))
        request = api.request(prompts.serialized(body | {"seed": None})).convert(options)  # it refuses negative seeds
        conversation = _without_old_pictures(request.conversation)
        parsing = request.parsing_options
        if api is MESSAGES:
            conversation = _complete_messages(body, conversation, parsing)
    if forced and conversation.tool_choice != "required":
        raise InputError("A forced tool_choice needs tools.")
    if isinstance(schema := conversation.response_schema, dict) and schema.get("type") == "object":
        parsing.parse_json_output = True  # nothing constrains the decoding, so the model may fence its JSON
    if isinstance(effort, str):
        effort = prompts.EFFORTS.get(conversation.reasoning_effort or "")
    ids = prompts.encode_conversation(tokenizer, conversation, effort or (None if isinstance(think, bool) else think))
    header = api.id_prefix + uuid.uuid4().hex, body["model"], int(time.time())
    prompt = prompts.Prompt(ids, parsing, prompts.tool_names(conversation))
    generator = partial(api.request.chunk_generator, request, *header[:2])
    return ApiRequest(api, prompt, request.stream, request.inference_options.max_tokens, header, generator)


def _forces_a_call(choice: Any) -> bool:
    kind = choice.get("type") if isinstance(choice, dict) else choice
    return kind in ("required", "function", "custom", "any", "tool")


def _template_thinking(body: Mapping[str, Any], think: bool | int) -> bool | int:
    """Clients of other local servers switch thinking through the chat template's arguments."""
    template = body.get("chat_template_kwargs")
    wanted = template.get("enable_thinking", template.get("thinking")) if isinstance(template, dict) else None
    return think if wanted is None else bool(wanted) and (think or True)


def _take_effort(api: Api, body: dict[str, Any], drop: bool) -> str | int | None:
    """The effort that the body asks for. A number is replaced there by a name, as the library takes only names."""
    *parents, key = api.effort
    if not isinstance(holder := body.get(parents[0]) if parents else body, dict):
        return None
    if drop:
        holder.pop(key, None)
    if type(effort := holder.get(key)) is int:
        if not 1 <= effort <= 100:
            raise InputError(f"{'.'.join(api.effort)} must be a name or a number from 1 to 100, not {effort}.")
        holder[key] = "high"
    return effort


def _without_old_pictures(conversation: recipe.Conversation) -> recipe.Conversation:
    """A tool's image is refused when it arrives. It stays in the agent's history, so later it becomes a note."""
    messages = conversation.messages
    mark = recipe.SpecialToken.Image.default_str()
    note = "[An image was left out here: you can read only text.]"
    for place, message in enumerate(messages[:-1]):
        if message.role == "tool" and message.image_sources:
            messages[place] = recipe.ToolMessage(message.content.replace(mark, note), message.tool_call_id)
    return prompts.revised(conversation, messages=messages)


def _complete_messages(
    body: Mapping[str, Any], conversation: recipe.Conversation, parsing: recipe.ParsingOptions
) -> recipe.Conversation:
    """Adds what the library's Messages converter leaves out: an output schema, and continuing the last message."""
    output = (body.get("output_config") or {}).get("format")
    if isinstance(output, dict) and output.get("schema") is not None:
        conversation = prompts.revised(conversation, response_schema=output["schema"])
    *earlier, last = conversation.messages
    if last.role == "assistant" and last.content and not last.tool_calls:
        started = recipe.AssistantMessage(last.content, last.reasoning_content, prefix=True)
        conversation = prompts.revised(conversation, messages=[*earlier, started])
        parsing.thinking_initial_stage = recipe.ThinkingInitialStage.ContentContinuation
    return conversation
