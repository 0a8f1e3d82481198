"""One sequence over an engine's weights."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections import abc
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import mlx.core as mx
import numpy as np

from ds4mlx.cache.sequence_state import SequenceState, common_length
from ds4mlx.dspark.speculation import Drafting, Guess, Speculation
from ds4mlx.engine import loop
from ds4mlx.engine.events import Done, Event, Progress, Reply, Stats
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.engine.state.session_file import Conversation
from ds4mlx.errors import ContextError, InputError
from ds4mlx.files import PathLike, as_path
from ds4mlx.sampling import Sampler, SamplingParams
from ds4mlx.text.prompt import Prompt, PromptLike, checked_ids, encode_prompt
from ds4mlx.text.reply import ReplyParser

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine

_STORE_INTERVAL = 16384  # tokens of a prompt between writes to disk, so that a crash does not cost all of it
_LONG_MESSAGE = 256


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
    think: bool | int
    tools: abc.Sequence[Mapping[str, Any]] | None
    draft: Drafting


class Session:
    """Made by `Engine.session`. It does one thing at a time: a new call ends a generation that is still open."""

    def __init__(self, engine: Engine, shared: bool) -> None:
        self.engine = engine
        self._shared = shared
        self.messages: list[dict[str, Any]] = []  # the last conversation given as text or messages, with its reply
        self.notes: dict[str, Any] = {}  # the caller's own, saved with the session
        self.stats = Stats()  # of the generation under way, or the last
        self._sequence = Sequence(engine.runner, engine.runner.new_cache(engine.context))
        self._open: weakref.ref[Generator[Any, None, None]] | None = None
        self._superseded: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    @classmethod
    def from_state(cls, engine: Engine, state: SequenceState, conversation: Conversation, shared: bool) -> Session:
        session = cls(engine, shared)
        session._sequence.load_state(state)
        session.messages = conversation.messages
        session.notes = conversation.notes
        return session

    @property
    def tokens(self) -> list[int]:
        return list(self._sequence.tokens)

    @property
    def nbytes(self) -> int:
        """The memory of its cache and its snapshots, some of which it may share with forks and the prefix cache."""
        return self._sequence.cache.nbytes + sum(snapshot.nbytes for snapshot in self._sequence.snapshots)

    def logits(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return the logits after each of them: float32 [len(ids), vocab]."""
        with self._appending(ids) as (sequence, start):
            _exhaust(sequence.prefill(start))
            return sequence.logits()

    def prefill(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return the logits after the last, float32 [vocab], by the cheapest exact route."""
        with self._appending(ids) as (sequence, _):
            _exhaust(sequence.prefill(len(sequence.tokens) - 1))
            logits = sequence.logits().squeeze(0)
            mx.eval(logits)
            return logits

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. The next call replays whatever lies past the nearest snapshot."""
        sequence = self._take()
        if not isinstance(length, Integral) or not 0 <= length <= len(sequence.tokens):
            raise InputError(f"Cannot rewind to {length!r}: the session holds {len(sequence.tokens)} tokens.")
        sequence.rewind(int(length))

    def fork(self) -> Session:
        """A session that goes on from here by itself. The two share their memory until one of them moves."""
        conversation = copy.deepcopy(Conversation(self.messages, self.notes))
        return self.from_state(self.engine, self._take().export_state(), conversation, self._shared)

    def save(self, path: PathLike) -> None:
        """Write the state, the messages and the notes to one file, for `Engine.restore`.

        Over an earlier save it writes only what has changed, and that save stays whole until this one is.
        """
        self.engine.files.write(as_path(path), self._take().export_state(), Conversation(self.messages, self.notes))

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
        think: bool | int = True,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        draft: Drafting = "auto",
    ) -> Generator[Event, None, None]:
        """The events of a reply to the whole `prompt`: one user message, OpenAI-style messages, or token ids.

        The longest prefix that this session or the prefix cache holds is not run again. Closing the generator cancels,
        and keeps the work.
        """
        penalties = repetition_penalty, presence_penalty, frequency_penalty
        with self._checking():
            encoded = encode_prompt(self.engine.tokenizer, prompt, think=think, tools=tools, stop=stop)
            params = SamplingParams(temperature, top_p, top_k, min_p, seed, *penalties)
        stats = Stats()
        return self._events(encoded, self.decode(encoded.ids, params, stats, max_tokens=max_tokens, draft=draft), stats)

    def decode(
        self,
        ids: list[int],
        params: SamplingParams,
        stats: Stats,
        *,
        max_tokens: int | None = None,
        draft: Drafting = "auto",
    ) -> Generator[Progress | int, None, None]:
        """`stream_generate` with no parsing: the prefill's progress, then each token id, the end token too."""
        with self._checking():
            if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 1):
                raise InputError(f"max_tokens must be a whole number from 1 up, not {max_tokens!r}.")
            if not (isinstance(draft, bool) or draft == "auto"):
                raise InputError(f"draft must be 'auto', True or False, not {draft!r}.")
            self._check_room(len(ids) + 1, f"The prompt of {len(ids):,} tokens leaves no room for a reply")
        limit = min(self.engine.context, len(ids) + int(max_tokens or self.engine.context))
        self._take()
        generation = self._generation(ids, Sampler(params, self.engine.config.vocab_size, ids), draft, limit, stats)
        self._open = weakref.ref(generation)
        return generation

    def _generation(
        self, ids: list[int], sampler: Sampler, draft: Drafting, limit: int, stats: Stats
    ) -> Generator[Progress | int, None, None]:
        engine = self.engine
        sequence = self._sequence
        self.stats = stats
        engine.check_open()
        boundary = self._adopt(ids)
        eos = engine.tokenizer.eos_id
        speculate = partial(self._speculation, engine.can_draft and draft)
        try:
            with engine.reading(stats):
                stored = sequence.cache.length
                for progress in loop.prefill(sequence, boundary, stats):
                    if self._shared and engine.prefix_cache.disk and sequence.cache.length - stored >= _STORE_INTERVAL:
                        engine.prefix_cache.disk.insert(sequence.export_state())
                        stored = sequence.cache.length
                    yield progress
                    engine.check_open()
                with closing(loop.decode(sequence, sampler, speculate, limit, eos, stats)) as tokens:
                    for token in tokens:
                        yield token
                        engine.check_open()
        finally:
            stats.peak_memory = mx.get_peak_memory()
            if self._shared and not engine.closed:
                engine.prefix_cache.insert(sequence)

    def _checking(self) -> AbstractContextManager[None]:
        """Around the checks of a generation's arguments, of whose failure other ranks must be told."""
        return nullcontext()

    def _speculation(self, draft: Drafting, guess: Guess | None) -> Speculation:
        return Speculation(draft, self.engine.policy, guess, self._sequence.tokens)

    def _adopt(self, ids: list[int]) -> int:
        """Make `ids` the tokens, over the best state that is held. Returns where a later prompt is likely to depart."""
        sequence = self._sequence
        prompt = np.array(ids, np.int32)
        user = self.engine.tokenizer.user_id
        if self._shared:
            self.engine.prefix_cache.match(sequence, prompt)
        shared = common_length(np.array(sequence.tokens, np.int32), prompt)
        sequence.rewind(shared)
        sequence.tokens.extend(ids[shared:])
        # That is the start of the last message, for an edit; or else where this prompt has just departed inside a long
        # one, as with another question about the same document.
        boundary = len(ids) - ids[::-1].index(user) if user in ids else 0
        return (
            shared if boundary + _LONG_MESSAGE < shared < len(ids) - 1 and sequence.cache.length < shared else boundary
        )

    def _events(
        self, prompt: Prompt, generation: Generator[Progress | int, None, None], stats: Stats
    ) -> Generator[Event, None, None]:
        tokenizer = self.engine.tokenizer
        tokens = []
        parser = ReplyParser(tokenizer, prompt)
        self.messages = list(prompt.messages or ())
        with closing(generation):
            for item in generation:
                if isinstance(item, Progress):
                    yield item
                    continue
                tokens.append(item)
                yield from parser.push(item)
                if parser.stopped:
                    break
        if generation in self._superseded:
            raise InputError("Another call on this session has ended this reply. Finish or close a stream first.")
        last = parser.finish(ended=tokens[-1:] == [tokenizer.eos_id])
        self.messages = [*prompt.messages, parser.message] if prompt.messages else []
        yield from last
        yield Done(Reply(parser.text, parser.reasoning, parser.tool_calls, parser.finish_reason, tokens, stats))

    def _take(self) -> Sequence:
        """The sequence, with nothing else at work on it."""
        self.engine.check_open()
        if (generation := self._open and self._open()) and inspect.getgeneratorstate(generation) != inspect.GEN_CLOSED:
            self._superseded.add(generation)
            generation.close()
        return self._sequence

    @contextmanager
    def _appending(self, ids: abc.Sequence[int]) -> Iterator[tuple[Sequence, int]]:
        """Add ids to the sequence, for good only if the block succeeds. Gives the position of the first."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range) or not ids:
            raise InputError("Pass a list of one or more token ids.")
        sequence = self._take()
        start = len(sequence.tokens)
        self._check_room(start + len(ids), f"{start + len(ids):,} tokens do not fit")
        sequence.tokens.extend(checked_ids(self.engine.tokenizer, ids))
        try:
            with self.engine.reading(Stats()):
                yield sequence, start
        except BaseException:
            mx.eval(sequence.cache.arrays)
            sequence.rewind(start)
            raise

    def _check_room(self, length: int, complaint: str) -> None:
        if length > (context := self.engine.context):
            more = ", or load the model with a larger context" * (context < self.engine.config.max_position_embeddings)
            raise ContextError(f"{complaint} in the context of {context:,}. Shorten the text{more}.")


def _exhaust(work: Iterator[object]) -> None:
    for _ in work:
        pass
