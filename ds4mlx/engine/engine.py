"""The engine that `load` returns, and the functions that generate with one."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Self, Unpack

from ds4mlx.engine.batch import replies_as_completed
from ds4mlx.engine.core import EngineCore
from ds4mlx.engine.distributed.session import DistributedSession
from ds4mlx.engine.events import Event, Reply
from ds4mlx.engine.session import Options, Session
from ds4mlx.errors import InputError
from ds4mlx.files import PathLike, as_path
from ds4mlx.text.prompt import PromptLike, encode_prompt

DEMO_NAME = "ds4mlx-demo"


class Engine(EngineCore):
    """A loaded model. Any number of threads may call it at once, and their replies run as one batch."""

    @property
    def is_demo(self) -> bool:
        return self.name == DEMO_NAME

    def session(self, *, shared: bool = True) -> Session:
        """A new, empty sequence. Unless `shared`, it neither draws on the prefix cache nor adds to it."""
        kind = Session if self.thread.stepping else DistributedSession
        return kind(self, shared)

    def restore(self, path: PathLike, *, shared: bool = True) -> Session:
        """The session that `Session.save` wrote. If that was with another model, its next call prefills it again."""
        session = self.session(shared=shared)
        session._load(*self.files.read(as_path(path)))
        return session

    def count_tokens(self, prompt: PromptLike) -> int:
        """How much of the context a prompt takes, with the chat template."""
        return len(encode_prompt(self.tokenizer, prompt).ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def generate(engine: Engine, prompt: PromptLike, **options: Unpack[Options]) -> Reply:
    """The reply to `prompt`: one user message, OpenAI-style messages, or token ids. See `Session.stream_generate`."""
    return engine.session().generate(prompt, **options)


def stream_generate(engine: Engine, prompt: PromptLike, **options: Unpack[Options]) -> Generator[Event, None, None]:
    """The same reply as it comes: Progress, then Reasoning, Text and ToolCall, and last of all Done."""
    return engine.session().stream_generate(prompt, **options)


def generate_batch(engine: Engine, prompts: Iterable[PromptLike], **options: Unpack[Options]) -> list[Reply]:
    """The replies to several prompts, in order. Each is the one that `generate` would give, and they run together."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InputError("generate_batch takes a list of prompts. For one prompt, call generate.")
    if isinstance(images := options.get("images"), Iterator):  # such as a glob, which the first prompt would use up
        options["images"] = list(images)
    replies = {}
    calls = ((prompt, options) for prompt in prompts)
    with closing(replies_as_completed(engine.session, engine.concurrency, calls)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, InputError):
                raise type(outcome)(f"prompts[{index}]: {outcome}") from outcome
            replies[index] = outcome
    return [replies[index] for index in range(len(replies))]
