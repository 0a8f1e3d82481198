"""ds4mlx, mlx-lm and mlx-vlm on one checkpoint, behind one interface. Long contexts are made-up caches."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn

import ds4mlx
from ds4mlx.engine.runner import Segment
from tests.support.costs.graphs import one_node
from tests.support.costs.traced import cache_at


class Ours:
    name = "ds4mlx"

    def __init__(self, folder: Path, traced: bool) -> None:
        self._traced = traced
        self.engine = ds4mlx.load(folder, kernels="metal" if traced else "auto")

    def fill(self, length: int) -> None:
        self.cache = cache_at(self.engine._executor.runner, length)
        if self._traced:  # these copies would keep a real step from writing in place
            self._start = self.cache.snapshot(), [copy.copy(table.data) for table in self.cache.tables]

    def forget(self) -> None:
        """Drop the steps that were only traced, as evaluating them would have, but keep their length."""
        snapshot, tables = self._start
        self.cache.restore(snapshot)
        self.cache.set_length(len(self.cache.tokens))
        for table, data in zip(self.cache.tables, tables, strict=True):
            table.data = copy.copy(data)

    def step(self, rows: int) -> Any:
        """The lazy logits, and all that the step has written."""
        ids = [5] * rows
        logits = self.engine._executor.runner.step([Segment(self.cache, ids)])
        self.cache.tokens += ids
        self.cache.set_length(len(self.cache.tokens))
        return logits, self.cache.arrays


class _Peer:
    def __init__(self, folder: Path) -> None:
        self.text = json.loads((folder / "config.json").read_text())["text_config"]

    def layer_rows(self, length: int) -> Iterator[tuple[mx.array, mx.array | None, mx.array | None]]:
        """Each layer's window, compressed rows and index keys."""
        text = self.text

        def noise(rows: int, width: str) -> mx.array:
            mx.eval(array := mx.random.normal((1, rows, text[width])).astype(mx.bfloat16))
            return array

        for layer, ratio in enumerate(text["compress_ratios"][: text["num_hidden_layers"]]):
            window = noise(text["sliding_window"], "head_dim")
            if layer in text["kv_source_layer_ids"]:
                yield window, noise(length // ratio, "head_dim"), noise(length // ratio, "index_head_dim")
            else:
                yield window, None, None

    def step(self, rows: int) -> Any:
        output = self.model(mx.array([[5] * rows]), cache=self.cache)
        return getattr(output, "logits", output), [array for c in self.cache for array in c.state if array is not None]


class MlxLm(_Peer):
    """Without Engram, which it refuses."""

    name = "mlx-lm"

    def __init__(self, folder: Path, traced: bool) -> None:
        from mlx_lm.utils import load_model

        super().__init__(folder)
        self.model, _ = load_model(folder, model_config={"text_config": self.text | {"engram_layer_ids": []}})

    def fill(self, length: int) -> None:
        self.cache = self.model.make_cache()
        for cache, rows in zip(self.cache, self.layer_rows(length), strict=True):
            cache.offset = length
            (cache.window, cache.compress_kv, cache.index_k) = rows


class MlxVlm(_Peer):
    """It widens the released weights as it loads them, so they are packed again, as its conversions are."""

    name = "mlx-vlm"

    def __init__(self, folder: Path, traced: bool) -> None:
        from mlx_vlm.utils import load_model

        super().__init__(folder)
        self.model = load_model(folder).language_model
        nn.quantize(self.model, class_predicate=self._packing)
        mx.eval(self.model.parameters())

    @staticmethod
    def _packing(path: str, module: nn.Module) -> Any:
        if not hasattr(module, "to_quantized") or any(
            w in path for w in ("embed", "head", "compress", "ghts_", ".wk.")
        ):
            return False
        bits = 4 if "switch_mlp" in path else 8
        return not path.endswith(".wk") and {"group_size": 32, "bits": bits, "mode": f"mxfp{bits}"}

    def fill(self, length: int) -> None:
        self.cache = (cache,) = self.model.make_cache()
        cache.offset = length
        cache.engram = mx.zeros((1, length), mx.int64)
        for layer, rows in enumerate(self.layer_rows(length)):
            cache.window[layer], cache.compress[layer], cache.keys[layer] = rows


@contextmanager
def peers_kernels() -> Iterator[None]:
    """Where a peer has a Metal kernel, its longer path for the CPU is replaced by a single node."""
    from mlx_lm.models import deepseek_v41
    from mlx_vlm.models.deepseek_v41 import engram, language

    def split(mixes: mx.array, _scale: Any, _base: Any, streams: int, *_: Any) -> tuple[mx.array, ...]:
        read, gain, carry = mx.split(one_node(mixes), [streams, 2 * streams], axis=-1)
        return read, gain, mx.unflatten(carry, -1, (streams, streams))

    with ExitStack() as stack:
        if not mx.metal.is_available():
            stack.enter_context(mock.patch.object(deepseek_v41, "_sinkhorn", one_node))
            stack.enter_context(mock.patch.multiple(language, hc_split_sinkhorn=split, fake_quant_fp8_ue8m0=one_node))
            stack.enter_context(mock.patch.object(engram, "fake_quant_fp8_ue8m0", one_node))
        yield
