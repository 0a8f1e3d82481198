"""A session: one sequence that outlives its requests."""

from __future__ import annotations

import copy
import threading
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeVar, cast

import mlx.core as mx
import numpy as np

from ds4mlx.engine.forward import Forward
from ds4mlx.engine.output_processor import RequestStream
from ds4mlx.engine.request import ForwardRequest, Request
from ds4mlx.engine.sequence import Sequence
from ds4mlx.engine.store.session_file import SessionFiles
from ds4mlx.engine.thread import EngineThread
from ds4mlx.errors import InputError, ResourceError
from ds4mlx.files import PathLike, as_path
from ds4mlx.kv_cache.conversation import Conversation
from ds4mlx.kv_cache.sequence_state import SequenceState
from ds4mlx.outputs import Reply, Stats
from ds4mlx.streams import PromptLike, ReplyStream
from ds4mlx.text.prompt import InputProcessor, checked_ids

R = TypeVar("R")


class Session:
    """One sequence of tokens with its KV cache, made by `Engine.session`. `submit` is that engine's.

    It does one thing at a time: a new call ends a generation that is still open. Only the engine thread touches its
    sequence, so each method either hands that thread a request or waits for a short job on it.
    """

    def __init__(
        self,
        sequence: Sequence,
        submit: Callable[..., RequestStream],
        thread: EngineThread,
        inputs: InputProcessor,
        files: SessionFiles,
    ) -> None:
        self.messages: list[dict[str, Any]] = []  # the last conversation given as text or messages, with its reply
        self.notes: dict[str, Any] = {}  # the caller's own, saved with the session
        self.stats = Stats()  # of the generation under way, or the last
        self._sequence = sequence
        self._submit = submit
        self._thread = thread
        self._inputs = inputs
        self._files = files
        self._request: Request | None = None  # the latest
        self._lock = threading.RLock()

    @property
    def tokens(self) -> list[int]:
        """Its token ids. During a reply, those are the prompt's and the ones that have been read.

        An image's positions have negative ids, which depend on its pixels.
        """

        def read() -> list[int]:
            if self._request and self._request.is_started:
                return self._sequence.tokens[: self._request.read_length]
            return list(self._sequence.tokens)

        return self._thread.call(read)

    @property
    def nbytes(self) -> int:
        """The memory of its cache and its snapshots, some of which it may share with forks and the prefix cache."""
        return self._thread.call(lambda: self._sequence.nbytes)

    def generate(self, prompt: PromptLike, **options: Any) -> Reply:
        """The whole reply to `prompt`. See `stream_generate`."""
        return self.stream_generate(prompt, **options).result()

    def stream_generate(self, prompt: PromptLike, **options: Any) -> ReplyStream:
        """The events of a reply to the whole `prompt`: one user message, OpenAI-style messages, or token ids.

        The longest prefix that this session or the prefix cache holds is not run again.
        """
        with self._exclusive():
            stream = self._submit(prompt, options, sequence=self._sequence)
            self._request = stream.request
            self.stats = stream.stats
            messages = stream.request.prompt.messages or []
            self.messages = list(messages)
        if messages:
            stream.add_done_callback(lambda reply: setattr(self, "messages", [*messages, reply.message]))
        return stream

    def logits(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return the logits after each of them: float32 [len(ids), vocab]."""
        return self._append(ids, lambda held, _: Forward(held, "logits"))

    def prefill(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return the logits after the last: float32 [vocab].

        They are the logits from which a seeded reply to the session's tokens would start, however those were added.
        """
        logits = self._append(ids, lambda _, total: Forward(total - 1, "logits", prefilled_only=True))
        return mx.array(np.asarray(logits)[0])

    def hidden_states(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return what the head would read after each of them: [len(ids), hidden]."""
        return self._append(ids, lambda held, _: Forward(held, "hidden_states"))

    def logprobs(self, ids: abc.Sequence[int]) -> mx.array:
        """Append `ids`, and return the log probability of each: float32 [len(ids)]. A session's first token has 0."""
        scores = np.asarray(self._append(ids, lambda held, _: Forward(max(held - 1, 0), "scores")))
        return mx.array(np.pad(scores[:, 0, 1], (len(ids) - len(scores), 0)))

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. The next call replays whatever lies past the nearest snapshot."""
        with self._exclusive():
            held = self._length()
            if not isinstance(length, Integral) or not 0 <= length <= held:
                raise InputError(f"Cannot rewind to {length!r}: the session holds {held} tokens.")
            self._with_state(lambda: self._sequence.rewind(int(length)))

    def fork(self) -> Session:
        """A session that goes on from here by itself. The two share their memory until one of them moves."""
        state = self._export_state()
        sequence = self._thread.scheduler.executor.new_sequence()
        session = Session(sequence, self._submit, self._thread, self._inputs, self._files)
        session.load_state(state, copy.deepcopy(Conversation(self.messages, self.notes)))
        return session

    def save(self, path: PathLike) -> None:
        """Write the state, the messages and the notes to one file, for `Engine.restore`.

        Over an earlier save it writes only what has changed, and that save stays whole until this one is.
        """
        self._files.write(as_path(path), self._export_state(), Conversation(self.messages, self.notes))

    def load_state(self, state: SequenceState, conversation: Conversation) -> None:
        """Take on the state and the conversation of a file or of another session."""
        with self._exclusive():
            self._with_state(lambda: self._sequence.load_state(state))
            self.messages = conversation.messages
            self.notes = conversation.notes

    def _export_state(self) -> SequenceState:
        with self._exclusive():
            return self._with_state(self._sequence.export_state)

    def _with_state(self, job: Callable[[], R]) -> R:
        """Run a job that computes on the KV cache. If the GPU fails in it, only the tokens are kept."""
        try:
            return self._thread.call(job)
        except ResourceError:
            self._thread.call(self._sequence.discard_state)
            raise

    def _length(self) -> int:
        return self._thread.call(lambda: len(self._sequence.tokens))

    def _append(self, ids: abc.Sequence[int], forward: Callable[[int, int], Forward]) -> mx.array:
        """Add ids, for good if the pass succeeds. `forward` gives that pass, by the old and the new length."""
        thread = self._thread
        with self._exclusive():
            with thread.validating():
                ids = checked_ids(self._inputs.tokenizer, ids)
                held = self._length()
                total = held + len(ids)
                self._inputs.check_room(total, f"{total:,} tokens do not fit")
            self._request = request = ForwardRequest(self._sequence, ids, forward(held, total))
            thread.add(request)
        try:
            result = request.outputs.wait()
            thread.mark_read(request, result)
            return cast(mx.array, result)
        finally:
            thread.finish(request)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """End the latest request, and keep other threads from making another during the block."""
        with self._lock:
            self._thread.check_open()
            if request := self._request:
                self._request = None
                request.outputs.abort(
                    InputError("Another call on this session has ended this reply. Finish or close a stream first.")
                )
                self._thread.finish(request)
            yield
