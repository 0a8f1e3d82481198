"""An engine holds a model's weights. Sessions hold what has been said."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack
from typing import Self, Unpack

import mlx.core as mx

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.dspark.policy import Policy
from ds4mlx.engine.events import Event, Reply
from ds4mlx.engine.runner import Runner
from ds4mlx.engine.session import Options, Session
from ds4mlx.errors import InputError
from ds4mlx.text.prompt import PromptLike
from ds4mlx.text.tokenizer import Tokenizer

DEMO_NAME = "ds4mlx-demo"


class Engine:
    """Made by `load`. It may be used from any thread, one at a time."""

    def __init__(
        self, name: str, checkpoint: Checkpoint, tokenizer: Tokenizer, runner: Runner, context: int, held: ExitStack
    ) -> None:
        self.name, self.checkpoint, self.config, self.tokenizer = name, checkpoint, checkpoint.config, tokenizer
        self.context = context
        self.policy = Policy()
        self._runner: Runner | None = runner
        self._held = held

    @property
    def is_demo(self) -> bool:
        return self.name == DEMO_NAME

    @property
    def can_draft(self) -> bool:
        return self.config.draft is not None

    @property
    def runner(self) -> Runner:
        self.check_open()
        assert self._runner
        return self._runner

    def check_open(self) -> None:
        if self._runner is None:
            raise InputError("This engine is closed. Call ds4mlx.load again.")

    def session(self) -> Session:
        """A new, empty timeline over the shared weights."""
        return Session(self)

    def close(self) -> None:
        """Free the weights and stop the readers. Sessions keep their tokens, but can run no more."""
        if runner := self._runner:
            self._runner = None
            vars(runner).clear()  # sessions that outlive us still refer to it
            self._held.close()
            mx.clear_cache()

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
