"""From a folder or a Hub id to an engine."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ds4mlx import hub
from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.disk import Meter, ProgressCallback
from ds4mlx.checkpoint.integrity import require_intact
from ds4mlx.checkpoint.synthetic import RandomWeights
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.engine import machine
from ds4mlx.engine.distributed.executor import DistributedExecutor
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.distributed.image_encoder import DistributedImageEncoder
from ds4mlx.engine.distributed.planning import agree_on_vision, common_plan
from ds4mlx.engine.distributed.sharding import ShardedWeights, tensor_parallel
from ds4mlx.engine.distributed.thread import DistributedEngineThread
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.executor import Executor
from ds4mlx.engine.image_encoder import ImageEncoder
from ds4mlx.engine.memory.budget import Budget, parse_size
from ds4mlx.engine.memory.claims import claiming
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import LAYERWISE_TOKENS, Plan, advice, least_slots, make_plan
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.engine.scheduler import Limits, Scheduler
from ds4mlx.engine.store.disk_prefix_cache import DiskPrefixCache
from ds4mlx.engine.store.prefix_cache import PrefixCache
from ds4mlx.engine.store.session_file import SessionFiles
from ds4mlx.engine.thread import EngineThread
from ds4mlx.engine.warmup import warm_up
from ds4mlx.errors import ResourceError
from ds4mlx.files import PathLike
from ds4mlx.folders import cache_folder
from ds4mlx.layers.context import BuildContext
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.errors import translate_gpu_errors
from ds4mlx.models.vision import VisionModel
from ds4mlx.offload.experts import StreamedExperts
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.manager import ExpertCacheManager
from ds4mlx.offload.mirrors import open_mirrors
from ds4mlx.options import LoadOptions
from ds4mlx.text.prompt import InputProcessor
from ds4mlx.text.tokenizer import Tokenizer, token_classes
from ds4mlx.text.tool_call_cache import ToolCallCache


def load(
    source: PathLike | None = None,
    *,
    revision: str | None = None,
    download_dir: PathLike | None = None,
    group: Any = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Engine:
    """Open a model. The engine is a context manager; closing it frees the weights.

    Args:
        source: A folder, a short name such as "v4.1", a Hub id or URL, or None for the bundled demo.
        revision: Of a Hub id.
        download_dir: Where a Hub model goes, if not to the usual place.
        group: An `mx.distributed` group to shard over. Every rank must then make the same calls.
        progress: Called with a stage's name, its bytes done and its bytes in all.
        options: The fields of `LoadOptions`.
    """
    machine.configure_mlx()
    ref = hub.ModelRef("demo" if source is None else source, revision, download_dir)
    ranks = None if group is None else Ranks(group)
    return ModelLoader(LoadOptions.of(options), progress, ranks, spmd=True).load(ref)


def load_random(config: Config, options: LoadOptions, progress: ProgressCallback | None = None) -> Engine:
    """An engine with random weights of this config's sizes and the demo's tokenizer, for timing without a model."""
    return ModelLoader(options, progress).load_random(config)


class ModelLoader:
    """The stages of one `load`. Whatever they open goes on `_resources`, so a failure at any stage releases it all.

    With `spmd`, every rank runs the same program and calls its own engine. Otherwise only rank 0 does.
    """

    def __init__(
        self,
        options: LoadOptions,
        progress: ProgressCallback | None = None,
        ranks: Ranks | None = None,
        spmd: bool = False,
    ) -> None:
        machine.configure_mlx()
        machine.check_macos()
        machine.raise_file_limit()
        self._options = options
        self._progress = progress
        self._ranks = ranks if ranks and ranks.size > 1 else None
        self._spmd = spmd
        self._all_or_none = self._ranks.all_or_none if self._ranks else nullcontext
        self._budget = Budget.here(options.memory)
        self._cache_bytes = parse_size(options.cache_size, allow_zero=True)
        self._resources = ExitStack()

    def load(self, ref: hub.ModelRef) -> Engine:
        with translate_gpu_errors(), self._resources, machine.awake():
            with self._all_or_none():
                model = hub.resolve(ref, confirm=self._require_fit, progress=self._progress)
                checkpoint = self._resources.enter_context(Checkpoint(model.folder))
                require_intact(checkpoint.files, self._progress)
            if self._ranks:
                agree_on_vision(self._ranks, checkpoint)
            with self._all_or_none():
                tokenizer = Tokenizer(model.folder, checkpoint.config)
            plan = self._make_plan(model.name, checkpoint)
            with self._all_or_none():
                runner, expert_caches = self._read_weights(checkpoint, plan, tokenizer)
            engine = self._assemble(model.name, checkpoint, plan, tokenizer, runner, expert_caches)
            self._resources.callback(engine.close)
            self._warm_up(engine, runner, expert_caches)
            self._resources.pop_all()
        return engine

    def load_random(self, config: Config) -> Engine:
        options = self._options
        plan = make_plan(Footprint.of_released(config), self._budget, **self._plan_options)
        if plan.slots:
            raise ResourceError(f"The random weights do not fit in {self._budget.description}.")
        with translate_gpu_errors(), self._resources:
            demo = self._resources.enter_context(Checkpoint(hub.resolve(hub.ModelRef("demo")).folder))
            if options.wire:
                self._resources.enter_context(machine.wired())
            ops = Ops(options.kernels, options.exact)
            classes = np.arange(config.vocab_size) % config.engram.compressed_vocab_size if config.engram else None
            ctx = BuildContext(config, RandomWeights(config), ops, getattr(mx, options.dtype))
            runner = ModelRunner(ctx, classes, chunk=plan.prefill_chunk)
            machine.freeze_wired()
            name = f"random weights, {len(config.layers)} layers"
            engine = self._assemble(name, demo, plan, Tokenizer(demo.folder, config), runner)
            self._resources.callback(engine.close)
            self._warm_up(engine, runner, None)
            self._resources.pop_all()
        return engine

    def _assemble(
        self,
        name: str,
        checkpoint: Checkpoint,
        plan: Plan,
        tokenizer: Tokenizer,
        runner: ModelRunner,
        expert_caches: ExpertCacheManager | None = None,
    ) -> Engine:
        """An engine around a runner that has its weights. It takes over whatever has been opened so far."""
        options = self._options
        ranks = self._ranks
        files = SessionFiles(
            checkpoint, options.dtype, runner.model.ops, tokenizer, runner.new_cache(1), ranks=plan.footprint.ranks
        )
        disk = None
        tool_calls = ToolCallCache()
        if options.cache_dir and self._cache_bytes and not (ranks and ranks.rank):
            disk = DiskPrefixCache(options.cache_dir, self._cache_bytes, files)
            tool_calls = ToolCallCache(options.cache_dir / f"calls-{files.vocabulary}")
        prefix_cache = PrefixCache(plan.items["prefixes"], disk, runner.image_encoder)
        if ranks and not ranks.rank:
            executor: Executor = DistributedExecutor(runner, plan.context, prefix_cache, expert_caches, ranks)
        else:
            executor = Executor(runner, plan.context, prefix_cache, expert_caches)
        sequences = options.max_sequences or _default_sequences(plan)
        limits = Limits(sequences, plan.items["cache"] + plan.items["prefixes"], plan.footprint.state)
        if ranks and self._spmd:  # between two calls, the other ranks do not follow
            scheduler = Scheduler(executor, limits._replace(sequences=1, idle_prefills=0))
            thread: EngineThread = DistributedEngineThread(scheduler, ranks)
        else:
            thread = EngineThread(Scheduler(executor, limits))
        inputs = InputProcessor(tokenizer, plan.context, tool_calls)
        return Engine(name, checkpoint, plan, inputs, thread, files, self._resources.pop_all())

    def _make_plan(self, name: str, checkpoint: Checkpoint) -> Plan:
        """Decide what stays in memory, beside any other ds4mlx, and say if the user could do better."""
        budget = self._budget
        with self._all_or_none():
            plan = self._resources.enter_context(claiming(name, budget, partial(self._planned, checkpoint)))
        is_crowded = plan.budget != budget
        if self._ranks:
            plan = common_plan(self._ranks, checkpoint, plan, self._options.exact, **self._plan_options)
        chose_to_stream = plan.slots and self._options.memory is not None and not budget.asked
        if not is_crowded and not chose_to_stream and (notice := advice(plan, self._options.context is not None)):
            logging.getLogger("ds4mlx").warning(notice)
        return plan

    @property
    def _plan_options(self) -> dict[str, Any]:
        names = ("context", "expert_slots", "prefill_chunk", "kernels", "dtype")
        return {name: getattr(self._options, name) for name in names}

    def _planned(self, catalog: Catalog, budget: Budget) -> Plan:
        return make_plan(Footprint.of(catalog, self._ranks.size if self._ranks else 1), budget, **self._plan_options)

    def _require_fit(self, download: hub.Download) -> hub.Download:
        self._planned(download.check(), self._budget)
        return download

    def _read_weights(
        self, checkpoint: Checkpoint, plan: Plan, tokenizer: Tokenizer
    ) -> tuple[ModelRunner, ExpertCacheManager | None]:
        options = self._options
        ranks = self._ranks
        mirrors = open_mirrors(checkpoint, list(options.mirrors), self._progress)
        if options.wire:
            self._resources.enter_context(machine.wired())
        if 2 * plan.total > plan.budget.bytes:
            self._resources.enter_context(
                machine.limited(plan.budget.bytes - plan.items["runtime"], plan.items["scratch"])
            )
        nbytes = plan.items["dense"] + plan.items["drafter"] + (0 if plan.slots else plan.items["experts"])
        meter = Meter("Loading", nbytes, self._progress)
        config = replace(checkpoint.config, draft=None) if plan.drafter == "dropped" else checkpoint.config
        weights = Weights(checkpoint, meter.advance)
        if ranks:
            weights = ShardedWeights(checkpoint, meter.advance, ranks)
            config = weights.narrowed(config)
        expert_caches = None
        if plan.slots:
            loader = self._resources.enter_context(closing(ExpertLoader(mirrors, options.page_cache)))
            expert_caches = self._expert_caches(checkpoint, plan, weights, loader)
        ctx = BuildContext(
            config,
            weights,
            Ops(options.kernels, options.exact, ranks.gather if ranks else None),
            getattr(mx, options.dtype),
            tensor_parallel=tensor_parallel(config, ranks) if ranks else None,
            streamed_experts=partial(StreamedExperts, expert_caches) if expert_caches else None,
        )
        classes = token_classes(tokenizer) if config.engram else None
        encoder = self._image_encoder(checkpoint, plan, ctx) if config.vision else None
        runner = ModelRunner(ctx, classes, LAYERWISE_TOKENS if expert_caches else 0, plan.prefill_chunk, encoder)
        machine.freeze_wired()
        meter.finish()
        return runner, expert_caches

    def _expert_caches(
        self, checkpoint: Checkpoint, plan: Plan, weights: Weights, loader: ExpertLoader
    ) -> ExpertCacheManager:
        layers = {
            name: [layer[expert] for expert in weights.held(len(layer))]
            for name, layer in checkpoint.experts.items()
            if plan.drafter != "dropped" or not name.startswith("mtp.")
        }
        share = f"-{self._ranks.rank}-of-{self._ranks.size}" if self._ranks else ""
        record = cache_folder() / "experts" / f"{checkpoint.identity}{share}.json"
        least = least_slots(plan.footprint)
        manager = ExpertCacheManager(layers, plan.prefill_slots, least, record, loader, plan.spare)
        return self._resources.enter_context(closing(manager))

    def _image_encoder(self, checkpoint: Checkpoint, plan: Plan, ctx: BuildContext) -> ImageEncoder:
        """An encoder that reads no weight before the first image. Its cache gets a quarter of the prefixes' room."""
        model = VisionModel(BuildContext(checkpoint.config, Weights(checkpoint), ctx.ops, ctx.dtype), plan.keeps_tower)
        budget = plan.items["prefixes"] // 4
        if self._ranks:
            return DistributedImageEncoder(model, budget, checkpoint.threads, self._ranks)
        return ImageEncoder(model, budget, checkpoint.threads)

    def _warm_up(self, engine: Engine, runner: ModelRunner, expert_caches: ExpertCacheManager | None) -> None:
        """Prepare the kernels, and fill the expert cache."""
        if self._budget.gpu and self._options.kernels != "metal":

            def run(job: Any) -> Any:
                return engine.apply(lambda _: job())

            nbytes = engine.plan.items["dense"]
            warm_up(runner, runner.model.ops, expert_caches, self._ranks, self._progress, nbytes, run)
        with self._all_or_none():
            if expert_caches:
                expert_caches.warm(self._progress, remember=self._options.remember_experts)


def _default_sequences(plan: Plan) -> int:
    """As many as a step has rows, unless the expert cache cannot hold all of their experts of one layer at once."""
    if not plan.slots:
        return MAX_DECODE_TOKENS
    return min(MAX_DECODE_TOKENS, plan.prefill_slots // least_slots(plan.footprint))
