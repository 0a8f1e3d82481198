"""Many prompts at once."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from ds4mlx.engine.events import Done, Event, Reply
from ds4mlx.engine.session import Options, Session
from ds4mlx.errors import InputError
from ds4mlx.text.prompt import PromptLike

Outcome = Reply | InputError


def replies_as_completed(
    new_session: Callable[[], Session], concurrency: int, calls: Iterable[tuple[PromptLike, Options] | InputError]
) -> Generator[tuple[int, Outcome], None, None]:
    """Each call's index, with its reply or the error that refuses it. Other errors are raised, and closing cancels.

    Prompts start in order, so each finds the same text in the prefix cache as it would if they ran one by one.
    """
    running: dict[Future[Reply], tuple[int, Session]] = {}

    def completed(block: bool) -> Iterator[tuple[int, Outcome]]:
        for future in wait(running, None if block else 0, FIRST_COMPLETED).done:
            index, _ = running.pop(future)
            yield index, future.result()

    with ThreadPoolExecutor(concurrency, "ds4mlx-batch") as readers:
        try:
            for index, call in enumerate(calls):
                yield from completed(block=len(running) == concurrency)
                try:
                    if isinstance(call, InputError):
                        raise call
                    session = new_session()
                    events = session.stream_generate(call[0], **call[1])
                    next(events)  # the first comes when the scheduler has admitted it
                except InputError as error:
                    yield index, error
                else:
                    running[readers.submit(_reply, events)] = index, session
            while running:
                yield from completed(block=True)
        finally:
            for _, session in running.values():
                session._cancel()


def _reply(events: Iterator[Event]) -> Reply:
    return next(event.reply for event in events if isinstance(event, Done))
