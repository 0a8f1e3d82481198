"""Running a model over plain text, for the tools that measure what it does there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.checkpoint.disk import Meter, ProgressCallback
from ds4mlx.engine.engine import Engine
from ds4mlx.errors import InputError
from ds4mlx.text.tokenizer import Tokenizer


class Passage(NamedTuple):
    """Tokens that the model reads as a document of their own."""

    ids: list[int]
    nbytes: int  # of their text


def check_text(text: str, name: str) -> None:
    if not isinstance(text, str):
        raise InputError(
            f"The {name} must be a str, not a {type(text).__name__}. Read the file and pass what it holds."
        )
    if not text.strip():
        raise InputError(f"The {name} is empty. Give a few thousand words like those that you will use the model for.")


def passages(tokenizer: Tokenizer, text: str, length: int, max_tokens: int | None = None) -> list[Passage]:
    """The text, or its first `max_tokens`, cut into runs of `length` tokens."""
    ids = tokenizer.encode(text)[:max_tokens]
    runs = (ids[start : start + length] for start in range(0, len(ids), length))
    return [Passage(run, len(tokenizer.decode(run).encode())) for run in runs]


def final_states(
    engine: Engine, passages: Sequence[Passage], stage: str, progress: ProgressCallback | None
) -> Iterator[mx.array]:
    """For each passage, what the head would read to predict each of its tokens: [tokens, hidden].

    A state is 25 times narrower than the release's logits.
    """
    meter = Meter(stage, sum(passage.nbytes for passage in passages), progress)
    for ids, nbytes in passages:
        yield engine.session().hidden_states([engine.tokenizer.bos_id, *ids[:-1]])
        meter.advance(nbytes)
