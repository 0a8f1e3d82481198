"""How many bytes each part of a model takes, from its headers and its config alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import mlx.core as mx

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.schema import Entry, schema, vision_schema
from ds4mlx.checkpoint.stored import StoredMatrix, form_bytes
from ds4mlx.checkpoint.synthetic import PlaceholderWeights
from ds4mlx.config import Config
from ds4mlx.dspark.drafter import head_copy
from ds4mlx.engine.distributed.sharding import check_divides, is_divided
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.engine.sequence import SNAPSHOT_BYTES
from ds4mlx.layers.context import BuildContext
from ds4mlx.metal.dispatch import Ops
from ds4mlx.quant import packed_scales
from ds4mlx.quant.matrix import Form

# Measured: Python and its libraries; the tokenizer, for each token; the catalog, for each routed expert.
_PYTHON = 90_000_000
_PER_TOKEN = 1500
_PER_EXPERT = 5000

_BYTES_A_WEIGHT = {"BF16": 2, "F32": 4, "I64": 8, "FP8": 33 / 32, "FP4": 17 / 32}


@dataclass(frozen=True)
class Stack:
    """The sizes in bytes of the backbone's weights, or of the drafter's."""

    dense: int = 0
    experts: int = 0
    count: int = 0  # of routed experts
    largest: int = 0  # of one expert's arrays

    @property
    def total(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True)
class Footprint:
    """The sizes of a model's parts in bytes, as one rank holds them."""

    config: Config
    backbone: Stack
    drafter: Stack
    embedding: int  # part of the backbone's dense weights; with streamed experts it stays on disk
    tables: int  # Engram's, which stay on disk
    files: int
    ranks: int
    per_token: float  # of the cache
    snapshot: int
    scale_exceptions: int = 0  # of packed scales, which are in memory even if the experts are not

    @classmethod
    def of(
        cls, catalog: Catalog, ranks: int = 1, form: Callable[[Entry, StoredMatrix], Form] = lambda _, m: m.form
    ) -> Footprint:
        """`form` says what each matrix is to be stored as, for a conversion that has yet to be made."""
        config = catalog.config
        schema = catalog.schema
        check_divides(config, ranks)
        sizes = {name: form_bytes(form(schema[name], matrix)) for name, matrix in catalog.matrices.items()}
        sizes |= {name: tensor.nbytes for name, tensor in catalog.arrays.items()}

        def stack(drafter: bool) -> Stack:
            mine = [name for name in schema if name.startswith("mtp.") == drafter]
            dense = sum(sizes.get(name, 0) // (ranks if is_divided(name, config, ranks) else 1) for name in mine)
            if drafter and mine and (copy := head_copy(form(schema["head"], catalog.matrices["head"]))):
                dense += form_bytes(copy)
            layers = [
                (len(layer) // ranks, [form_bytes(form(schema[name], matrix)) for matrix in layer[0]])
                for name in mine
                if (layer := catalog.experts.get(name))
            ]
            largest = max((max(each) for _, each in layers), default=0)
            return Stack(dense, sum(n * sum(each) for n, each in layers), sum(n for n, _ in layers), largest)

        tables = sum(form_bytes(form(schema[name], table)) for name, table in catalog.tables.items())
        exceptions = sum(
            _exception_bytes(matrix, form(schema[name], matrix), len(layer))
            for name, layer in catalog.experts.items()
            for matrix in layer[0]
        )
        files = catalog.file_bytes
        return cls(config, stack(False), stack(True), sizes["embed"], tables, files, ranks, *_state(config), exceptions)

    @classmethod
    def of_released(cls, config: Config) -> Footprint:
        """The sizes that a model with this config and no files would have, in the release's formats."""
        entries = [entry for entry in schema(config).values() if entry.kind != "rows"]
        sizes = {entry.name: int(math.prod(entry.shape) * _BYTES_A_WEIGHT[entry.released]) for entry in entries}

        def stack(drafter: bool) -> Stack:
            mine = [entry for entry in entries if entry.name.startswith("mtp.") == drafter]
            experts = [entry for entry in mine if entry.kind == "experts"]
            routed = sum(sizes[entry.name] for entry in experts)
            count = sum(entry.shape[0] for entry in experts)
            return Stack(sum(sizes[entry.name] for entry in mine) - routed, routed, count, routed // max(3 * count, 1))

        return cls(config, stack(False), stack(True), sizes["embed"], 0, 0, 1, *_state(config))

    @property
    def runtime(self) -> int:
        catalog = _PER_EXPERT * self.backbone.count * self.ranks
        return _PYTHON + _PER_TOKEN * self.config.vocab_size + catalog + self.scale_exceptions

    @property
    def tower(self) -> int:
        """The vision tower and its aligner, in bfloat16."""
        return _tower(self.config)

    def cache(self, context: int) -> int:
        """One session at its longest, with its snapshots: about one for every hundred tokens of a chat, at most."""
        return self.state(context, 2 + context // 100)

    def state(self, tokens: int, snapshots: int) -> int:
        """A KV cache with room for this many tokens, and this many snapshots or as many as are kept."""
        return int(self.per_token * tokens) + self.snapshot + min(SNAPSHOT_BYTES, self.snapshot * snapshots)


def _exception_bytes(stored: StoredMatrix, form: Form, experts: int) -> int:
    """The table of one projection of a layer, if its scales are packed. It is an estimate if they have yet to be."""
    if not form.packed:
        return 0
    if stored.exceptions:
        return stored.exceptions.nbytes
    return packed_scales.BLOCK * packed_scales.expected_exceptions(experts * form.rows * form.blocks)


@cache
def _tower(config: Config) -> int:
    return sum(2 * math.prod(entry.shape) for entry in vision_schema(config).values() if entry.released == "BF16")


@cache
def _state(config: Config) -> tuple[float, int]:
    """The cache's bytes for each token, and those of a snapshot, as the layers themselves lay them out."""
    config = dataclasses.replace(config, engram=None)
    empty = ModelRunner(BuildContext(config, PlaceholderWeights(config), Ops("ops"), mx.bfloat16), None).new_cache(1)
    return sum(table.format.nbytes / table.ratio for table in empty.tables), empty.snapshot().nbytes
