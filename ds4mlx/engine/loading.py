"""From a folder or a Hub id to an engine."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx

from ds4mlx.checkpoint import hub
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.disk import Meter
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.config import Config
from ds4mlx.engine import machine
from ds4mlx.engine.engine import DEMO_NAME, Engine
from ds4mlx.engine.runner import Runner
from ds4mlx.errors import InputError
from ds4mlx.layers.linear import Parts
from ds4mlx.metal.ops import Kernels, Ops
from ds4mlx.text.classes import token_classes
from ds4mlx.text.tokenizer import Tokenizer

PathLike = str | os.PathLike[str]
DEMO = Path(__file__).parent.parent / "demo"


def load(
    source: PathLike | None = None,
    *,
    revision: str | None = None,
    dtype: Literal["bfloat16", "float32"] = "bfloat16",
    kernels: Kernels = "auto",
    exact: bool = True,
    memory: int | str | None = None,
    context: int | None = None,
    expert_slots: int | None = None,
    group: Any = None,
    cache_dir: PathLike | None = None,
    download_dir: PathLike | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Engine:
    """Open a model. The engine is a context manager; closing it frees the weights.

    Args:
        source: A folder, a Hub id, or None for the bundled demo.
        revision: Of a Hub id.
        dtype: Of activations. Weights stay as they are stored.
        kernels: "auto" for the Metal kernels that pass their self-check, tuned; "metal" for all, unchecked and
            untuned; "ops" for none.
        exact: False lets tuning pick faster ops with which drafting may change tokens.
        memory: A budget, in bytes or as "96GB" or "96GiB". By default, what the machine can give.
        context: The longest sequence to plan for.
        expert_slots: Stream experts through a pool of this many. By default the plan decides.
        group: An `mx.distributed` group to shard over.
        cache_dir: Keep prompt prefixes on disk here. By default nothing that a caller sends is written.
        download_dir: Where a Hub model goes, if not to the Hub's own cache.
        progress: Called with a stage's name, its bytes done and its bytes in all.
    """
    machine.configure_mlx()
    _check_choice("dtype", dtype, "bfloat16", "float32")
    _check_choice("kernels", kernels, "auto", "metal", "ops")
    with ExitStack() as held, machine.awake():
        folder = DEMO if source is None else hub.resolve(source, revision, download_dir, progress)
        checkpoint = held.enter_context(Checkpoint(folder))
        config = checkpoint.config
        context = _context(context, config)
        tokenizer = Tokenizer(folder, config)
        held.enter_context(machine.wired())
        total = sum(tensor.nbytes for tensor in checkpoint.arrays.values())
        total += sum(matrix.file_bytes for matrix in checkpoint.matrices.values())
        total += sum(expert.nbytes for layer in checkpoint.experts.values() for expert in layer)
        weights = Weights(checkpoint, Meter("Loading", total, progress).advance)
        parts = Parts(config, weights, Ops(kernels, exact), getattr(mx, dtype))
        runner = Runner(parts, token_classes(tokenizer) if config.engram else None)
        name = DEMO_NAME if source is None else Path(source).absolute().name
        return Engine(name, checkpoint, tokenizer, runner, context, held.pop_all())


def _check_choice(name: str, value: object, *choices: str) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _context(context: int | None, config: Config) -> int:
    longest = config.max_position_embeddings
    if context is not None and not (isinstance(context, Integral) and 2 <= context <= longest):
        raise InputError(f"context must be a whole number from 2 to this model's {longest:,}, not {context!r}.")
    return int(context or longest)
