"""Requests of the Chat Completions, Responses and Messages APIs, converted by deepseek-recipe.

The library passes over several things in silence. Here each of them is either honoured or refused.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import deepseek_recipe as recipe

from ds4mlx.errors import InputError
from ds4mlx.text import prompt as prompts
from ds4mlx.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Api:
    """What differs between the three protocols."""

    request: Any  # the library's classes
    response: Any
    id_prefix: str
    effort: tuple[str, ...]  # the path to the reasoning effort in a body
    cut_off: tuple[str, str]  # the field and the value that say that a reply ran out of tokens


CHAT = Api(
    recipe.ChatCompletionRequest,
    recipe.ChatCompletionResponse,
    "chatcmpl-",
    ("reasoning_effort",),
    ("finish_reason", "length"),
)
RESPONSES = Api(
    recipe.ResponsesRequest, recipe.ResponsesResponse, "resp_", ("reasoning", "effort"), ("reason", "max_output_tokens")
)
MESSAGES = Api(
    recipe.MessagesRequest, recipe.MessagesResponse, "msg_", ("output_config", "effort"), ("stop_reason", "max_tokens")
)


@dataclass(frozen=True)
class ApiRequest:
    api: Api
    prompt: prompts.Prompt
    stream: bool
    max_tokens: int | None
    header: tuple[str, str, int]  # the reply's id, model and time
    generator: Any  # the library's maker of chunks, good for one reply


def read_request(tokenizer: Tokenizer, api: Api, body: dict[str, Any], think: bool | int = True) -> ApiRequest:
    """`body` names a model, and is changed in place. `think` applies where it says nothing about thinking."""
    _refuse_attachments(body.get("messages") or body.get("input"))
    forced = _forces_a_call(body.get("tool_choice"))
    if api is CHAT:
        think = _modernize_chat(body, think)
    if api is MESSAGES and isinstance(body.get("messages"), list):
        # A reply that was only a broken call has no content, and the library would refuse it as history ever after.
        body["messages"] = [message for message in body["messages"] if message != {"role": "assistant", "content": []}]
    effort = _take_effort(api, body)
    with prompts.conversion():
        # A forced call is written in place of the reasoning.
        thinks = not forced and bool(think)
        options = prompts.conversion_options(tokenizer.config, body["model"]).with_default_thinking_mode(thinks)
        request = api.request(prompts.serialized(body)).convert(options)
        conversation, parsing = request.conversation, request.parsing_options
        if api is MESSAGES:
            conversation = _complete_messages(body, conversation, parsing)
    if forced and conversation.tool_choice != "required":
        raise InputError("A forced tool_choice needs tools, and thinking turned off.")
    if isinstance(effort, str):
        effort = prompts.EFFORTS.get(conversation.reasoning_effort or "")
    ids = prompts.encode_conversation(tokenizer, conversation, effort or (None if isinstance(think, bool) else think))
    header = api.id_prefix + uuid.uuid4().hex, body["model"], int(time.time())
    prompt = prompts.Prompt(ids, parsing, prompts.tool_names(conversation))
    generator = api.request.chunk_generator(request, *header[:2])
    return ApiRequest(api, prompt, request.stream, request.inference_options.max_tokens, header, generator)


def _refuse_attachments(part: Any) -> None:
    """The library would drop these, or show the model a placeholder."""
    pending = [part]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            if (kind := part.get("type")) in ("document", "input_file", "item_reference"):
                raise InputError(f"ds4mlx reads text only. Send the text itself in place of the {kind}.")
            pending += [part.get("content"), part.get("output")]


def _forces_a_call(choice: Any) -> bool:
    kind = choice.get("type") if isinstance(choice, dict) else choice
    return kind in ("required", "function", "custom", "any", "tool")


def _modernize_chat(body: dict[str, Any], think: bool | int) -> bool | int:
    """Rewrites the spellings that the library does not know, and returns the default for thinking."""
    if isinstance(body.get("messages"), list):
        body["messages"] = prompts.with_system_roles(body["messages"])
    if body.get("max_completion_tokens") is not None:
        body["max_tokens"] = body["max_completion_tokens"]
    template = body.get("chat_template_kwargs")  # how clients of other local servers switch thinking
    wanted = template.get("enable_thinking", template.get("thinking")) if isinstance(template, dict) else None
    return think if wanted is None else bool(wanted) and (think or True)


def _take_effort(api: Api, body: dict[str, Any]) -> str | int | None:
    """The effort that the body asks for. A number is replaced there by a name, as the library takes only names."""
    *parents, key = api.effort
    holder = body.get(parents[0]) if parents else body
    effort = holder.get(key) if isinstance(holder, dict) else None
    if isinstance(holder, dict) and type(effort) is int:
        if not 1 <= effort <= 100:
            raise InputError(f"{'.'.join(api.effort)} must be a name or a number from 1 to 100, not {effort}.")
        holder[key] = "high"
    return effort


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
