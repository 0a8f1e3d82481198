"""From a request's body to what the engine runs: prompts, options, and a writer for each reply."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

from ds4mlx.errors import ContextError, InputError
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Event, Stats
from ds4mlx.server import AUTO_THINK_SUFFIX, NO_THINK_SUFFIX
from ds4mlx.server.guard import OWNER
from ds4mlx.server.native import EventWriter, NativeRequest
from ds4mlx.server.protocols import chat, completions, messages, options, responses, responses_input
from ds4mlx.server.protocols.writer import ChoiceOptions, ResponseOptions
from ds4mlx.server.store import JsonCache, ResponseStore
from ds4mlx.streams import ReplyStream
from ds4mlx.text.conversation import Conversation, Message
from ds4mlx.text.json_values import Json, as_text
from ds4mlx.text.prompt import Prompt, checked_ids
from ds4mlx.text.tokenizer import TokenLimitError
from ds4mlx.text.tools import Tool, choose_tools, read_tools, unique

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine

MAX_TOKENS = 65_536
"""The longest reply, when neither the request nor the server sets a limit."""

_ANSWER_TOKENS = 2048  # the most that a request's limit keeps for the answer
_COUNT_LIMIT = 1 << 20  # tokens that are counted or listed, even if the context is smaller
_SESSION_TOOLS_BYTES = 8 << 20


@dataclass(frozen=True)
class Api:
    """What sets one API's options apart."""

    limit_name: str  # of the option that limits a reply's length
    default_limit: int = MAX_TOKENS
    zero_limit_prefills: bool = False  # elsewhere, clients mean no limit by 0
    has_choices: bool = False


CHAT = Api("max_completion_tokens", has_choices=True)
COMPLETIONS = Api("max_tokens", default_limit=16, zero_limit_prefills=True, has_choices=True)
MESSAGES = Api("max_tokens", zero_limit_prefills=True)
RESPONSES = Api("max_output_tokens")


class Writer(Protocol):
    """What turns one reply into text for a client: an API's ResponseWriter, or the private route's EventWriter."""

    def open(self) -> str: ...

    def write(self, event: Event, stats: Stats) -> str: ...

    def close(self, writers: Sequence[Any]) -> str: ...

    def keep_alive_event(self) -> str: ...

    def failure_event(self, error: Json) -> str: ...


@dataclass(frozen=True)
class Choice:
    """One of the replies that a request asks for. `submit` starts it, and may take long."""

    submit: Callable[[], ReplyStream]
    writer: Writer
    id: str = ""  # by which the owner may end its thinking


@dataclass(frozen=True)
class ApiRequest:
    """A request that has been read and tokenized."""

    choices: list[Choice]
    stream: bool
    on_end: Callable[[], None] = lambda: None  # called when its replies have ended, finished or not

    @property
    def writer(self) -> Writer:
        """The first choice's, which opens and closes the response."""
        return self.choices[0].writer


class RequestReader:
    """The reader of every request's body. Its public methods take the caller and the body, and may run on any thread.

    `defaults` are keywords of GenerationOptions, and apply where a request is silent.
    """

    def __init__(self, engine: Engine, defaults: Mapping[str, Any], stream_tool_calls: bool) -> None:
        self._engine = engine
        self._tokenizer = engine.tokenizer
        self._context = engine.status.context
        self._defaults = dict(defaults)
        self._default_think = GenerationOptions.of(defaults).think  # a bad default stops the server here
        self._stream_tool_calls = stream_tool_calls
        self._store = ResponseStore()
        self._session_tools = JsonCache(_SESSION_TOOLS_BYTES)

    def chat_completion(self, caller: str, data: bytes) -> ApiRequest:
        body = _read_body(data)
        prompt = self._encode(body, self._conversation(body, *chat.read_history(body)))
        logprobs = options.read_chat_logprobs(body)
        return self._generation(CHAT, caller, body, [(prompt, chat.ChatWriter)], logprobs=logprobs)

    def message(self, caller: str, data: bytes) -> ApiRequest:
        body = _read_body(data)
        prompt = self._encode(body, self._conversation(body, *messages.read_history(body)))
        return self._generation(MESSAGES, caller, body, [(prompt, messages.MessagesWriter)])

    def response(self, caller: str, data: bytes) -> ApiRequest:
        given = _read_body(data)
        body = responses_input.with_configuration_updates(given | {"input": self._store.resolve(caller, given)})
        conversation = self._conversation(body, *responses_input.read_history(body))
        prompt = self._encode(body, self._with_session_tools(caller, body, conversation))
        logprobs = options.read_chat_logprobs(body)
        request = self._generation(RESPONSES, caller, body, [(prompt, responses.ResponsesWriter)], logprobs=logprobs)
        if not responses.is_stored(body):
            return request
        writer = cast(responses.ResponsesWriter, request.writer)
        self._store.keep_input(caller, writer.id, given)
        return replace(request, on_end=lambda: self._store.keep_output(caller, writer.id, writer.output()))

    def completion(self, caller: str, data: bytes) -> ApiRequest:
        body = _read_body(data)
        texts = completions.read_prompts(body)
        if len(texts) * options.read_choice_count(body) > options.MAX_CHOICES:
            raise InputError(f"A request may ask for up to {options.MAX_CHOICES} replies. Send fewer prompts in each.")
        echoes = options.read_flag(body, "echo")
        answer_format = options.read_answer_format(body)
        prompts = []
        for text in texts:
            with self._refusing_long_prompts():
                ids = completions.read_prompt_ids(self._tokenizer, text, body, self._context)
            self._check_length(ids)
            # This API has no field for reasoning, so even after <think> all of the reply is text.
            prompt = self._engine.inputs.encode_ids(ids)
            prompt = replace(prompt, starts_in="answer", answer_format=answer_format, lenient=True)
            echo = completions.Echo.of(self._tokenizer, text, ids) if echoes else completions.Echo()
            prompts.append((prompt, partial(completions.CompletionWriter, echo=echo)))
        logprobs = options.read_completion_logprobs(body)
        scores = {"logprobs": logprobs, "prompt_logprobs": logprobs if echoes else None}
        return self._generation(COMPLETIONS, caller, body, prompts, **scores)

    def native(self, caller: str, data: bytes) -> ApiRequest:
        """A request on the private route, to which the server's defaults do not apply."""
        request = NativeRequest.from_bytes(data)
        submit = partial(self._engine.submit, request.prompt, request.options)
        return ApiRequest([Choice(submit, EventWriter(), request.id)], stream=True)

    def count_native_tokens(self, caller: str, data: bytes) -> Json:
        request = NativeRequest.from_bytes(data)
        return {"tokens": self._engine.count_tokens(request.prompt, **request.options)}

    def count_message_tokens(self, caller: str, data: bytes) -> Json:
        """The number of a prompt's tokens, or an estimate of it if no context could hold them."""
        body = _read_body(data)
        conversation = self._conversation(body, *messages.read_history(body))
        try:
            return {"input_tokens": len(self._engine.inputs.encode_conversation(conversation, _COUNT_LIMIT).ids)}
        except TokenLimitError as error:
            return {"input_tokens": error.estimate}

    def tokenize(self, caller: str, data: bytes) -> Json:
        """The ids of vLLM's `prompt` or `messages`, or of llama.cpp's `content`, with each one's defaults."""
        body = _read_body(data)
        text = body.get("prompt", body.get("content"))
        if "messages" in body:
            conversation = self._conversation(body, *chat.read_history(body))
            ids = self._engine.inputs.encode_conversation(conversation, _COUNT_LIMIT).ids
            if vision := self._tokenizer.config.vision:
                ids = [token if token >= 0 else vision.image_token_id for token in ids]
        elif not isinstance(text, str):
            raise InputError("Send a string as prompt, or a list of messages.")
        else:
            add_begin = options.read_flag(body, "add_special", default="prompt" in body)
            add_begin = options.read_flag(body, "add_special_tokens", default=add_begin)
            if options.read_flag(body, "parse_special", default=True):
                ids = completions.raw_ids(self._tokenizer, text, _COUNT_LIMIT, add_begin)
            else:
                begin = [self._tokenizer.bos_id] if add_begin else []
                ids = begin + self._tokenizer.encode(as_text(text), _COUNT_LIMIT)
        return {"tokens": ids, "count": len(ids), "max_model_len": self._context}

    def detokenize(self, caller: str, data: bytes) -> Json:
        ids = _read_body(data).get("tokens")
        if not isinstance(ids, list) or len(ids) > _COUNT_LIMIT:
            raise InputError(f"tokens must be a list of up to {_COUNT_LIMIT:,} token ids.")
        text = self._tokenizer.decode(checked_ids(self._tokenizer, ids))
        return {"prompt": text, "content": text}

    def _conversation(self, body: Json, history: list[Message], declared: list[Tool]) -> Conversation:
        """A history with the request's options that shape its prompt."""
        if history and history[-1].role == "assistant":
            last = history[-1]
            continues = options.read_continuation(body)
            if continues is None:
                continues = last.prefix or (any(last.parts) and not last.tool_calls)
            history[-1] = replace(last, prefix=continues)
        tools, choice = choose_tools(unique(declared), options.option(body, "tool_choice"))
        return Conversation(
            history,
            tools,
            choice,
            options.read_parallel_tool_calls(body),
            options.read_answer_format(body),
            self._think(body, has_tools=bool(tools)),
        )

    def _think(self, body: Json, has_tools: bool) -> bool | int:
        name = body["model"]
        if name.endswith(NO_THINK_SUFFIX) or (name.endswith(AUTO_THINK_SUFFIX) and not has_tools):
            return False
        think = options.read_think(body, self._default_think)
        return self._default_think if think is None else think

    def _with_session_tools(self, caller: str, body: Json, conversation: Conversation) -> Conversation:
        """Codex leaves its tools out when it asks for a summary of a session, and they open the prompt.

        So the model is shown the session's last tools again, and may not call them: the history is then in the cache.
        """
        if not body.get("prompt_cache_key"):
            return conversation
        session = str(hash((as_text(body["prompt_cache_key"]), as_text(body.get("instructions")))))
        if conversation.tools:
            self._session_tools.put(caller, session, body.get("tools"))
            return conversation
        tools = read_tools(self._session_tools.get(caller, session))
        if tools and any(message.role == "assistant" for message in conversation.messages):
            return replace(conversation, tools=tools, tool_choice="none", think=self._think(body, has_tools=True))
        return conversation

    def _encode(self, body: Json, conversation: Conversation) -> Prompt:
        sampling = GenerationOptions.of(self._defaults | options.read_generation_options(body, "max_tokens"))
        with self._refusing_long_prompts():
            prompt = self._engine.inputs.encode_conversation(conversation, self._context, sampling.is_repeatable)
        self._check_length(prompt.ids)
        return replace(prompt, lenient=True)

    def _generation(
        self,
        api: Api,
        caller: str,
        body: Json,
        prompts: Sequence[tuple[Prompt, Callable[[ResponseOptions, ChoiceOptions], Writer]]],
        **logprobs: int | None,
    ) -> ApiRequest:
        """The request's `n` choices for each of its prompts. Each prompt comes with what makes its writers."""
        n = options.read_choice_count(body)
        if n > 1 and not api.has_choices:
            raise InputError("This API has room for one reply, so n must be 1. Use Chat Completions for more.")
        given = options.read_generation_options(body, api.limit_name)
        shared = GenerationOptions.of(self._defaults | given | logprobs | {"cache_salt": cache_salt(caller, body)})
        names_thinking = "think_budget" in given or options.read_think(body, self._default_think) is not None
        stream = options.read_flag(body, "stream")
        response = ResponseOptions(
            body,
            self._engine.name,
            stream,
            stream_tool_calls=stream and self._stream_tool_calls,
            logprobs=shared.logprobs is not None,
            return_progress=options.read_flag(body, "return_progress"),
            choices=n * len(prompts),
        )
        submit = partial(
            self._engine.submit,
            prefill_only=_only_prefills(api, body),
            call_deltas=response.stream_tool_calls,
            shared=options.read_flag(body, "cache_prompt", default=True),
        )
        choices: list[Choice] = []
        for prompt, make_writer in prompts:
            room = self._context - len(prompt.ids)
            limit = min(shared.max_tokens or api.default_limit, room)
            budget = shared.think_budget
            if "max_tokens" in given and not names_thinking and prompt.starts_in == "reasoning":
                budget = _budget_with_room_for_an_answer(limit, budget)
            for repeat in range(n):
                own = replace(shared, max_tokens=limit, think_budget=budget, seed=_choice_seed(shared.seed, repeat))
                writer = make_writer(response, ChoiceOptions(prompt, room, len(choices), shares_prompt=repeat > 0))
                choices.append(Choice(partial(submit, prompt, own), writer))
        return ApiRequest(choices, stream)

    def _check_length(self, ids: list[int]) -> None:
        if len(ids) >= self._context:
            raise self._too_long(len(ids))

    @contextmanager
    def _refusing_long_prompts(self) -> Iterator[None]:
        try:
            yield
        except TokenLimitError as error:
            raise self._too_long(error.estimate, "That count is an estimate. ") from None

    def _too_long(self, tokens: int, caveat: str = "") -> ContextError:
        """The refusal, in the words that make agents compact their history."""
        return ContextError(
            f"prompt is too long: {tokens} tokens > {self._context - 1} maximum. {caveat}"
            "Shorten the conversation, or restart the server with a larger --context."
        )


def _read_body(data: bytes) -> Json:
    body = options.read_body(data)
    options.report_unsupported(body)
    body["model"] = body.get("model") or ""
    if not isinstance(body["model"], str):
        raise InputError("model must be a name. Any name selects the loaded model.")
    return body


def _only_prefills(api: Api, body: Json) -> bool:
    """Whether a request only fills the prefix cache, or only scores its prompt."""
    zeros = ["n_predict", api.limit_name] if api.zero_limit_prefills else ["n_predict"]
    return any(body.get(name) == 0 for name in zeros) or options.read_flag(body, "prompt_cache_options.prewarm")


def cache_salt(caller: str, body: Json) -> str | None:
    """What keeps a request's prefixes apart: its caller, and then any salt of its own, as in vLLM."""
    salt = as_text(options.option(body, "cache_salt"))
    if caller == OWNER and not salt:
        return None
    return hashlib.sha256(f"{caller} {salt}".encode()).hexdigest()


def _budget_with_room_for_an_answer(limit: int, default: int | None) -> int:
    """The think budget that leaves half of a reply's `limit`, up to a point, for the answer.

    A client that sets a limit and does not know that the model thinks would otherwise get only a cut thought.
    """
    budget = limit - min(limit // 2, _ANSWER_TOKENS) - 1  # one token closes the thought
    return budget if default is None else min(budget, default)


def _choice_seed(seed: int | None, repeat: int) -> int | None:
    """The first choice is the reply that the request would get alone. The others repeat no neighbouring seed's."""
    if seed is None or not repeat:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {repeat}".encode(), digest_size=8).digest())
