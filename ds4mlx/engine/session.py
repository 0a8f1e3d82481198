"""One sequence over an engine's weights."""

from __future__ import annotations

import copy
import threading
from collections import abc
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from numbers import Integral
from typing import Any, Self, TypedDict, Unpack

import mlx.core as mx

from ds4mlx.dspark.speculation import Drafting
from ds4mlx.engine.core import EngineCore
from ds4mlx.engine.events import Done, Event, Progress, Reply, Stats
from ds4mlx.engine.replies import Decoded, ReplyBuilder
from ds4mlx.engine.scheduling.append import AppendRequest, Forward
from ds4mlx.engine.scheduling.request import DecodeRequest, Output, PromptScores, Request, Token
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.engine.state.session_file import Conversation
from ds4mlx.errors import ContextError, InputError
from ds4mlx.files import PathLike, as_path
from ds4mlx.grammar import ReplyGrammar, reply_grammar
from ds4mlx.images.processor import Images
from ds4mlx.images.sources import ImageSource
from ds4mlx.kv_cache.sequence_state import SequenceState
from ds4mlx.logprobs import PromptLogprobs, token_logprob
from ds4mlx.sampling import Sampler, SamplingParams
from ds4mlx.text.answers import Schema, json_schema
from ds4mlx.text.forks import likely_forks
from ds4mlx.text.prompt import Prompt, PromptLike, checked_ids, encode_prompt


class Options(TypedDict, total=False):
    """The keyword arguments of `Session.stream_generate`."""

    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    stop: str | abc.Sequence[str]
    images: abc.Sequence[ImageSource]
    think: bool | int
    tools: abc.Sequence[Mapping[str, Any]] | None
    draft: Drafting
    system: str | None
    schema: Schema | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    think_budget: int | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None


class Session:
    """One sequence of tokens with its KV cache, made by `Engine.session`.

    It does one thing at a time: a new call ends a generation that is still open. Only the engine thread touches its
    sequence, so each method either hands that thread a request or waits for a short job on it.
    """

    def __init__(self, engine: EngineCore, shared: bool) -> None:
        self.engine = engine
        self.messages: list[dict[str, Any]] = []  # the last conversation given as text or messages, with its reply
        self.notes: dict[str, Any] = {}  # the caller's own, saved with the session
        self.stats = Stats()  # of the generation under way, or the last
        self._shared = shared
        self._sequence = engine.new_sequence()
        self._request: Request | None = None  # the latest
        self._lock = threading.RLock()

    @property
    def tokens(self) -> list[int]:
        """Its token ids. During a reply, those are the prompt's and the ones that have been read.

        An image's positions have negative ids, which depend on its pixels.
        """

        def read() -> list[int]:
            request = self._request
            if isinstance(request, DecodeRequest) and request in self.engine.thread.scheduler.running:
                return self._sequence.tokens[: request.delivered_length]
            return list(self._sequence.tokens)

        return self.engine.thread.call(read)

    @property
    def nbytes(self) -> int:
        """The memory of its cache and its snapshots, some of which it may share with forks and the prefix cache."""
        return self.engine.thread.call(lambda: self._sequence.nbytes)

    def logits(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return the logits after each of them: float32 [len(ids), vocab]."""
        return self._append(ids, Sequence.logits)

    def prefill(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return the logits after the last, float32 [vocab], by the cheapest exact route."""
        return self._append(ids, Sequence.last_logits)

    def hidden_states(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return what the head would read after each of them: [len(ids), hidden]."""
        return self._append(ids, Sequence.hidden_states)

    def logprobs(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return the log probability of each: float32 [len(ids)]. A session's first token has 0."""
        return self._append(ids, Sequence.logprobs, overlap=1)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. The next call replays whatever lies past the nearest snapshot."""
        with self._exclusive():
            held = len(self._sequence.tokens)
            if not isinstance(length, Integral) or not 0 <= length <= held:
                raise InputError(f"Cannot rewind to {length!r}: the session holds {held} tokens.")
            self.engine.thread.call(self._sequence.rewind, int(length))

    def fork(self) -> Self:
        """A session that goes on from here by itself. The two share their memory until one of them moves."""
        state = self._state()
        session = type(self)(self.engine, self._shared)
        session._load(state, copy.deepcopy(Conversation(self.messages, self.notes)))
        return session

    def save(self, path: PathLike) -> None:
        """Write the state, the messages and the notes to one file, for `Engine.restore`.

        Over an earlier save it writes only what has changed, and that save stays whole until this one is.
        """
        self.engine.files.write(as_path(path), self._state(), Conversation(self.messages, self.notes))

    def generate(self, prompt: PromptLike, **options: Unpack[Options]) -> Reply:
        """The whole reply to `prompt`. See `stream_generate`."""
        return next(event.reply for event in self.stream_generate(prompt, **options) if isinstance(event, Done))

    def stream_generate(
        self,
        prompt: PromptLike,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        stop: str | abc.Sequence[str] = (),
        images: abc.Sequence[ImageSource] = (),
        think: bool | int = True,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        draft: Drafting = "auto",
        system: str | None = None,
        schema: Schema | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        think_budget: int | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
    ) -> Generator[Event, None, None]:
        """The events of a reply to the whole `prompt`: one user message, OpenAI-style messages, or token ids.

        The longest prefix that this session or the prefix cache holds is not run again. Closing the generator cancels,
        and keeps the work.
        """
        penalties = repetition_penalty, presence_penalty, frequency_penalty
        with self._checking():
            encoded = encode_prompt(
                self.engine.tokenizer,
                prompt,
                system=system,
                think=think,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                schema=json_schema(schema),
                stop=stop,
                images=images,
            )
            params = SamplingParams(temperature, top_p, top_k, min_p, seed, *penalties, logit_bias, logprobs)
            grammar = reply_grammar(self.engine.tokenizer, encoded, think_budget=think_budget)
        stats = Stats()
        generation = self.decode(
            encoded.ids, params, stats, images=encoded.images, max_tokens=max_tokens, draft=draft, grammar=grammar
        )
        return self._events(encoded, schema, generation, stats)

    def decode(
        self,
        ids: list[int],
        params: SamplingParams,
        stats: Stats,
        *,
        images: Images | None = None,
        max_tokens: int | None = None,
        draft: Drafting = "auto",
        grammar: ReplyGrammar | None = None,
    ) -> Generator[Decoded, None, None]:
        """`stream_generate` with no parsing: the prefill's progress, then each token id, the end token too.

        If `params` asks for log probabilities, the prompt's come before the first id, and each token's before its id.
        """
        with self._checking():
            if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 1):
                raise InputError(f"max_tokens must be a whole number from 1 up, not {max_tokens!r}.")
            if not (isinstance(draft, bool) or draft == "auto"):
                raise InputError(f"draft must be 'auto', True or False, not {draft!r}.")
            if images and params.prompt_logprobs is not None:
                raise InputError("An image has no log probability. Leave out prompt_logprobs, or the image.")
            self._check_room(len(ids) + 1, f"The prompt of {len(ids):,} tokens leaves no room for a reply")
            sampler = Sampler(params, self.engine.config.vocab_size, ids, grammar)
        engine = self.engine
        user = engine.tokenizer.user_id
        request = DecodeRequest(
            self._sequence,
            ids,
            sampler,
            stats,
            limit=min(engine.context, len(ids) + int(max_tokens or engine.context)),
            eos=engine.tokenizer.eos_id,
            draft=engine.can_draft and draft,
            policy=engine.policy,
            shared=self._shared,
            turn=len(ids) - ids[::-1].index(user) if user in ids else 0,
            forks=likely_forks(engine.tokenizer, ids) if self._shared else (),
            images=images,
        )
        with self._exclusive():
            self._request = request
        return self._decoding(request)

    def _decoding(self, request: DecodeRequest) -> Generator[Decoded, None, None]:
        self.stats = request.stats
        entry = partial(token_logprob, self.engine.tokenizer)
        with closing(self._outputs(request)) as outputs:
            for output in outputs:
                if isinstance(output, Progress):
                    yield output
                elif isinstance(output, PromptScores):
                    yield PromptLogprobs([entry(scores) for scores in output.scores])
                elif isinstance(output, Token):
                    if output.scores is not None:
                        yield entry(output.scores)
                    yield output.id

    def _outputs(self, request: Request) -> Generator[Output, None, None]:
        """Run a request. However the generator ends, the sequence is left holding just what it has yielded."""
        thread = self.engine.thread
        try:
            thread.call(thread.scheduler.add, request)
            while (output := request.read()) is not None:
                thread.wake()
                yield output
        finally:
            thread.submit(partial(thread.scheduler.finish, request))

    def _checking(self) -> AbstractContextManager[None]:
        """Around the checks of a generation's arguments, of whose failure other ranks must be told."""
        return nullcontext()

    def _events(
        self, prompt: Prompt, schema: Schema | None, generation: Generator[Decoded, None, None], stats: Stats
    ) -> Generator[Event, None, None]:
        builder = ReplyBuilder(self.engine.tokenizer, prompt, schema, stats)
        self.messages = list(prompt.messages or ())
        with closing(generation):
            for item in generation:
                yield from builder.push(item)
                if builder.parser.stopped:
                    break
        self.engine.thread.synchronize()  # so that the reply is in the prefix cache, on disk too, once it is done
        self.engine.prefix_cache.flush()
        last = builder.finish()
        self.messages = [*prompt.messages, builder.parser.message] if prompt.messages else []
        yield from last

    def _append(self, ids: abc.Sequence[int], forward: Forward, overlap: int = 0) -> mx.array:
        """Add ids to the sequence, for good only if `forward` succeeds."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range) or not ids:
            raise InputError("Pass a list of one or more token ids.")
        with self._exclusive():
            length = len(self._sequence.tokens) + len(ids)
            self._check_room(length, f"{length:,} tokens do not fit")
            self._request = request = AppendRequest(
                self._sequence, checked_ids(self.engine.tokenizer, ids), forward, overlap
            )
        with closing(self._outputs(request)) as outputs:
            result = next(outputs)
        self.engine.thread.synchronize()
        assert isinstance(result, mx.array)
        return result

    def _state(self) -> SequenceState:
        with self._exclusive():
            return self.engine.thread.call(self._sequence.export_state)

    def _load(self, state: SequenceState, conversation: Conversation) -> None:
        self.engine.thread.call(self._sequence.load_state, state)
        self.messages = conversation.messages
        self.notes = conversation.notes

    def _cancel(self) -> None:
        """Make the open stream, if there is one, raise InputError. Any thread may call this."""
        if request := self._request:
            request.abort(
                InputError("Another call on this session has ended this reply. Finish or close a stream first.")
            )

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """End the latest request, and keep other threads from making another during the block."""
        with self._lock:
            self._take()
            yield

    def _take(self) -> None:
        """End the latest request, so that nothing else is at work on the sequence."""
        self.engine.check_open()
        if request := self._request:
            self._cancel()
            self._request = None
            thread = self.engine.thread
            if thread.stepping:
                thread.call(thread.scheduler.finish, request)

    def _check_room(self, length: int, complaint: str) -> None:
        if length > (context := self.engine.context):
            more = ", or load the model with a larger context" * (context < self.engine.config.max_position_embeddings)
            raise ContextError(f"{complaint} in the context of {context:,}. Shorten the text{more}.")
