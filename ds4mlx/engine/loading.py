"""From a folder or a Hub id to an engine."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx

from ds4mlx import hub
from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.disk import Meter, ProgressCallback
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.engine import machine
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.distributed.image_encoder import DistributedImageEncoder
from ds4mlx.engine.distributed.planning import agree_on_vision, common_plan
from ds4mlx.engine.distributed.sharding import ShardedWeights, tensor_parallel
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.image_encoder import ImageEncoder
from ds4mlx.engine.memory.budget import Budget, parse_size
from ds4mlx.engine.memory.claims import claiming
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import LAYERWISE_TOKENS, Plan, advice, least_slots, make_plan
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.engine.state.disk_prefix_cache import DISK_BYTES, DiskPrefixCache
from ds4mlx.engine.warmup import warm_up
from ds4mlx.errors import InputError
from ds4mlx.files import PathLike, as_path
from ds4mlx.folders import cache_folder
from ds4mlx.layers.context import BuildContext
from ds4mlx.metal.dispatch import Kernels, Ops
from ds4mlx.metal.errors import explaining
from ds4mlx.models.vision import VisionModel
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.manager import ExpertCacheManager
from ds4mlx.offload.mirrors import open_mirrors
from ds4mlx.text.engram_vocab import token_classes
from ds4mlx.text.tokenizer import Tokenizer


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
    prefill_chunk: int | None = None,
    max_sequences: int | None = None,
    group: Any = None,
    cache_dir: PathLike | None = None,
    cache_size: int | str = DISK_BYTES,
    page_cache: bool = True,
    mirrors: PathLike | Iterable[PathLike] = (),
    remember_experts: bool = True,
    download_dir: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Engine:
    """Open a model. The engine is a context manager; closing it frees the weights.

    Args:
        source: A folder, a short name such as "v4.1", a Hub id or URL, or None for the bundled demo.
        revision: Of a Hub id.
        dtype: Of activations. Weights stay as they are stored.
        kernels: "auto" for the Metal kernels that pass their self-check, tuned; "metal" for all, unchecked and
            untuned; "ops" for none.
        exact: False lets tuning pick faster ops with which drafting may change tokens.
        memory: A budget, in bytes or as "96GB" or "96GiB". By default, what the machine can give.
        context: The longest sequence to plan for.
        expert_slots: Stream experts through an expert cache of this many. By default the plan decides.
        prefill_chunk: The tokens of a prompt that go through a layer at once. By default the plan decides.
        max_sequences: How many replies may run at once, from 1 to 8. By default 8, or what the expert cache serves.
        group: An `mx.distributed` group to shard over.
        cache_dir: Keep prompt prefixes on disk here. By default nothing that a caller sends is written.
        cache_size: The most that `cache_dir` may hold. With 0 it is not used.
        page_cache: False reads streamed experts past the system's file cache.
        mirrors: Other copies of the model's folder, on other disks, that share the reads of streamed experts.
        remember_experts: False leaves no record of which streamed experts were used, for the next warm start.
        download_dir: Where a Hub model goes, if not to the Hub's own cache.
        progress: Called with a stage's name, its bytes done and its bytes in all.
    """
    machine.configure_mlx()
    machine.check_macos()
    machine.raise_file_limit()
    _check_choice("dtype", dtype, "bfloat16", "float32")
    _check_choice("kernels", kernels, "auto", "metal", "ops")
    _check_sequences(max_sequences)
    budget = Budget.here(memory)
    plan_options: dict[str, Any] = {
        "context": context,
        "expert_slots": expert_slots,
        "prefill_chunk": prefill_chunk,
        "kernels": kernels,
        "dtype": dtype,
    }
    cache_bytes = parse_size(cache_size, allow_zero=True)
    prefix_folder = None if cache_dir is None else as_path(cache_dir).absolute()
    mirror_folders = _paths(mirrors)
    with explaining(), ExitStack() as held, machine.awake():
        loader = _Loader(held, group, budget, plan_options, progress)
        loader.open(hub.DEMO if source is None else source, revision, download_dir)
        loader.make_plan(exact, mirror_folders, memory_was_given=memory is not None)
        engine = loader.build(kernels, exact, getattr(mx, dtype), page_cache, max_sequences)
        loader.warm_up(engine, remember_experts)
        held.pop_all()
    if prefix_folder and cache_bytes and not (engine.ranks and engine.ranks.rank):
        engine.prefix_cache.disk = DiskPrefixCache(prefix_folder, cache_bytes, engine.files)
        engine.tokenizer.tool_call_cache.folder = prefix_folder / f"calls-{engine.files.identity_v1}"
    return engine


class _Loader:
    """The stages of `load`, in order. Whatever they open goes on `held`, so a failure at any stage releases it all."""

    def __init__(
        self,
        held: ExitStack,
        group: Any,
        budget: Budget,
        plan_options: dict[str, Any],
        progress: ProgressCallback | None,
    ) -> None:
        ranks = None if group is None else held.enter_context(closing(Ranks(group)))
        self._ranks = ranks if ranks and ranks.size > 1 else None
        self._alone = self._ranks.each if self._ranks else nullcontext  # for work that may fail on only one rank
        self._held = held
        self._budget = budget
        self._plan_options = plan_options
        self._progress = progress

    def open(self, source: PathLike, revision: str | None, download_dir: PathLike | None) -> None:
        """Find or download the model, and read its headers and its tokenizer."""
        with self._alone():
            ref = hub.ModelRef(source, revision, download_dir)
            self._model = hub.resolve(ref, confirm=self._require_fit, progress=self._progress)
            self._checkpoint = self._held.enter_context(Checkpoint(self._model.folder))
        if self._ranks:
            agree_on_vision(self._ranks, self._checkpoint)
        with self._alone():
            self._tokenizer = Tokenizer(self._model.folder, self._checkpoint.config)

    def make_plan(self, exact: bool, mirror_folders: list[Path], memory_was_given: bool) -> None:
        """Decide what stays in memory, beside any other ds4mlx, and say if the user could do better."""
        budget = self._budget
        with self._alone():
            planned = partial(self._planned, self._checkpoint)
            plan = self._held.enter_context(claiming(self._model.name, budget, planned))
            self._mirrors = open_mirrors(self._checkpoint, mirror_folders)
        is_crowded = plan.budget != budget
        if self._ranks:
            plan = common_plan(self._ranks, self._checkpoint, plan, exact, **self._plan_options)
        wants_advice = not is_crowded and (budget.asked or not plan.slots or not memory_was_given)
        if wants_advice and (notice := advice(plan, self._plan_options["context"] is not None)):
            logging.getLogger("ds4mlx").warning(notice)
        self._plan = plan

    def build(
        self, kernels: Kernels, exact: bool, dtype: mx.Dtype, page_cache: bool, max_sequences: int | None
    ) -> Engine:
        """Read the weights. The engine takes over what is held so far, and is then held itself."""
        held = self._held
        plan = self._plan
        ranks = self._ranks
        with self._alone():
            held.enter_context(machine.wired())
            if 2 * plan.total > plan.budget.bytes:
                held.enter_context(machine.limited(plan.budget.bytes - plan.items["runtime"], plan.items["scratch"]))
            ops = Ops(kernels, exact, ranks.gather if ranks else None)
            runner, expert_caches = self._runner(ops, dtype, page_cache)
        name = self._model.name
        sequences = int(max_sequences or _default_sequences(plan))
        engine = Engine(
            name, self._checkpoint, self._tokenizer, runner, plan, held.pop_all(), expert_caches, ranks, sequences
        )
        held.callback(engine.close)
        return engine

    def warm_up(self, engine: Engine, remember_experts: bool) -> None:
        """Prepare the kernels, and fill the expert cache."""
        ops = engine.runner.model.ops
        if self._budget.gpu and self._plan_options["kernels"] != "metal":
            nbytes = self._plan.items["dense"]
            warm_up(engine.runner, ops, engine.expert_caches, self._ranks, self._progress, nbytes, engine.thread.call)
        with self._alone():
            if engine.expert_caches:
                engine.expert_caches.warm(self._progress, remember=remember_experts)

    def _require_fit(self, download: hub.Download) -> hub.Download:
        self._planned(download.check(), self._budget)
        return download

    def _planned(self, catalog: Catalog, budget: Budget) -> Plan:
        return make_plan(Footprint.of(catalog, self._ranks.size if self._ranks else 1), budget, **self._plan_options)

    def _runner(self, ops: Ops, dtype: mx.Dtype, page_cache: bool) -> tuple[ModelRunner, ExpertCacheManager | None]:
        checkpoint = self._checkpoint
        plan = self._plan
        ranks = self._ranks
        config = checkpoint.config
        nbytes = plan.items["dense"] + plan.items["drafter"] + (0 if plan.slots else plan.items["experts"])
        meter = Meter("Loading", nbytes, self._progress)
        weights = Weights(checkpoint, meter.advance)
        if plan.drafter == "dropped":
            config = replace(config, draft=None)
        if ranks:
            weights = ShardedWeights(checkpoint, meter.advance, ranks)
            config = weights.narrowed(config)
        expert_caches = self._expert_caches(weights, page_cache) if plan.slots else None
        ctx = BuildContext(
            config,
            weights,
            ops,
            dtype,
            tensor_parallel=tensor_parallel(config, ranks) if ranks else None,
            streamed_experts=expert_caches.streamed_experts if expert_caches else None,
        )
        classes = token_classes(self._tokenizer) if config.engram else None
        encoder = _image_encoder(checkpoint, plan, ops, dtype, ranks) if config.vision else None
        runner = ModelRunner(ctx, classes, LAYERWISE_TOKENS if expert_caches else 0, plan.prefill_chunk, encoder)
        meter.finish()
        return runner, expert_caches

    def _expert_caches(self, weights: Weights, page_cache: bool) -> ExpertCacheManager:
        plan = self._plan
        loader = self._held.enter_context(closing(ExpertLoader(self._mirrors, page_cache)))
        layers = {
            name: [layer[expert] for expert in weights.held(len(layer))]
            for name, layer in self._checkpoint.experts.items()
            if plan.drafter != "dropped" or not name.startswith("mtp.")
        }
        share = f"-{self._ranks.rank}-of-{self._ranks.size}" if self._ranks else ""
        record = cache_folder() / "experts" / f"{self._checkpoint.identity_v1}{share}.json"
        manager = ExpertCacheManager(layers, plan.slots, least_slots(plan.footprint), record, loader)
        return self._held.enter_context(closing(manager))


def _image_encoder(checkpoint: Checkpoint, plan: Plan, ops: Ops, dtype: mx.Dtype, ranks: Ranks | None) -> ImageEncoder:
    """It reads no weight before the first image. Its cache may take a quarter of the prefix cache's budget."""
    model = VisionModel(BuildContext(checkpoint.config, Weights(checkpoint), ops, dtype), plan.keeps_tower)
    budget = plan.items["prefixes"] // 4
    if ranks:
        return DistributedImageEncoder(model, budget, checkpoint.threads, ranks)
    return ImageEncoder(model, budget, checkpoint.threads)


def _paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """One path or several, as a list."""
    if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable):
        return [as_path(paths)]
    return [as_path(path) for path in paths]


def _default_sequences(plan: Plan) -> int:
    """As many as a step has rows, unless the expert cache cannot hold all of their experts of one layer at once."""
    return min(MAX_DECODE_TOKENS, plan.slots // least_slots(plan.footprint)) if plan.slots else MAX_DECODE_TOKENS


def _check_sequences(count: object) -> None:
    valid = isinstance(count, Integral) and not isinstance(count, bool) and 1 <= int(count) <= MAX_DECODE_TOKENS
    if count is not None and not valid:
        raise InputError(f"max_sequences must be a whole number from 1 to {MAX_DECODE_TOKENS}, not {count!r}.")


def _check_choice(name: str, value: object, *choices: str) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
