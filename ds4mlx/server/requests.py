"""From a request's body to a generation request. Everything that can be refused is refused here, before it waits."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ds4mlx.errors import ContextError, InputError
from ds4mlx.grammar import ReplyGrammar, check_think_budget, reply_grammar
from ds4mlx.sampling import SamplingParams
from ds4mlx.server.model_names import AUTO_THINK_SUFFIX
from ds4mlx.server.protocols import chat, completions, messages, options, responses
from ds4mlx.server.protocols.choices import ChoiceWriter
from ds4mlx.server.protocols.writer import ReplyOptions, ResponseOptions, ResponseWriter
from ds4mlx.text.conversation import Conversation, Message
from ds4mlx.text.json_values import Json, as_text
from ds4mlx.text.prompt import Prompt, checked_ids, encode_conversation, stop_strings
from ds4mlx.text.tokenizer import TokenLimitError
from ds4mlx.text.tools import Tool, choose_tools, unique

if TYPE_CHECKING:
    from ds4mlx.dspark.speculation import Drafting
    from ds4mlx.engine.engine import Engine

MAX_TOKENS = 65_536
"""The longest reply, when neither the request nor the server sets a limit."""

_COMPLETION_TOKENS = 16  # OpenAI's default
_COUNT_LIMIT = 1 << 20  # tokens that are counted or listed, even if the context is smaller
_REMEMBERED_SESSIONS = 32


@dataclass(frozen=True)
class Api:
    """One of the APIs that take a conversation."""

    read_history: Callable[[Json], tuple[list[Message], list[Tool]]]
    writer: type[ResponseWriter]
    limit_name: str  # of the option that limits a reply's length


CHAT = Api(chat.read_history, chat.ChatWriter, "max_completion_tokens")
RESPONSES = Api(responses.read_history, responses.ResponsesWriter, "max_output_tokens")
MESSAGES = Api(messages.read_history, messages.MessagesWriter, "max_tokens")


@dataclass(frozen=True)
class Choice:
    """One of the replies that a request asks for, with its writer."""

    prompt: Prompt
    params: SamplingParams
    max_tokens: int  # 0 only scores the prompt
    draft: Drafting
    grammar: ReplyGrammar | None
    writer: ResponseWriter


@dataclass(frozen=True)
class GenerationRequest:
    """A request that has been checked and tokenized."""

    choices: list[Choice]
    stream: bool

    @property
    def writer(self) -> ResponseWriter:
        """The first choice's, which opens and closes the response."""
        return self.choices[0].writer


class RequestReader:
    """The reader of every request's body. It touches no tensor, and must be called from one thread.

    `defaults` are arguments of `generate`, and apply where a request is silent.
    """

    def __init__(self, engine: Engine, defaults: Mapping[str, Any], stream_tool_calls: bool = False) -> None:
        self._engine = engine
        self._tokenizer = engine.tokenizer
        self._defaults = defaults
        self._stream_tool_calls = stream_tool_calls
        self._session_tools: OrderedDict[int, list[Tool]] = OrderedDict()
        # A bad default should stop the server, not fail each request.
        self._stop = stop_strings(defaults.get("stop"))
        options.read_sampling_params({}, defaults)
        check_think_budget(defaults.get("think_budget"))
        if type(limit := defaults.get("max_tokens", 1)) is not int or limit < 1:
            raise InputError(f"max_tokens must be a whole number from 1 up, not {limit!r}.")

    def conversation(self, api: Api, caller: str, data: bytes) -> GenerationRequest:
        body = self._body(data)
        with self._refusing_long_prompts():
            prompt = self._prompt(api, body, self._engine.context)
        params = self._params(body, logprobs=None if api is MESSAGES else options.read_chat_logprobs(body))
        return self._generation(body, [prompt], api.writer, params, self._limit(body, api.limit_name, MAX_TOKENS))

    def completion(self, caller: str, data: bytes) -> GenerationRequest:
        body = self._body(data)
        given = completions.read_prompts(body)
        if len(given) * options.read_choice_count(body) > options.MAX_CHOICES:
            raise InputError(f"A request may ask for up to {options.MAX_CHOICES} replies. Send fewer prompts in each.")
        stop = options.read_stop(body) or self._stop
        prompts = []
        for prompt in given:
            with self._refusing_long_prompts():
                ids = completions.read_prompt_ids(self._tokenizer, prompt, body, self._engine.context)
            prompts.append(Prompt(ids, raw=True, stop=stop))
        logprobs = options.read_completion_logprobs(body)
        echo = options.read_flag(body, "echo")
        params = self._params(body, logprobs=logprobs, prompt_logprobs=logprobs if echo else None)
        limit = 0 if echo and body.get("max_tokens") == 0 else self._limit(body, "max_tokens", _COMPLETION_TOKENS)
        return self._generation(body, prompts, completions.CompletionWriter, params, limit)

    def count(self, api: Api, data: bytes) -> int:
        """The number of a prompt's tokens, or an estimate of it if no context could hold them."""
        try:
            return len(self._prompt(api, self._body(data), _COUNT_LIMIT).ids)
        except TokenLimitError as error:
            return error.estimate

    def tokenize(self, data: bytes) -> Json:
        """The ids of vLLM's `prompt` or `messages`, or of llama.cpp's `content`, with each one's default."""
        body = self._body(data)
        if "messages" in body:
            ids = self._prompt(CHAT, body, _COUNT_LIMIT).ids
            if vision := self._tokenizer.config.vision:
                ids = [token if token >= 0 else vision.image_token_id for token in ids]
        elif isinstance(text := body.get("prompt", body.get("content")), str):
            begins = options.read_flag(
                body, "add_special_tokens", options.read_flag(body, "add_special", "prompt" in body)
            )
            ids = [self._tokenizer.bos_id] * begins + self._tokenizer.encode(as_text(text), _COUNT_LIMIT)
        else:
            raise InputError("Send a string as prompt, or a list of messages.")
        return {"tokens": ids, "count": len(ids), "max_model_len": self._engine.context}

    def detokenize(self, data: bytes) -> Json:
        ids = self._body(data).get("tokens")
        if not isinstance(ids, list) or len(ids) > _COUNT_LIMIT:
            raise InputError(f"tokens must be a list of up to {_COUNT_LIMIT:,} token ids.")
        text = self._tokenizer.decode(checked_ids(self._tokenizer, ids))
        return {"prompt": text, "content": text}

    def _body(self, data: bytes) -> Json:
        body = options.read_body(data)
        options.report_unsupported(body)
        body["model"] = body.get("model") or self._engine.name
        if not isinstance(body["model"], str) or len(body["model"]) > 256:  # every event repeats it
            raise InputError("model must be a name of up to 256 characters. Any such name will do.")
        return body

    def _prompt(self, api: Api, body: Json, limit: int) -> Prompt:
        try:
            history, declared = api.read_history(body)
        except RecursionError:
            raise InputError("The request is nested too deeply.") from None
        tools, choice = choose_tools(unique(declared), options.option(body, "tool_choice"))
        conversation = Conversation(
            history,
            tools,
            choice,
            options.read_parallel_tool_calls(body),
            options.read_answer_format(body),
            options.read_think(body, self._defaults.get("think", True)),
        )
        if api is RESPONSES and body.get("prompt_cache_key"):
            conversation = self._with_session_tools(body, conversation)
        if body["model"].endswith(AUTO_THINK_SUFFIX) and not conversation.tools:
            conversation = replace(conversation, think=False)
        return encode_conversation(self._tokenizer, conversation, options.read_stop(body) or self._stop, limit)

    def _with_session_tools(self, body: Json, conversation: Conversation) -> Conversation:
        """Codex leaves its tools out when it asks for a summary of a session, and they open the prompt.

        So the model is shown the session's last tools again, and may not call them: the history is then in the cache.
        """
        session = hash((as_text(body["prompt_cache_key"]), as_text(body.get("instructions"))))
        if conversation.tools:
            self._session_tools[session] = conversation.tools
            self._session_tools.move_to_end(session)
            if len(self._session_tools) > _REMEMBERED_SESSIONS:
                self._session_tools.popitem(last=False)
        elif session in self._session_tools and any(message.role == "assistant" for message in conversation.messages):
            return replace(conversation, tools=self._session_tools[session], tool_choice="none")
        return conversation

    def _params(self, body: Json, logprobs: int | None, prompt_logprobs: int | None = None) -> SamplingParams:
        params = options.read_sampling_params(body, self._defaults)
        if (last := max(params.logit_bias or [0])) >= self._tokenizer.size:
            raise InputError(f"logit_bias names token {last}, and this model's last is {self._tokenizer.size - 1}.")
        return replace(params, logprobs=logprobs, prompt_logprobs=prompt_logprobs)

    def _limit(self, body: Json, name: str, default: int) -> int:
        return options.read_max_tokens(body, name) or self._defaults.get("max_tokens", default)

    def _generation(
        self, body: Json, prompts: list[Prompt], writer_type: type[ResponseWriter], params: SamplingParams, limit: int
    ) -> GenerationRequest:
        n = options.read_choice_count(body)
        if n > 1 and not issubclass(writer_type, ChoiceWriter):
            raise InputError("This API has room for one reply, so n must be 1. Use Chat Completions for more.")
        stream = options.read_flag(body, "stream")
        budget = options.read_think_budget(body, self._defaults.get("think_budget"))
        draft = self._defaults.get("draft", "auto")
        response = ResponseOptions(
            body, stream, self._stream_tool_calls, logprobs=params.logprobs is not None, choices=n * len(prompts)
        )
        choices: list[Choice] = []
        for prompt in prompts:
            room = self._engine.context - len(prompt.ids)
            if room < 1:
                raise self._too_long(len(prompt.ids))
            grammar = reply_grammar(self._tokenizer, prompt, think_budget=budget, lenient=True)
            for repeat in range(n):
                reply = ReplyOptions(prompt, room, index=len(choices), shares_prompt=repeat > 0)
                writer = writer_type(self._tokenizer, response, reply)
                seeded = replace(params, seed=_choice_seed(params.seed, repeat))
                choices.append(Choice(prompt, seeded, min(limit, room), draft, grammar, writer))
        return GenerationRequest(choices, stream)

    @contextmanager
    def _refusing_long_prompts(self) -> Iterator[None]:
        try:
            yield
        except TokenLimitError as error:
            raise self._too_long(error.estimate, "That count is an estimate. ") from None

    def _too_long(self, tokens: int, caveat: str = "") -> ContextError:
        """The refusal, in the words that make agents compact their history."""
        return ContextError(
            f"prompt is too long: {tokens} tokens > {self._engine.context - 1} maximum. {caveat}"
            "Shorten the conversation, or restart the server with a larger --context."
        )


def _choice_seed(seed: int | None, repeat: int) -> int | None:
    """The first choice is the reply that the request would get alone. The others repeat no neighbouring seed's."""
    if seed is None or not repeat:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {repeat}".encode(), digest_size=8).digest())
