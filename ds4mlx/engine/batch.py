"""Many prompts at once, answered in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Semaphore

from ds4mlx.engine.events import Done, Event, Reply
from ds4mlx.engine.session import Options, Session
from ds4mlx.errors import InputError
from ds4mlx.text.prompt import PromptLike


def replies_in_order(
    new_session: Callable[[], Session], concurrency: int, calls: Iterable[tuple[PromptLike, Options] | InputError]
) -> Generator[Reply | InputError, None, None]:
    """For each call, its reply or the error that refuses it. Any other error is raised, and closing cancels the rest.

    Prompts start in order, so each finds the same text in the prefix cache as it would if they ran one by one.
    """
    outcomes: deque[Future[Reply | InputError]] = deque()
    sessions: set[Session] = set()
    places = Semaphore(concurrency)

    def read(session: Session, events: Iterator[Event]) -> Reply | InputError:
        try:
            return next(event.reply for event in events if isinstance(event, Done))
        finally:
            sessions.discard(session)
            places.release()

    def start(call: tuple[PromptLike, Options] | InputError) -> Future[Reply | InputError]:
        try:
            if isinstance(call, InputError):
                raise call
            session = new_session()
            events = session.stream_generate(call[0], **call[1])
        except InputError as error:
            places.release()
            return readers.submit(lambda refusal: refusal, error)
        next(events)  # the first comes when the scheduler has admitted it
        sessions.add(session)
        return readers.submit(read, session, events)

    with ThreadPoolExecutor(concurrency, "ds4mlx-batch") as readers:
        try:
            for call in calls:
                places.acquire()
                while outcomes and outcomes[0].done():
                    yield outcomes.popleft().result()
                outcomes.append(start(call))
            while outcomes:
                yield outcomes.popleft().result()
        finally:
            for session in list(sessions):
                session._cancel()
