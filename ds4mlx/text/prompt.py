"""From what a caller gives to a prompt: the ids that the model reads, and what its reply may be."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal

from ds4mlx.errors import InputError
from ds4mlx.images.processor import Images
from ds4mlx.images.sources import ImageSource, image_parts
from ds4mlx.text.attachments import open_attachments
from ds4mlx.text.content import user_content
from ds4mlx.text.conversation import ROLES, AnswerFormat, Conversation, Message, read_chat_messages, with_paired_results
from ds4mlx.text.json_values import as_object, as_text, well_formed
from ds4mlx.text.template import apply_chat_template
from ds4mlx.text.tokenizer import Tokenizer
from ds4mlx.text.tools import Tool, ToolChoice, choose_tools, read_tools, unique

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]


@dataclass(frozen=True)
class Prompt:
    """The ids to prefill, and all that it takes to constrain and to parse the reply to them."""

    ids: list[int]  # negative at the positions of images
    # Where the ids leave the reply: "calls" is just after the opening tag of a block of calls and its line break.
    starts_in: Literal["reasoning", "answer", "calls"] = "answer"
    continues: bool = False  # the ids end inside a message that the caller began, not at the start of a part
    raw: bool = False  # token ids or a completion, to which no template, grammar or check for loops applies
    stop: tuple[str, ...] = ()
    tools: tuple[Tool, ...] = ()  # those that may be called: none for tool_choice "none", and one if it was named
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    answer_format: AnswerFormat | None = None
    messages: list[dict[str, Any]] | None = None  # the conversation, if a Python caller gave text or messages
    images: Images = field(default_factory=dict)

    @property
    def only_declared_tools(self) -> bool:
        """Whether the request rules out a call to a tool that it has not declared."""
        return self.tool_choice == "required" or any(tool.strict for tool in self.tools)


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: PromptLike,
    *,
    system: str | None = None,
    think: bool | int = True,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] = "auto",
    parallel_tool_calls: bool = True,
    schema: Mapping[str, Any] | None = None,
    stop: str | Sequence[str] | None = (),
    images: ImageSource | Sequence[ImageSource] | None = (),
    limit: int | None = None,
) -> Prompt:
    """`prompt` is one user message, a list of OpenAI-style messages, or token ids, which are used as they are.

    A text that is far over `limit` tokens raises ContextError before all of it has been read.
    """
    stops = stop_strings(stop)
    if not isinstance(think, Integral) or not (isinstance(think, bool) or 1 <= int(think) <= 100):
        raise InputError(f"think must be True, False or an effort from 1 to 100, not {think!r}.")
    pictures = image_parts(images)
    if pictures and not isinstance(prompt, str):
        raise InputError("images go with a prompt that is a string. In messages, use ds4mlx.image_part.")
    if system is not None and not (isinstance(system, str) and isinstance(prompt, str)):
        raise InputError("system is a string, and goes with a prompt that is one. Otherwise add a system message.")
    if isinstance(prompt, str):
        if as_text(prompt) != prompt:
            raise InputError("The text is not valid Unicode. Save or send it as UTF-8.")
        opening = [{"role": "system", "content": system}] if system else []
        prompt = [*opening, {"role": "user", "content": user_content(prompt, pictures)}]
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(items, list | tuple | range) or not items:
        raise InputError("A prompt is a string, a list of messages or a list of token ids, and cannot be empty.")
    if isinstance(items[0], str | list | tuple):
        raise InputError(
            "This is a list of prompts. Give it to generate_batch, or write one conversation as messages such as "
            '{"role": "user", "content": "..."}.'
        )
    if not isinstance(items[0], Mapping):
        if tools or schema is not None:
            raise InputError("Token ids are used as they are, so tools or a schema cannot be added. Pass messages.")
        ids = checked_ids(tokenizer, items)
        return Prompt(ids, "reasoning" if ids[-1] == tokenizer.think_id else "answer", raw=True, stop=stops)

    try:  # a copy, so that the caller may go on editing
        items, tools, tool_choice, schema = json.loads(json.dumps([items, tools, tool_choice, schema]))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Messages, tools and schemas must be JSON values: {error}.") from error
    for place, item in enumerate(items):  # unlike an agent's user, a programmer can mend a message
        if as_text(role := as_object(item).get("role")).lower() not in ROLES:
            raise InputError(f"A message's role is system, user, assistant or tool; that of item {place} is {role!r}.")
    messages, declared = read_chat_messages(items)
    offered, choice = choose_tools(unique([*read_tools(tools), *declared]), tool_choice)
    answer_format = None if schema is None else AnswerFormat(well_formed(schema), strict=True)
    effort = think if isinstance(think, bool) else int(think)
    conversation = Conversation(messages, offered, choice, bool(parallel_tool_calls), answer_format, effort)
    return replace(encode_conversation(tokenizer, conversation, stops, limit), messages=items)


def encode_conversation(
    tokenizer: Tokenizer, conversation: Conversation, stop: tuple[str, ...] = (), limit: int | None = None
) -> Prompt:
    """The prompt for any conversation. Only an attachment in the newest user message is refused."""
    tokenizer.check_length(list(_certain_texts(conversation)), limit)  # before they are copied several times
    messages = with_paired_results(conversation.messages) or [Message("user")]
    messages = open_attachments(tokenizer, messages, limit)
    forced = conversation.tool_choice == "required"
    last = messages[-1]
    continues = last.prefix and not forced
    messages = [replace(m, prefix=False) if m.prefix and not (continues and m is last) else m for m in messages]
    ids, images = apply_chat_template(tokenizer, replace(conversation, messages=messages), limit)
    in_reasoning = conversation.think and not (continues and any(last.parts))
    added = (tool for message in messages for tool in message.tools)
    callable_tools = conversation.tools if forced else unique([*conversation.tools, *added])
    return Prompt(
        ids,
        starts_in="reasoning" if in_reasoning else "calls" if forced else "answer",
        continues=continues,
        stop=stop,
        tools=() if conversation.tool_choice == "none" else tuple(callable_tools),
        tool_choice=conversation.tool_choice,
        parallel_tool_calls=conversation.parallel_tool_calls,
        answer_format=conversation.answer_format,
        images=images,
    )


def _certain_texts(conversation: Conversation) -> Iterator[str]:
    """Text that the prompt has at the least. Escapes may double the length of a call's arguments."""
    for message in conversation.messages:
        yield from (part for part in message.parts if isinstance(part, str))
        yield from (call.arguments[: len(call.arguments) // 2] for call in message.tool_calls)


def checked_ids(tokenizer: Tokenizer, ids: Sequence[Any]) -> list[int]:
    for place, token in enumerate(ids):
        if not (isinstance(token, int | Integral) and not isinstance(token, bool) and 0 <= int(token) < tokenizer.size):
            raise InputError(f"Token ids are whole numbers from 0 to {tokenizer.size - 1}; item {place} is {token!r}.")
    return [int(token) for token in ids]


def stop_strings(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else () if stop is None else stop
    if not isinstance(stops, list | tuple | set) or not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return tuple(stops)
