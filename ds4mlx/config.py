"""A checkpoint's config.json, checked and resolved to one small spec for each layer. Fields keep DeepSeek's names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ds4mlx.errors import CheckpointError
from ds4mlx.generations import GENERATIONS, Generation

MAX_DECODE_TOKENS = 8
"""A decode step has 1 to this many tokens, and is batch-invariant. A prefill chunk has any number."""

MAX_SHORT_TOKENS = 255
"""A prefill chunk of up to this many tokens gives each routed expert so few rows that it gets a narrow tile."""

BLOCK = 32
"""Channels that share one scale in FP8 and FP4 weights."""


class Yarn(NamedTuple):
    """The settings of YaRN, which stretches RoPE to a longer context."""

    factor: float
    beta_fast: float
    beta_slow: float
    original_max_position_embeddings: int


class RopeSpec(NamedTuple):
    """One layer's RoPE, which rotates the last `dims` channels of each head."""

    dims: int
    theta: float
    yarn: Yarn | None = None


@dataclass(frozen=True)
class LayerSpec:
    """What one layer of the backbone, or one stage of the drafter, is made of."""

    name: str  # the prefix of its tensors: "layers.3" or "mtp.0"
    rope: RopeSpec
    experts: int
    experts_per_token: int
    ratio: int = 0  # tokens in each compressed row that it attends to; 0 for the window alone
    compresses: bool = False  # makes compressed rows, for itself and the layers up to the next that does
    indexes: bool = False  # selects among them, likewise
    candidates: Literal["makes", "uses"] | None = None
    hashed: bool = False  # routes by token id


@dataclass(frozen=True)
class CandidateSpec:
    """The blocks of compressed rows that one indexer keeps as candidates for those above it."""

    block_size: int
    topk_blocks: int


@dataclass(frozen=True)
class EngramSpec:
    """The sizes of the Engram n-gram tables, and the layers that have one."""

    layer_ids: tuple[int, ...]
    num_embeddings: tuple[int, ...]
    max_ngram_size: int
    vocab_size: int
    n_heads: int
    head_dim: int
    pad_token_id: int
    compressed_vocab_size: int

    @property
    def columns(self) -> int:
        """Rows that one token reads from one table."""
        return (self.max_ngram_size - 1) * self.n_heads


@dataclass(frozen=True)
class DraftSpec:
    """The DSpark drafter's layers and sizes."""

    stages: tuple[LayerSpec, ...]
    block_size: int
    noise_token_id: int
    markov_rank: int
    taps: tuple[int, ...]  # the drafter reads the streams after this many layers


@dataclass(frozen=True)
class VisionSpec:
    """The sizes of the vision tower, and the limits of an image's canvas."""

    image_token_id: int
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    patch_size: int
    downsample_ratio: int  # a square of patches with this side becomes one position
    max_image_tokens: int
    min_pixels: int
    rope_theta: float
    max_wh_ratio: float  # infinite where the config has none

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def group_size(self) -> int:
        """The side, in pixels, of what one position shows."""
        return self.patch_size * self.downsample_ratio


@dataclass(frozen=True)
class Config:
    """A model's hyperparameters. Code that depends on the generation reads `generation`, never `model_type`."""

    model_type: str
    generation: Generation
    vocab_size: int
    hidden_size: int
    moe_intermediate_size: int
    num_attention_heads: int
    head_dim: int
    q_lora_rank: int
    o_lora_rank: int
    o_groups: int
    sliding_window: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    hc_mult: int
    hc_sinkhorn_iters: int
    max_position_embeddings: int
    hc_eps: float
    rms_norm_eps: float
    routed_scaling_factor: float
    swiglu_limit: float  # infinite where the config has none
    scale_tile: int  # released FP8 weights share a scale over a square of this side
    layers: tuple[LayerSpec, ...]
    candidates: CandidateSpec | None
    engram: EngramSpec | None
    draft: DraftSpec | None
    effort_profile: Literal["preview", "official"] = "official"  # V4's reasoning preambles: before 0731, or from it on
    vision: VisionSpec | None = None

    @classmethod
    def from_dict(cls, document: Any, origin: str = "config.json") -> Config:
        """Raises CheckpointError, naming `origin`, for a config that is not a usable V4.1 or V4 one."""
        model_type = document.get("model_type") if isinstance(document, Mapping) else None
        if not isinstance(model_type, str) or model_type not in GENERATIONS:
            raise CheckpointError(
                f"{origin} describes a model of type {model_type!r}. ds4mlx runs DeepSeek-V4.1-Flash and "
                "DeepSeek-V4-Flash; try mlx-lm for other models."
            )
        try:
            return _resolve(model_type, _Fields(document))
        except ValueError as error:
            raise CheckpointError(f"{origin} is not usable: {error}. Download it again.") from error


class _Fields:
    """Typed access to one JSON object. A missing or unfit value raises ValueError with its key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.get = values.get

    def count(self, key: str, least: int = 1, multiple: int = 1, default: int | None = None) -> int:
        """`default`, if there is one, stands in for a value that is missing or 0."""
        value: Any = self.get(key) if default is None else self.get(key) or default
        _require(type(value) is int and value >= least, f"{key} must be a whole number from {least} up, not {value!r}")
        _require(value % multiple == 0, f"{key} must be a multiple of {multiple}")
        return int(value)

    def real(self, key: str) -> float:
        value: Any = self.get(key)
        _require(type(value) in (int, float) and 0 < value < 1e38, f"{key} must be a number above 0, not {value!r}")
        return float(value)

    def counts(self, key: str, below: float = math.inf) -> tuple[int, ...]:
        values = self.get(key) or ()
        _require(isinstance(values, list | tuple), f"{key} must be a list, not {values!r}")
        _require(all(type(v) is int and 0 <= v < below for v in values), f"{key} holds a value out of range")
        return tuple(values)

    def layer_ids(self, key: str, layers: int) -> tuple[int, ...]:
        ids = self.counts(key, layers)
        _require(len(set(ids)) == len(ids), f"{key} names a layer twice")
        return ids

    def token(self, key: str) -> int:
        token = self.count(key, 0)
        _require(token < self.count("vocab_size"), f"{key} must be less than vocab_size")
        return token

    def section(self, key: str) -> _Fields:
        values = self.get(key) or {}
        _require(isinstance(values, Mapping), f"{key} must be an object, not {values!r}")
        return _Fields(values)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _resolve(model_type: str, document: _Fields) -> Config:
    text = document.section("text_config") if document.get("text_config") else document
    generation = GENERATIONS[model_type]
    for key, only in ("scoring_func", "sqrtsoftplus"), ("n_shared_experts", 1), ("norm_topk_prob", True):
        _require(text.get(key, only) == only, f"{key} must be {only!r}")
    heads = text.count("num_attention_heads")
    groups = text.count("o_groups")
    _require(heads % groups == 0, "o_groups must divide num_attention_heads")
    layers = _layers(text, generation)
    candidates = None
    if any(layer.candidates == "makes" for layer in layers):
        candidates = CandidateSpec(text.count("candidate_block_size"), text.count("candidate_topk_blocks"))
    tile = document.section("quantization_config").counts("weight_block_size") or [generation.scale_tile]
    _check_cache_rows(text, generation)
    return Config(
        model_type=model_type,
        generation=generation,
        vocab_size=text.count("vocab_size"),
        hidden_size=text.count("hidden_size", multiple=BLOCK),
        moe_intermediate_size=text.count("moe_intermediate_size", multiple=BLOCK),
        num_attention_heads=heads,
        head_dim=text.count("head_dim", layers[0].rope.dims, multiple=BLOCK),
        q_lora_rank=text.count("q_lora_rank", multiple=BLOCK),
        o_lora_rank=text.count("o_lora_rank", multiple=BLOCK),
        o_groups=groups,
        sliding_window=text.count("sliding_window"),
        index_n_heads=text.count("index_n_heads"),
        index_head_dim=text.count("index_head_dim", layers[0].rope.dims, multiple=BLOCK),
        index_topk=text.count("index_topk"),
        hc_mult=text.count("hc_mult"),
        hc_sinkhorn_iters=text.count("hc_sinkhorn_iters"),
        max_position_embeddings=text.count("max_position_embeddings"),
        hc_eps=text.real("hc_eps"),
        rms_norm_eps=text.real("rms_norm_eps"),
        routed_scaling_factor=text.real("routed_scaling_factor"),
        swiglu_limit=text.real("swiglu_limit") if text.get("swiglu_limit") else math.inf,
        scale_tile=_Fields({"weight_block_size": tile[0]}).count("weight_block_size", multiple=BLOCK),
        layers=layers,
        candidates=candidates,
        engram=_engram(text, len(layers)),
        draft=_draft(text, layers, generation),
        effort_profile=_effort_profile(text),
        vision=_vision(document) if generation.sees_images else None,
    )


def _effort_profile(text: _Fields) -> Literal["preview", "official"]:
    """As the config states it, under SGLang's key. Otherwise, one with DSpark's settings is most likely 0731's."""
    likely = "preview" if text.get("dspark_block_size") is None else "official"
    return "preview" if text.get("dsv4_reasoning_effort_profile", likely) == "preview" else "official"


def _check_cache_rows(text: _Fields, generation: Generation) -> None:
    if generation.kv_format == "fp8 with bf16 rope":
        coded = text.count("head_dim") - text.count("qk_rope_head_dim")
        _require(coded > 0 and coded % 64 == 0, "head_dim must exceed qk_rope_head_dim by a multiple of 64")
    if generation.index_hadamard:
        _require(text.count("index_head_dim").bit_count() == 1, "index_head_dim must be a power of two")


def _rope(text: _Fields, ratio: int) -> RopeSpec:
    dims = text.count("qk_rope_head_dim", multiple=2)
    if not ratio:
        return RopeSpec(dims, text.real("rope_theta"))
    yarn = None
    if (scaling := text.section("rope_scaling")).get("original_max_position_embeddings"):
        factor, fast, slow = map(scaling.real, ("factor", "beta_fast", "beta_slow"))
        yarn = Yarn(factor, fast, slow, scaling.count("original_max_position_embeddings"))
    return RopeSpec(dims, text.real("compress_rope_theta"), yarn)


def _layers(text: _Fields, generation: Generation) -> tuple[LayerSpec, ...]:
    count = text.count("num_hidden_layers")
    per_token = text.count("num_experts_per_tok")
    ratios = text.counts("compress_ratios")[:count]
    _require(len(ratios) == count, "compress_ratios needs an entry for each layer")
    if generation.kv_sources == "listed":
        sources = text.counts("kv_source_layer_ids", count)
        indexers = text.counts("index_source_layer_ids", count)
        _require(set(sources) <= set(indexers), "every KV source must also be an index source")
    else:
        sources = tuple(i for i, ratio in enumerate(ratios) if ratio)
        indexers = tuple(i for i, ratio in enumerate(ratios) if ratio == 4)

    named = text.get("candidate_source_layer_id") if text.get("candidate_topk_blocks") != 0 else None
    maker = next((layer for layer in indexers if layer == named), None)

    def candidates(layer: int) -> Literal["makes", "uses"] | None:
        if maker is None or layer not in indexers or layer < maker or ratios[layer] != ratios[maker]:
            return None  # a block of rows means nothing at another ratio
        return "makes" if layer == maker else "uses"

    for layer, ratio in enumerate(ratios):
        source = max((s for s in sources if s <= layer), default=None)
        _require(bool(ratio) or layer not in indexers, f"layer {layer} is a source, so its ratio cannot be 0")
        _require(not ratio or (source is not None and ratios[source] == ratio), f"layer {layer} has no KV source")
    return tuple(
        LayerSpec(
            name=f"layers.{layer}",
            rope=_rope(text, ratio),
            experts=text.count("n_routed_experts", per_token),
            experts_per_token=per_token,
            ratio=ratio,
            compresses=layer in sources,
            indexes=layer in indexers,
            candidates=candidates(layer),
            hashed=layer < text.count("num_hash_layers", 0, default=0),
        )
        for layer, ratio in enumerate(ratios)
    )


def _engram(text: _Fields, layers: int) -> EngramSpec | None:
    if not (layer_ids := text.layer_ids("engram_layer_ids", layers)):
        return None
    rows = text.counts("engram_num_embeddings")
    _require(len(rows) == len(layer_ids), "engram_num_embeddings needs an entry for each Engram layer")
    _require(text.count("engram_vocab_size") <= min(rows), "engram_vocab_size exceeds engram_num_embeddings")
    return EngramSpec(
        layer_ids=layer_ids,
        num_embeddings=rows,
        max_ngram_size=text.count("engram_max_ngram_size", 2),
        vocab_size=text.count("engram_vocab_size"),
        n_heads=text.count("engram_n_heads"),
        head_dim=text.count("engram_head_dim", multiple=BLOCK),
        pad_token_id=text.token("engram_pad_token_id"),
        compressed_vocab_size=text.count("engram_compressed_vocab_size"),
    )


def _draft(text: _Fields, layers: tuple[LayerSpec, ...], generation: Generation) -> DraftSpec | None:
    # V4's num_nextn_predict_layers says 1 for three stages; in both generations each stage has a surplus ratio.
    stages = len(text.counts("compress_ratios")) - len(layers)
    if not (stages and text.get("dspark_block_size")):
        return None
    targets = text.layer_ids("dspark_target_layer_ids", len(layers))
    _require(bool(targets), "dspark_target_layer_ids is empty")
    per_token = text.count("dspark_num_experts_per_tok", default=layers[0].experts_per_token)
    experts = text.count("dspark_n_routed_experts", per_token, default=layers[0].experts)
    return DraftSpec(
        stages=tuple(LayerSpec(f"mtp.{s}", _rope(text, 0), experts, per_token) for s in range(stages)),
        block_size=text.count("dspark_block_size"),
        noise_token_id=text.token("dspark_noise_token_id"),
        markov_rank=text.count("dspark_markov_rank"),
        taps=tuple(sorted(layer if generation.draft_taps == "inputs" else layer + 1 for layer in targets)),
    )


def _vision(document: _Fields) -> VisionSpec | None:
    """None if the vision settings are missing or unfit, which must not keep a model from reading text."""
    try:
        vision = document.section("vision_config")
        heads = vision.count("num_attention_heads")
        return VisionSpec(
            image_token_id=document.count("image_token_id", 0),
            num_hidden_layers=vision.count("num_hidden_layers"),
            hidden_size=vision.count("hidden_size", multiple=4 * heads),
            num_attention_heads=heads,
            intermediate_size=vision.count("intermediate_size"),
            patch_size=vision.count("patch_size"),
            downsample_ratio=vision.count("downsample_ratio"),
            max_image_tokens=vision.count("max_image_tokens", 4),
            min_pixels=vision.count("min_pixels"),
            rope_theta=vision.real("rope_theta"),
            max_wh_ratio=vision.real("max_wh_ratio") if vision.get("max_wh_ratio") else math.inf,
        )
    except ValueError:
        return None
