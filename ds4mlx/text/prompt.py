"""From what a caller gives to a prompt: the ids that the model reads, and what its reply may be."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, takewhile
from numbers import Integral
from typing import Any, Literal

from ds4mlx.attachments import read_attachments, user_content
from ds4mlx.errors import ContextError, InputError
from ds4mlx.images.processor import Images
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Reply
from ds4mlx.streams import PromptLike
from ds4mlx.text.answers import AnswerFormat, schema_format
from ds4mlx.text.attachments import AttachmentOpener
from ds4mlx.text.conversation import ROLES, Conversation, Message, read_chat_messages, with_paired_results
from ds4mlx.text.json_values import as_object, as_text
from ds4mlx.text.template import apply_chat_template
from ds4mlx.text.tokenizer import Tokenizer
from ds4mlx.text.tool_call_cache import ToolCallCache
from ds4mlx.text.tools import Tool, ToolChoice, choose_tools, read_tools, unique

_BRANCHES = (
    re.compile(rb"^<env>|^ *Today's date", re.MULTILINE),  # tomorrow, and in another folder
    # The tool that starts subagents. They lack it, and in a plan mode it lists other agents.
    re.compile(rb'^\{"name": "(?i:task|agent)"', re.MULTILINE),
)
_EARLIEST_BRANCH = 1024  # a shorter prefix is not worth the work of a snapshot
_LATEST_BRANCH = 32_768


@dataclass(frozen=True)
class Prompt:
    """The ids to prefill, and all that it takes to constrain and to parse the reply to them."""

    ids: list[int]  # negative at the positions of images
    # Where the ids leave the reply: "calls" is just after the opening tag of a block of calls and its line break.
    starts_in: Literal["reasoning", "answer", "calls"] = "answer"
    continues: bool = False  # the ids end inside a message that the caller began, not at the start of a part
    raw: bool = False  # token ids or a completion, to which no template or check for loops applies
    tools: tuple[Tool, ...] = ()  # those that may be called: none for tool_choice "none", and one if it was named
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    answer_format: AnswerFormat | None = None
    messages: list[dict[str, Any]] | None = None  # the conversation, if a Python caller gave text or messages
    images: Images = field(default_factory=dict)
    lenient: bool = False  # deliver a call to an undeclared tool, so that an agent can tell the model its mistake
    turn_start: int = 0  # where the last message begins
    branch_points: tuple[int, ...] = ()  # other places where later prompts are likely to depart from this one

    @property
    def only_declared_tools(self) -> bool:
        """Whether the request rules out a call to a tool that it has not declared."""
        return self.tool_choice == "required" or any(tool.strict for tool in self.tools)

    @property
    def keeps_reply(self) -> bool:
        """Whether the next turn is likely to hold the reply's own tokens. Without tools, it drops the reasoning."""
        return self.raw or self.starts_in != "reasoning" or bool(self.tools)

    def salted(self, salt: str) -> Prompt:
        """This prompt with images that share no cached embedding with requests of another `cache_salt`."""
        images = {start: replace(image, digest=f"{image.digest} {salt}") for start, image in self.images.items()}
        return replace(self, images=images)


class InputProcessor:
    """The maker of prompts for one model with a context of `context` tokens. Any number of threads may use it."""

    def __init__(self, tokenizer: Tokenizer, context: int, tool_calls: ToolCallCache | None = None) -> None:
        self.tokenizer = tokenizer
        self.context = context
        self.attachments = AttachmentOpener(tokenizer.config)
        self._tool_calls = tool_calls or ToolCallCache()

    def encode(self, prompt: PromptLike, options: GenerationOptions, limit: int | None = None) -> Prompt:
        """`prompt` is one user message, a list of OpenAI-style messages, or token ids, which are used as they are.

        A text that is far over `limit` tokens raises ContextError before all of it has been read.
        """
        if isinstance(prompt, str):
            return self._encode_messages(as_messages(prompt, options), options, limit)
        if options.images is not None or options.files is not None:
            raise InputError("files and images go with a prompt that is a string. In messages, use ds4mlx.file_parts.")
        if options.system is not None:
            raise InputError("system goes with a prompt that is a string. Otherwise add a system message.")
        items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(items, list | tuple | range) or not items:
            raise InputError("A prompt is a string, a list of messages or a list of token ids, and cannot be empty.")
        if isinstance(items[0], str | list | tuple):
            raise InputError(
                "This is a list of prompts. Give it to generate_batch, or write one conversation as messages such as "
                '{"role": "user", "content": "..."}.'
            )
        if isinstance(items[0], Mapping):
            return self._encode_messages(items, options, limit)
        if options.tools or options.schema is not None:
            raise InputError("Token ids are used as they are, so tools or a schema cannot be added. Pass messages.")
        return self.encode_ids(items)

    def encode_ids(self, ids: Sequence[Any]) -> Prompt:
        """The prompt that is just these token ids."""
        ids = checked_ids(self.tokenizer, ids)
        starts_in: Literal["reasoning", "answer"] = "reasoning" if ids[-1] == self.tokenizer.think_id else "answer"
        return self._with_landmarks(Prompt(ids, starts_in, raw=True))

    def encode_conversation(
        self, conversation: Conversation, limit: int | None = None, repeatable: bool = False
    ) -> Prompt:
        """The prompt for any conversation. Only an attachment in the newest user message is refused.

        Recent tool-calling turns get their sampled ids back, unless the prompt must be `repeatable` in another run.
        """
        messages = with_paired_results(conversation.messages) or [Message("user")]
        messages = self.attachments.open_all(messages, limit)
        forced = conversation.tool_choice == "required"
        last = messages[-1]
        continues = last.prefix and not forced
        messages = [replace(m, prefix=False) if m.prefix and not (continues and m is last) else m for m in messages]
        opened = replace(conversation, messages=messages)
        ids, images = apply_chat_template(
            self.tokenizer, opened, ToolCallCache() if repeatable else self._tool_calls, limit
        )
        starts_in: Literal["reasoning", "answer", "calls"] = "calls" if forced else "answer"
        if conversation.think and not (continues and any(last.parts)):
            starts_in = "reasoning"
        added = (tool for message in messages for tool in message.tools)
        callable_tools = conversation.tools if forced else unique([*conversation.tools, *added])
        prompt = Prompt(
            ids,
            starts_in=starts_in,
            continues=continues,
            tools=() if conversation.tool_choice == "none" else tuple(callable_tools),
            tool_choice=conversation.tool_choice,
            parallel_tool_calls=conversation.parallel_tool_calls,
            answer_format=conversation.answer_format,
            images=images,
        )
        return self._with_landmarks(prompt)

    def remember_calls(self, prompt: Prompt, reply: Reply) -> None:
        """Keep the sampled ids of a reply with tool calls, so that a later prompt which holds it gets the same ids."""
        # The prompt may hold more of the turn than its first token: a forced call starts with the opening tag.
        opening = prompt.ids[_after_last(prompt.ids, self.tokenizer.assistant_id) :]
        eos = self.tokenizer.eos_id
        turn = [*opening, *(token for token in reply.token_ids if token != eos), eos]
        message = Message("assistant", [reply.text], reply.reasoning, reply.tool_calls)
        self._tool_calls.keep(turn, message, prompt.tools)

    def check_room(self, length: int, complaint: str) -> None:
        """Raise ContextError, with a message that begins with `complaint`, if `length` tokens do not fit."""
        if length > self.context:
            remedy = "Shorten the text"
            if self.context < self.tokenizer.config.max_position_embeddings:
                remedy += ", or load the model with a larger context"
            raise ContextError(f"{complaint} in the context of {self.context:,}. {remedy}.")

    def _encode_messages(self, items: Sequence[Any], options: GenerationOptions, limit: int | None) -> Prompt:
        try:  # a copy, so that the caller may go on editing
            items, tools, tool_choice = json.loads(json.dumps([items, options.tools, options.tool_choice]))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"Messages and tools must be JSON values: {error}.") from error
        for place, item in enumerate(items):  # unlike an agent's user, a programmer can mend a message
            role = as_object(item).get("role")
            if as_text(role).lower() not in ROLES:
                raise InputError(
                    f"A message's role is system, user, assistant or tool; that of item {place} is {role!r}."
                )
        messages, declared = read_chat_messages(list(items))
        offered, choice = choose_tools(unique([*read_tools(tools), *declared]), tool_choice)
        answer_format = None if options.schema is None else schema_format(options.schema)
        conversation = Conversation(
            messages, offered, choice, options.parallel_tool_calls, answer_format, options.think
        )
        return replace(self.encode_conversation(conversation, limit, options.is_repeatable), messages=list(items))

    def _with_landmarks(self, prompt: Prompt) -> Prompt:
        turn_start = _after_last(prompt.ids, self.tokenizer.user_id)
        return replace(
            prompt, turn_start=turn_start, branch_points=tuple(likely_branch_points(self.tokenizer, prompt.ids))
        )


def checked_ids(tokenizer: Tokenizer, ids: Any) -> list[int]:
    """A caller's list or array of token ids, as a list. Raises InputError if it is empty or holds anything else."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list | tuple | range) or not ids:
        raise InputError("Pass a list of one or more token ids.")
    for place, token in enumerate(ids):
        if not isinstance(token, int | Integral) or isinstance(token, bool) or not 0 <= int(token) < tokenizer.size:
            raise InputError(f"Token ids are whole numbers from 0 to {tokenizer.size - 1}; item {place} is {token!r}.")
    return [int(token) for token in ids]


def likely_branch_points(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The places in the system prompt where an agent's other prompts are likely to depart from this one.

    The prefix cache would learn such a place only from the second prompt, which by then has had to start from the
    beginning. A snapshot that the first prompt leaves there spares it that.
    """
    system = list(islice(takewhile(lambda token: token != tokenizer.user_id, ids), _LATEST_BRANCH))
    if not _EARLIEST_BRANCH <= len(system) < len(ids):
        return []
    pieces = list(map(tokenizer.token_bytes, system))
    text = b"".join(pieces)
    ends = list(accumulate(map(len, pieces)))
    places = (bisect_right(ends, found.start()) for pattern in _BRANCHES if (found := pattern.search(text)))
    return [place for place in places if place >= _EARLIEST_BRANCH]


def as_messages(text: str, options: GenerationOptions) -> list[dict[str, Any]]:
    """The conversation for a prompt that is a string, with the options' system prompt and attachments."""
    if as_text(text) != text:
        raise InputError("The text is not valid Unicode. Save or send it as UTF-8.")
    opening = [{"role": "system", "content": options.system}] if options.system else []
    attachments = read_attachments(options.images) + read_attachments(options.files)
    return [*opening, {"role": "user", "content": user_content(text, attachments)}]


def _after_last(ids: list[int], token: int) -> int:
    """The position after the last `token` in `ids`, or 0 if there is none."""
    return len(ids) - ids[::-1].index(token) if token in ids else 0
