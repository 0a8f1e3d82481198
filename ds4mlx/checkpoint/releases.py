"""The released models' settings: for work without their files, and for configs from which a converter dropped some."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ds4mlx.checkpoint import foreign
from ds4mlx.checkpoint.files import V4_ENCODER, Files
from ds4mlx.config import Config
from ds4mlx.generations import supported_type

_SHARED: dict[str, object] = {
    "vocab_size": 129280,
    "max_position_embeddings": 1 << 20,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_markov_rank": 256,
}

V41_FIELDS = _SHARED | {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "q_lora_rank": 1280,
    "rms_norm_eps": 1e-20,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "index_n_heads": 32,
    "candidate_source_layer_id": 20,
    "candidate_block_size": 8,
    "candidate_topk_blocks": 2048,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16_000_000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 99092,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}
_V41_VISION = {
    "num_hidden_layers": 32,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "intermediate_size": 2816,
    "patch_size": 14,
    "rope_theta": 10000,
    "downsample_ratio": 3,
    "max_image_tokens": 1024,
    "min_pixels": 544 * 544,
}
V41_FLASH = Config.from_dict(V41_FIELDS | {"image_token_id": 129264, "vision_config": _V41_VISION})

V4_FIELDS = _SHARED | {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "hidden_size": 4096,
    "q_lora_rank": 1024,
    "rms_norm_eps": 1e-6,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "num_hash_layers": 3,
    "compress_ratios": [0] * 2 + [4, 128] * 20 + [4] + [0] * 3,
    "index_n_heads": 64,
    "dspark_target_layer_ids": [40, 41, 42],
}
V4_FLASH = Config.from_dict(V4_FIELDS)
"""The 0731 release. The original has the same backbone and no drafter."""

_FIELDS = {str(fields["model_type"]): fields for fields in (V41_FIELDS, V4_FIELDS)}

_ANY_SIZE = (
    *("rope_scaling", "rope_theta", "compress_rope_theta", "swiglu_limit", "routed_scaling_factor"),
    *("rms_norm_eps", "hc_eps", "hc_sinkhorn_iters"),
)
"""The settings that leave no trace in the tensors' shapes, and hold for a model of any size."""

_EFFORT_PROFILE = "dsv4_reasoning_effort_profile"


def completed(document: dict[str, Any], files: Files) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config with the release's value for each setting that it lacks, and those settings."""
    if not (model_type := supported_type(document)):
        return document, {}
    release = _FIELDS[model_type]
    text = foreign.text_section(document)
    if all(text.get(key) == release[key] for key in ("hidden_size", "num_hidden_layers")):
        # A model may rightly have no drafter or no Engram, so neither is brought back from nothing.
        optional = {"dspark_": "dspark_block_size", "engram_": "engram_layer_ids"}
        left_out = tuple(prefix for prefix, switch in optional.items() if not text.get(switch))
        lacking = [key for key in release if text.get(key) is None and not key.startswith(left_out)]
    else:
        lacking = [key for key in _ANY_SIZE if key not in text]
    restored = {key: release[key] for key in lacking if key != "model_type"}
    settings = dict(restored)
    if release is V4_FIELDS and _EFFORT_PROFILE not in text and (profile := _effort_profile(document, files)):
        settings[_EFFORT_PROFILE] = profile
    return foreign.with_text_settings(document, settings), restored


def _effort_profile(document: dict[str, Any], files: Files) -> str | None:
    """Which reasoning preambles a V4 model was trained on. V4-Flash-DSpark and 0731 differ, but share their config."""
    if V4_ENCODER in files.names:  # read as text, and never run
        return "official" if b"Beyond maximum" in files.read(V4_ENCODER) else "preview"
    folder = Path(files.origin).absolute()
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    if isinstance(stamp := document.get("ds4mlx"), dict):
        name += f" {str(stamp.get('source')).rpartition('@')[0]}"
    if "v4-flash-0731" in name.lower():
        return "official"
    return "preview" if "v4-flash-dspark" in name.lower() and "0731" not in name else None
