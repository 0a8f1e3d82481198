"""Other converters' layouts, under DeepSeek's names. Only descriptions change, and no byte moves.

mlx-lm, mlx-vlm, oMLX and Rapid-MLX each do some of these: add a prefix, rename modules after Hugging Face's
conventions, stack a layer's experts in one tensor, and give `wo_a` an axis for its groups.
"""

from __future__ import annotations

import re
from typing import Any

from ds4mlx.checkpoint.stored import Tensor
from ds4mlx.errors import CheckpointError

_WORDS = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "self_attn": "attn",
    "input_layernorm": "attn_norm",
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "k_proj": "wk",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "sinks": "attn_sink",
    "mlp": "ffn",
    "post_attention_layernorm": "ffn_norm",
    "e_score_correction_bias": "bias",
    "switch_mlp": "experts",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "attn_hc": "hc_attn",
    "ffn_hc": "hc_ffn",
}
_PHRASES = {  # applied after the words
    "experts.experts.": "experts.",
    "compressor.w1.": "compressor.wgate.",
    "compressor.kv_norm.": "compressor.norm.",
    "hc_attn.": "hc_attn_",
    "hc_ffn.": "hc_ffn_",
    "hc_head.": "hc_head_",
}
_PHRASE = re.compile("|".join(map(re.escape, _PHRASES)))
_STACK = re.compile(r"(.*\.experts)\.(w[123]\.\w+)")


def without_prefix(name: str) -> str:
    return name.removeprefix("language_model.").removeprefix("model.")


def renamed(tensors: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """The same tensors as DeepSeek names and shapes them. Those that are so already pass through."""
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        for our_name, part in _parts(released_name(name), tensor):
            if our_name in result:
                raise CheckpointError(f"{origin} holds {our_name!r} under two names. Keep one model in a folder.")
            result[our_name] = part
    return result


def with_drafter_config(document: dict[str, Any], drafter: dict[str, Any]) -> dict[str, Any]:
    """A config, with the drafter's settings from the config in its own folder."""
    text = text_section(document)
    settings = {key: value for key, value in text_section(drafter).items() if key.startswith("dspark_")}
    ratios = text.get("compress_ratios")
    longer = text_section(drafter).get("compress_ratios")  # each of the drafter's stages has a surplus entry
    if isinstance(ratios, list) and isinstance(longer, list) and longer[: len(ratios)] == ratios:
        settings["compress_ratios"] = longer
    return with_text_settings(document, settings)


def text_section(document: dict[str, Any]) -> dict[str, Any]:
    """The text model's settings. V4.1's release nests them, and V4 and some conversions do not."""
    section = document.get("text_config")
    return section if section and isinstance(section, dict) else document


def with_text_settings(document: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    text = text_section(document)
    return document | settings if text is document else document | {"text_config": text | settings}


def released_name(name: str) -> str:
    name = ".".join([_WORDS.get(word, word) for word in without_prefix(name).split(".")])
    return _PHRASE.sub(lambda phrase: _PHRASES[phrase[0]], name)


def _parts(name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
    if len(tensor.shape) != 3:
        return [(name, tensor)]
    count, rows, columns = tensor.shape
    if stack := _STACK.fullmatch(name):
        experts = range(count if tensor.nbytes else 0)
        return [(f"{stack[1]}.{e}.{stack[2]}", tensor.band(e, e + 1)._replace(shape=(rows, columns))) for e in experts]
    return [(name, tensor._replace(shape=(count * rows, columns)))]  # wo_a
