"""An engine in the shape of an mlx-lm model. A conversion's `model_file` imports `Model` and `ModelArgs` from here.

mlx-lm does the sampling and the scoring. The weights are read, planned and run by ds4mlx, so experts can stream and the
Engram tables stay on disk. Only mlx-lm imports this module, as it brings in transformers.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.base import BaseModelArgs

from ds4mlx.engine.loading import load
from ds4mlx.engine.session import Session
from ds4mlx.errors import InputError
from ds4mlx.generations import GENERATIONS


@dataclass
class ModelArgs(BaseModelArgs):
    """The options of `load`, which mlx-lm picks from the config and its `model_config` by these names.

    mlx-lm does not tell a model its folder, so the folder's own module subclasses this and sets `model_file`.
    """

    model_file: ClassVar[str]
    ds4mlx_dtype: str | None = None
    ds4mlx_kernels: str | None = None
    ds4mlx_exact: bool | None = None
    ds4mlx_memory: int | str | None = None
    ds4mlx_context: int | None = None
    ds4mlx_expert_slots: int | None = None
    ds4mlx_prefill_chunk: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {name.removeprefix("ds4mlx_"): value for name, value in asdict(self).items() if value is not None}


class Model(nn.Module):
    """An engine behind mlx-lm's model interface."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.engine = load(Path(args.model_file).parent, **args.options)
        self.model_type = self.engine.checkpoint.config.model_type
        logging.getLogger("transformers.configuration_utils").addFilter(_is_worth_showing)

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """mlx-lm has only listed the tensors. Dropping them here keeps it from reading a second copy."""
        return {}

    def make_cache(self) -> list[Sessions]:
        return [Sessions([])]

    def __call__(self, inputs: mx.array, cache: list[Sessions] | None = None) -> mx.array:
        """Token ids [batch, length] to float32 logits [batch, length, vocab]. The rows run one after another."""
        (held,) = cache or self.make_cache()
        sessions = [session or self.engine.session() for session in held.sessions or [None] * len(inputs)]
        held.sessions = [*sessions]
        if len(held.sessions) != len(inputs):
            raise InputError(f"This cache holds {len(held.sessions)} sequences, not {len(inputs)}. Make another.")
        rows = []
        length = inputs.shape[1]
        for index, (session, ids) in enumerate(zip(sessions, inputs, strict=True)):
            count = held.take(index, length)
            logits = (
                session.logits(np.array(ids[:count]).tolist())
                if count
                else mx.zeros((0, self.engine.checkpoint.config.vocab_size))
            )
            rows.append(logits if count == length else mx.pad(logits, [(0, length - count), (0, 0)]))
        return mx.stack(rows)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """mlx-lm next has transformers load only the tokenizer, for which it need not know the model's type."""
    return not record.getMessage().startswith(tuple(f"You are using a model of type `{t}`" for t in GENERATIONS))


class _OpaqueState:
    """A cache's `state` with no array in it. mlx-lm refuses to save one, and quotes it in the error."""

    def __str__(self) -> str:
        return "ds4mlx holds this cache. Use its own `Session.save`, or `ds4mlx serve`, which keeps prompts on disk."


class Sessions:
    """A KV cache as mlx-lm knows one, made of a session for each row of a batch, or None until that row begins."""

    state = _OpaqueState()  # mlx-lm also evaluates it, but a session leaves nothing lazy

    def __init__(self, sessions: Sequence[Session | None]) -> None:
        self.sessions = list(sessions)
        self._unpadded: list[int] | None = None

    def __deepcopy__(self, _: object) -> Sessions:
        return Sessions([session and session.fork() for session in self.sessions])

    @property
    def offset(self) -> int:
        return max((len(session.tokens) for session in self.sessions if session), default=0)

    @property
    def nbytes(self) -> int:
        return sum(session.nbytes for session in self.sessions if session)

    def size(self) -> int:
        return self.offset

    def empty(self) -> bool:
        return not self.offset

    def is_trimmable(self) -> bool:
        return True

    def trim(self, count: int) -> int:
        count = min(count, self.offset)
        for session in filter(None, self.sessions):
            session.rewind(max(0, len(session.tokens) - count))
        return count

    # Batches

    @classmethod
    def merge(cls, caches: Sequence[Sessions]) -> Sessions:
        return cls([session and session.fork() for cache in caches for session in cache.sessions or [None]])

    def extend(self, other: Sessions) -> None:
        self.sessions += other.sessions

    def filter(self, keep: Sequence[int]) -> None:
        self.sessions = [self.sessions[index] for index in keep]

    def extract(self, index: int) -> Sessions:
        return self.merge([Sessions([self.sessions[index]])])

    def prepare(self, *, lengths: Sequence[int], right_padding: Sequence[int]) -> None:
        """Until `finalize`, all but this many more tokens of each row are padding."""
        self._unpadded = list(lengths)

    def finalize(self) -> None:
        self._unpadded = None

    def take(self, index: int, length: int) -> int:
        """How many of a row's next `length` tokens are real."""
        if self._unpadded is not None:
            length = min(length, self._unpadded[index])
            self._unpadded[index] -= length
        return length
