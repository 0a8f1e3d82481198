"""The digests that tell models apart, wherever they lie and however they are sharded.

Users' files are keyed on these, so each is made from an explicit list of values and none from a class or a field's
name. Never change what a version hashes: add another version, and go on accepting the old. Releases share their config
and headers, so the start of some tensors is hashed too. The vision config and tensors are never part of a model's
identity, as they may be added to its folder later. They have a digest of their own.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.files import Files
from ds4mlx.checkpoint.shard import Read, read_all
from ds4mlx.checkpoint.stored import StoredMatrix, Tensor
from ds4mlx.config import Config

_SAMPLE = 4096
_EXPERT_SAMPLE = 512  # the release has 46,080 expert matrices


class _Record:
    """Named values in a fixed order. Version 2 hashes the values, and version 1 the text of a call that passes them."""

    def __init__(self, label: str, source: Any, fields: str, **nested: Any) -> None:
        self._label = label
        self.values = {name: nested[name] if name in nested else getattr(source, name) for name in fields.split()}

    def __repr__(self) -> str:
        return f"{self._label}({', '.join(f'{name}={value!r}' for name, value in self.values.items())})"


def fingerprint(files: Files, names: Iterable[str]) -> str:
    """A digest of each file's name, size and time of last change. Only caches and running processes are keyed on it.

    It changes whenever a file is written, so unlike `identity` it tells a damaged copy from the mended one.
    """
    shards = {name: files.shard(name) for name in names}
    listing = [(name, shard.size, shard.modified) for name, shard in shards.items()]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:32]


def identity(catalog: Catalog, threads: Executor) -> str:
    """Version 2. It samples every expert, so a fine-tune of some experts differs from its base."""
    dense = [*catalog.matrices.values(), *catalog.tables.values()]
    routed = [matrix for layer in catalog.experts.values() for expert in layer for matrix in expert]
    firsts = [matrix for layer in catalog.experts.values() for matrix in layer[0]]
    values = [2, _config(catalog.config), _formats(dense + firsts)]
    digest = hashlib.sha256(json.dumps(values, default=lambda record: list(record.values.values())).encode())
    digest.update(_starts(_tensors(catalog, dense), _SAMPLE, threads))
    digest.update(_starts([matrix.parts[0] for matrix in routed], _EXPERT_SAMPLE, threads))
    return digest.hexdigest()[:32]


def identity_v1(catalog: Catalog, threads: Executor) -> str:
    """Version 1, which ds4mlx 0.1 stored. Of the routed experts it samples only each layer's last."""
    lasts = [matrix for layer in catalog.experts.values() for matrix in layer[-1]]
    sampled = [*catalog.matrices.values(), *catalog.tables.values(), *lasts]
    digest = hashlib.sha256(repr((_config(catalog.config), _formats(sampled))).encode())
    digest.update(_starts(_tensors(catalog, sampled), _SAMPLE, threads))
    return digest.hexdigest()[:32]


def vision_identity(catalog: Catalog, threads: Executor) -> str | None:
    """The digest of all that turns an image into embeddings, or None if the model has no tower."""
    if not catalog.config.vision:
        return None
    fields = "num_attention_heads patch_size downsample_ratio max_image_tokens min_pixels rope_theta max_wh_ratio"
    digest = hashlib.sha256(json.dumps([getattr(catalog.config.vision, name) for name in fields.split()]).encode())
    digest.update(_starts([tensor for _, tensor in sorted(catalog.vision.items())], _SAMPLE, threads))
    return digest.hexdigest()[:32]


def _config(config: Config) -> _Record:
    candidates = config.candidates and _Record("CandidateSpec", config.candidates, "block_size topk_blocks")
    engram = config.engram and _Record(
        "EngramSpec",
        config.engram,
        "layer_ids num_embeddings max_ngram_size vocab_size n_heads head_dim pad_token_id compressed_vocab_size",
    )
    draft = config.draft and _Record(
        "DraftSpec",
        config.draft,
        "stages block_size noise_token_id markov_rank taps",
        stages=_layers(config.draft.stages),
    )
    return _Record(
        "Config",
        config,
        "model_type vocab_size hidden_size moe_intermediate_size num_attention_heads head_dim q_lora_rank o_lora_rank "
        "o_groups sliding_window index_n_heads index_head_dim index_topk hc_mult hc_sinkhorn_iters "
        "max_position_embeddings hc_eps rms_norm_eps routed_scaling_factor swiglu_limit scale_tile layers candidates "
        "engram draft",
        layers=_layers(config.layers),
        candidates=candidates,
        engram=engram,
        draft=draft,
    )


def _layers(layers: Iterable[Any]) -> tuple[_Record, ...]:
    records = []
    for layer in layers:
        yarn = layer.rope.yarn
        yarn = yarn and _Record("Yarn", yarn, "factor beta_fast beta_slow original_max_position_embeddings")
        rope = _Record("RopeSpec", layer.rope, "dims theta yarn", yarn=yarn)
        fields = "name rope experts experts_per_token ratio compresses indexes candidates hashed"
        records.append(_Record("LayerSpec", layer, fields, rope=rope))
    return tuple(records)


def _formats(matrices: Iterable[StoredMatrix]) -> list[_Record]:
    return [_Record("Format", matrix.format, "mode bits group") for matrix in matrices]


def _tensors(catalog: Catalog, matrices: Iterable[StoredMatrix]) -> list[Tensor]:
    return [*catalog.arrays.values(), *(part for matrix in matrices for part in matrix.parts)]


def _starts(tensors: Sequence[Tensor], size: int, threads: Executor) -> memoryview:
    """The first `size` bytes of each tensor, padded with zeros."""
    samples = np.zeros((len(tensors), size), np.uint8)
    reads = (Read(t.shard, t.offset, [row[: t.nbytes].data]) for t, row in zip(tensors, samples, strict=True))
    read_all(reads, threads)
    return samples.data
