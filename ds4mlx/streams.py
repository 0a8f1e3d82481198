"""The caller's end of a generation, and the functions that generate with an engine in this process or another."""

from __future__ import annotations

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar

from ds4mlx.errors import ContextError, Error, InputError, ResourceError
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Done, Event, Reply, Stats, Status

T = TypeVar("T")

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""One user message, OpenAI-style messages, or token ids."""

OptionsLike = GenerationOptions | Mapping[str, Any]


class OutputQueue(Generic[T]):
    """A queue from a producer's thread to one reader. It never blocks: a reader that waits sets `on_put`."""

    def __init__(self) -> None:
        self.on_put: Callable[[], object] = lambda: None
        self._items: deque[T | BaseException] = deque()
        self._error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T | BaseException) -> None:
        """Add an item, or an error that `get` raises in its turn."""
        self._items.append(item)
        self.on_put()

    def abort(self, error: BaseException) -> None:
        """Make `get` raise `error` from now on, ahead of any unread item."""
        self._error = error
        self.on_put()

    def get(self) -> T | None:
        """The next item, or None if there is none yet."""
        if self._error:
            raise self._error
        item = self._items.popleft() if self._items else None
        if isinstance(item, BaseException):
            raise item
        return item

    def wait(self) -> T:
        """The next item, however long it takes."""
        ready = threading.Event()
        self.on_put = ready.set
        while (item := self.get()) is None:
            ready.wait()
            ready.clear()
        return item


class ReplyStream(ABC):
    """The events of one reply: Progress, then Reasoning, Text and ToolCall, and last of all Done.

    Read it with `for` or `async for`. Closing or dropping it cancels the reply.
    """

    def __init__(self, outputs: OutputQueue[Any], stats: Stats) -> None:
        self.stats = stats
        self.ended = False  # it gives no more events
        self._outputs = outputs
        self._events: deque[Event] = deque()
        self._reply: Reply | None = None
        self._done_callbacks: list[Callable[[Reply], object]] = []

    @abstractmethod
    def end_thinking(self) -> None:
        """Close the reasoning now, so that the answer begins. Any thread may call this."""

    @abstractmethod
    def _process(self, output: Any) -> Iterable[Event]:
        """The events that one item of the queue makes."""

    @abstractmethod
    def _abandon(self) -> None:
        """Tell the producer to stop. The garbage collector may call this on any thread, so it must not wait."""

    def cancel(self) -> None:
        """End the reply and keep the work done so far. Any thread may call this. Iteration ends with no Done."""
        if not self.ended:
            self.ended = True
            self._abandon()
            self._outputs.on_put()

    def close(self) -> None:
        self.cancel()

    def result(self) -> Reply:
        """Read the rest of the events, and return the reply."""
        deque(self, maxlen=0)
        if self._reply is None:
            raise InputError("This reply was cancelled or has failed, so it has no result.")
        return self._reply

    def add_done_callback(self, callback: Callable[[Reply], object]) -> None:
        """Call a function with the reply, just before the reader gets Done."""
        self._done_callbacks.append(callback)

    def poll(self, on_ready: Callable[[], object]) -> Event | None:
        """The next event. If there is none yet, it returns None, and some thread calls `on_ready` when there may be."""
        self._outputs.on_put = on_ready
        try:
            while not self.ended and not self._events and (output := self._outputs.get()) is not None:
                self._events.extend(self._process(output))
        except BaseException:
            self.cancel()
            raise
        if self.ended or not self._events:
            return None
        event = self._events.popleft()
        if isinstance(event, Done):
            self.ended = True
            self._reply = event.reply
            for callback in self._done_callbacks:
                callback(event.reply)
        return event

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        ready = threading.Event()
        while (event := self.poll(ready.set)) is None:
            if self.ended:
                raise StopIteration
            try:
                ready.wait()
            except BaseException:  # such as Ctrl-C, whose traceback would keep the reply running
                self.cancel()
                raise
            ready.clear()
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """The next event. Cancelling the wait, as a timeout does, loses no event and leaves the reply running."""
        ready = asyncio.Event()
        wake = partial(_set_from_thread, asyncio.get_running_loop(), ready)
        while (event := self.poll(wake)) is None:
            if self.ended:
                raise StopAsyncIteration
            await ready.wait()
            ready.clear()
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if not self.ended:
            self._abandon()


def _set_from_thread(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(event.set)


class EngineClient(Protocol):
    """What generating needs of an engine, whether that runs in this process or in a server."""

    name: str

    @property
    def status(self) -> Status: ...

    def submit(self, prompt: PromptLike, options: OptionsLike) -> ReplyStream: ...

    def count_tokens(self, prompt: PromptLike, **options: Any) -> int: ...


def generate(engine: EngineClient, prompt: PromptLike, **options: Any) -> Reply:
    """The reply to `prompt`: one user message, OpenAI-style messages, or token ids. See `GenerationOptions`."""
    return engine.submit(prompt, options).result()


def stream_generate(engine: EngineClient, prompt: PromptLike, **options: Any) -> ReplyStream:
    """The reply that `generate` would give, as a stream of events."""
    return engine.submit(prompt, options)


def generate_batch(engine: EngineClient, prompts: Iterable[PromptLike], **options: Any) -> list[Reply]:
    """The replies to several prompts, in order. Each is the one that `generate` would give, and they run together.

    Every prompt is checked before any runs. A prompt that fails later stops no other. Its error is raised at the end,
    and `error.replies` then holds the finished replies, with None for the others.
    """
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InputError("generate_batch takes a list of prompts. For one prompt, call generate.")
    prompts = list(prompts)
    checked = GenerationOptions.of(options)
    replies: dict[int, Reply] = {}
    failures = []
    calls = (partial(engine.submit, prompt, checked) for prompt in prompts)
    try:
        status = engine.status
        _check_prompts(engine, prompts, checked, status.context)
        with closing(as_completed(calls, status.max_sequences)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, Reply):
                    replies[index] = outcome
                else:
                    failures.append(_naming_prompt(index, outcome))
        if failures:
            raise failures[0]
    except BaseException as error:
        error.replies = [replies.get(index) for index in range(len(prompts))]  # type: ignore[attr-defined]
        raise
    return [replies[index] for index in range(len(prompts))]


def as_completed(
    calls: Iterable[Callable[[], ReplyStream]], concurrency: int
) -> Generator[tuple[int, Reply | Error], None, None]:
    """Start replies in order, `concurrency` at a time, and yield each one's index and outcome as it ends.

    An InputError is that call's outcome, and so is a ResourceError in mid-reply, as when one prompt runs the GPU out of
    memory. Other errors concern the whole engine, and are raised. Closing cancels the replies that are running.
    """
    waiting = enumerate(calls)
    running: dict[int, ReplyStream] = {}
    ready = threading.Event()
    try:
        while True:
            ready.clear()
            for index, stream in list(running.items()):
                if outcome := _outcome(stream, ready.set):
                    del running[index]
                    yield index, outcome
            if len(running) < concurrency and (following := next(waiting, None)):
                index, call = following
                try:
                    running[index] = call()
                except InputError as error:
                    yield index, error
            elif running:
                ready.wait()
            else:
                return
    finally:
        for stream in running.values():
            stream.cancel()


def _outcome(stream: ReplyStream, on_ready: Callable[[], object]) -> Reply | Error | None:
    """Read the events that are ready. Returns None if the reply goes on."""
    try:
        while stream.poll(on_ready):
            pass
        return stream.result() if stream.ended else None
    except (InputError, ResourceError) as error:
        return error


def _check_prompts(engine: EngineClient, prompts: list[PromptLike], options: GenerationOptions, context: int) -> None:
    for index, prompt in enumerate(prompts):
        try:
            if (count := engine.count_tokens(prompt, **options.given())) >= context:
                raise ContextError(f"{count:,} tokens leave no room for a reply in the context of {context:,}.")
        except InputError as error:
            raise _naming_prompt(index, error) from error


def _naming_prompt(index: int, error: Error) -> Error:
    kind = next(kind for kind in (ContextError, InputError, ResourceError) if isinstance(error, kind))
    return kind(f"prompts[{index}]: {error}")
