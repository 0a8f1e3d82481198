"""Everything that differs between the model's generations and that config.json does not state.

`Config` looks a checkpoint's `model_type` up here once. All other code reads the record's fields, never the type.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Generation:
    """One generation's fixed choices. No field has a default, so a new generation has to make every one of them."""

    name: str
    prompt_encoding: Literal["v41", "v4"]
    sees_images: bool  # whether it was released with a vision tower

    scale_tile: int  # the side of the square that shares a scale in FP8 weights, unless the config gives it

    kv_sources: Literal["listed", "every layer"]  # which layers with a compression ratio make their own KV rows
    kv_format: Literal["fp8 window, fp4 compressed", "fp8 with bf16 rope"]
    query_norm: bool  # whether each query head has an RMS norm
    compressor: Literal["plain", "positional"]  # a positional one has a gate bias by position, and overlaps at ratio 4
    index_keys: Literal["projected", "compressed"]  # from the KV latents, or by a compressor of the indexer's own
    index_hadamard: bool  # whether the indexer's queries and keys get a Hadamard transform before they are quantized

    stream_read: Literal["previous", "own"]  # which sublayer's `pre` weights mix the streams into a sublayer's input
    learned_collapse: bool  # whether the final mix of the streams has weights of its own

    draft_taps: Literal["inputs", "outputs"]  # what the drafter reads of its target layers
    markov_tables: tuple[str, str]  # the names of the drafter's embedding and output tables


GENERATIONS = {
    "deepseek_v41": Generation(
        name="DeepSeek-V4.1",
        prompt_encoding="v41",
        sees_images=True,
        scale_tile=32,
        kv_sources="listed",
        kv_format="fp8 window, fp4 compressed",
        query_norm=False,
        compressor="plain",
        index_keys="projected",
        index_hadamard=False,
        stream_read="previous",
        learned_collapse=False,
        draft_taps="inputs",
        markov_tables=("embed", "head"),
    ),
    "deepseek_v4": Generation(
        name="DeepSeek-V4",
        prompt_encoding="v4",
        sees_images=False,
        scale_tile=128,
        kv_sources="every layer",
        kv_format="fp8 with bf16 rope",
        query_norm=True,
        compressor="positional",
        index_keys="compressed",
        index_hadamard=True,
        stream_read="own",
        learned_collapse=True,
        draft_taps="outputs",
        markov_tables=("markov_w1", "markov_w2"),
    ),
}
"""By `model_type`."""


def supported_type(document: Mapping[str, object]) -> str | None:
    """A config's `model_type`, if it is that of one of the generations."""
    model_type = document.get("model_type")
    return model_type if isinstance(model_type, str) and model_type in GENERATIONS else None
