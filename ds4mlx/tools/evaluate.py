"""`evaluate`: how well a model predicts a text, and how far its predictions are from another model's.

Each model reads the text in turn, and leaves its final states in a temporary file. Only then are they turned into
logits, a few rows at a time, by the heads alone. So the comparison covers the whole vocabulary, though the models never
share the memory and no more than a few rows of logits ever exist.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ds4mlx import hub
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.disk import ProgressCallback, require_space
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.engine import machine
from ds4mlx.engine.loading import load
from ds4mlx.errors import InputError, ResourceError
from ds4mlx.files import PathLike
from ds4mlx.metal.errors import to_numpy
from ds4mlx.metal.ops.matvec import linear
from ds4mlx.text.tokenizer import Tokenizer
from ds4mlx.tools.passages import Passage, check_text, final_states, passages

CONTEXT = 2048
_ROWS = 128  # of logits at a time: 66 MB for the release
_ELSEWHERE = "score less of the text with --max-tokens, or set TMPDIR to a folder on another disk"


@dataclass(frozen=True)
class Comparison:
    """How far a model's predictions are from those of a reference model."""

    perplexity: float  # the reference's
    kl: float  # the mean over tokens of KL(reference ‖ model), in nats
    kl_p99: float
    top_token_agreement: float  # the share of positions at which both have the same likeliest token


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`: a model's perplexity on a text, and perhaps its distance from another model."""

    tokens: int
    context: int
    perplexity: float
    perplexity_error: float  # its standard error, if tokens were independent
    against: Comparison | None


def evaluate(
    model: PathLike,
    text: str,
    against: PathLike | None = None,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Evaluation:
    """Score every token of `text`, or its first `max_tokens`, in separate passages of `context` tokens.

    `model` and the reference `against` are folders or Hub ids. `options` are those of `load`, and apply to both,
    but for `mirrors`, which are copies of `model`.
    """
    check_text(text, "text")
    for name, value, least in ("context", context, 2), ("max_tokens", max_tokens, 1):
        if value is not None and not (isinstance(value, Integral) and value >= least):
            raise InputError(f"{name} must be a whole number from {least} up, not {value!r}.")
    with ExitStack() as held, machine.awake():
        refs = [hub.ModelRef(source) for source in (model, against) if source is not None]
        folders = [hub.resolve(ref, progress=progress).folder for ref in refs]
        checkpoints = [held.enter_context(Checkpoint(folder)) for folder in folders]
        context = context or min(CONTEXT, *(checkpoint.config.max_position_embeddings for checkpoint in checkpoints))
        cut = passages(_common_tokenizer(checkpoints), text, context, max_tokens)
        targets = np.concatenate([passage.ids for passage in cut])
        needed = sum(4 * checkpoint.config.hidden_size * len(targets) for checkpoint in checkpoints)
        require_space(Path(tempfile.gettempdir()), needed, "The evaluation", _ELSEWHERE)
        readings = [held.enter_context(closing(_Reading(checkpoint))) for checkpoint in checkpoints]
        for reading, stage in zip(readings, ("Scoring", "Scoring the reference"), strict=False):
            reading.take(cut, stage, progress, context=context, **options)
            options.pop("mirrors", None)
        loss, *compared = _measure(readings, targets)
    perplexity = _perplexity(loss)
    error = perplexity * float(loss.std()) / math.sqrt(len(loss))
    return Evaluation(len(targets), context, perplexity, error, _comparison(*compared) if compared else None)


class _Reading:
    """One model's final states, in a file that has no name and so cannot outlive the process."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def take(self, cut: Sequence[Passage], stage: str, progress: ProgressCallback | None, **options: Any) -> None:
        with load(self._checkpoint.folder, progress=progress, **options) as engine:
            for states in final_states(engine, cut, stage, progress):
                try:
                    self._file.write(to_numpy(states.astype(mx.float32)).data)
                    self._file.flush()
                except OSError as error:
                    where = tempfile.gettempdir()
                    raise ResourceError(
                        f"Cannot write to {where}: {error.strerror}. Make room, or {_ELSEWHERE}."
                    ) from error

    def log_probabilities(self) -> Iterator[mx.array]:
        """float32 [rows, vocab], for a few tokens at a time."""
        head = Weights(self._checkpoint).matrix("head")
        self._file.seek(0)
        while data := self._file.read(_ROWS * 4 * head.shape[1]):
            logits = linear(mx.array(np.frombuffer(data, np.float32).reshape(-1, head.shape[1])), head, mx.float32)
            yield logits - mx.logsumexp(logits, -1, keepdims=True)

    def close(self) -> None:
        self._file.close()


def _common_tokenizer(checkpoints: Sequence[Checkpoint]) -> Tokenizer:
    first, *others = (Tokenizer(checkpoint.folder, checkpoint.config) for checkpoint in checkpoints)
    if any((other.size, other.spellings) != (first.size, first.spellings) for other in others):
        raise InputError(
            f"{checkpoints[0].folder} and {checkpoints[1].folder} have different vocabularies, so their predictions "
            "cannot be compared. Compare a conversion with its source, or evaluate each model alone."
        )
    return first


def _measure(readings: Sequence[_Reading], targets: np.ndarray) -> np.ndarray:
    """For each token: each model's loss and, if there are two, their divergence and whether they agree."""
    blocks = []
    for index, models in enumerate(zip(*(reading.log_probabilities() for reading in readings), strict=True)):
        wanted = mx.array(targets[index * _ROWS : (index + 1) * _ROWS, None])
        measures = [-mx.take_along_axis(model, wanted, -1).squeeze(-1) for model in models]
        if len(models) == 2:
            ours, theirs = models
            measures += [(mx.exp(theirs) * (theirs - ours)).sum(-1), ours.argmax(-1) == theirs.argmax(-1)]
        blocks.append(to_numpy(mx.stack(measures)))
    return np.concatenate(blocks, axis=1, dtype=np.float64)


def _comparison(loss: np.ndarray, divergence: np.ndarray, agreement: np.ndarray) -> Comparison:
    divergence = np.maximum(divergence, 0)  # below it only by rounding
    return Comparison(
        _perplexity(loss), float(divergence.mean()), float(np.quantile(divergence, 0.99)), float(agreement.mean())
    )


def _perplexity(loss: np.ndarray) -> float:
    return float(np.exp(loss.mean()))
