"""The small files of a converted model: its config, its index, its model card and what mlx-lm needs to open it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.tools.convert.layout import PARTS, OutputShard
from ds4mlx.tools.convert.recipe import RELEASED_BITS

_SHIM_FILE = "ds4mlx_model.py"
_TEMPLATE_FILE = "chat_template.jinja"
_SHIM = '''"""Lets mlx-lm open this folder, through the installed ds4mlx."""

from ds4mlx.tools import mlx_lm as adapter

Model = adapter.Model


class ModelArgs(adapter.ModelArgs):
    model_file = __file__
'''

_DROPPED = ("quantization", "auto_map")  # they describe a packing and code that are not carried over


def model_config(catalog: Catalog, stamp: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in catalog.document.items() if key not in _DROPPED} | {
        # Under a method of our own, so that no other loader takes these tensors for the release's.
        "quantization_config": {"quant_method": "ds4mlx", "weight_block_size": [catalog.config.scale_tile] * 2},
        "model_file": _SHIM_FILE,
        "ds4mlx": stamp,
    }


def mlx_lm_files(catalog: Catalog) -> dict[str, str]:
    """The module that it imports, and a chat template, which the releases lack."""
    template = resources.files(__package__).joinpath(_TEMPLATE_FILE).read_text(encoding="utf-8")
    generation = f"{{%- set v41 = {catalog.config.generation.prompt_encoding == 'v41'} -%}}\n"
    return {_SHIM_FILE: _SHIM} | (
        {} if _TEMPLATE_FILE in catalog.files.names else {_TEMPLATE_FILE: generation + template}
    )


def model_index(shards: Sequence[OutputShard]) -> dict[str, Any]:
    tensors = [(tensor, shard.name) for shard in shards for tensor in shard.tensors]
    return {
        "metadata": {"total_size": sum(tensor.nbytes for tensor, _ in tensors)},
        "weight_map": {tensor.name: name for tensor, name in tensors},
    }


def describe_experts(expert_bits: Sequence[int]) -> str:
    """'2-bit', or 'FP4 in layers 0-3, 36-39; 3-bit in layers 4-35'."""
    spans: dict[str, list[str]] = {}
    for bits, run in itertools.groupby(range(len(expert_bits)), expert_bits.__getitem__):
        first, *rest = run
        label = "FP4" if bits == RELEASED_BITS else f"{bits}-bit"
        spans.setdefault(label, []).append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(spans) == 1:
        return next(iter(spans))
    return "; ".join(f"{label} in layers {', '.join(runs)}" for label, runs in spans.items())


def model_card(
    catalog: Catalog, stamp: Mapping[str, Any], sizes: Mapping[str, tuple[int, int]], errors: Mapping[str, float]
) -> str:
    hub_id, _, commit = (stamp.get("origin") or stamp["source"]).rpartition("@")
    family = catalog.config.generation.name
    rows = (
        f"| {PARTS[part]} | {before:,} | {after:,} | {f'{errors[part]:.3g}' if part in errors else 'none'} |"
        for part, (before, after) in sizes.items()
    )
    facts = [
        f"Source: {f'`{hub_id}` at `{commit}`' if hub_id else f'a local checkpoint with the fingerprint `{commit}`'}",
        *([f"Routed experts: {describe_experts(stamp['expert_bits'])}"] if "experts" in errors else []),
        *(["Their scales were searched with weights from a calibration text"] if stamp["calibration"] else []),
        *([f"Dense weights and the head: {stamp['dense_bits']}-bit"] if stamp.get("dense_bits") else []),
        *([f"Engram tables: {stamp['engram_bits']}-bit"] if "engram" in errors else []),
    ]
    return "\n".join(
        [
            "---",
            "library_name: mlx",
            "pipeline_tag: text-generation",
            *([f"base_model: {hub_id}"] if hub_id else []),
            "---",
            "",
            f"# {family} for ds4mlx, recipe `{stamp['recipe']}`",
            "",
            "Run it with `ds4mlx chat FOLDER`. The source's licence applies.",
            "",
            *(f"- {fact}." for fact in facts),
            "",
            "| Part | Bytes in the source | Bytes here | Relative squared error |",
            "|---|--:|--:|--:|",
            *rows,
            "",
            "The error is Σ(converted − source)² / Σ source², measured on every weight of the matrices that changed.",
            "It says how far the weights moved, not how far the replies do. For that, run",
            "`ds4mlx eval FOLDER --text FILE --against SOURCE`.",
            "",
        ]
    )
