"""Every tensor that a config implies, under DeepSeek's names. Shapes are stated here and nowhere else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ds4mlx.config import Config, DraftSpec, EngramSpec, LayerSpec, VisionSpec

PROJECTIONS = ("w1", "w2", "w3")


class Entry(NamedTuple):
    """One thing that a layer can ask for. `kind` is also the name of the method of `Weights` that supplies it.

    An array goes by its tensor's full name; the others drop ".weight". Matrices and tables of rows are
    [rows, columns]. Routed experts are [count, inner, hidden], as w1 and w3 are; w2 is [count, hidden, inner].
    """

    name: str
    kind: Literal["array", "matrix", "experts", "rows"]
    shape: tuple[int, ...]
    released: Literal["BF16", "F32", "I64", "FP8", "FP4"]  # a converted model may hold it in another form


def schema(config: Config) -> dict[str, Entry]:
    """The entries by name, in the order in which the model uses them."""
    return {entry.name: entry for entry in _model(config)}


def vision_schema(config: Config) -> dict[str, Entry]:
    """What images need besides, all of it arrays. It is kept apart because a folder may lack it and still read text."""
    return {entry.name: entry for entry in _vision(config, config.vision)} if config.vision else {}


def projection_shapes(experts: Entry) -> tuple[tuple[int, int], ...]:
    """The shapes of one expert's w1, w2 and w3."""
    _, inner, hidden = experts.shape
    return (inner, hidden), (hidden, inner), (inner, hidden)


def _norm(name: str, size: int) -> Entry:
    return Entry(f"{name}.weight", "array", (size,), "BF16")


def _f32(name: str, *shape: int) -> Entry:
    return Entry(name, "array", shape, "F32")


def _bf16(name: str, rows: int, columns: int) -> Entry:
    return Entry(name, "matrix", (rows, columns), "BF16")


def _fp8(name: str, rows: int, columns: int) -> Entry:
    return Entry(name, "matrix", (rows, columns), "FP8")


def _model(config: Config) -> Iterator[Entry]:
    yield _bf16("embed", config.vocab_size, config.hidden_size)
    for index, layer in enumerate(config.layers):
        if config.engram and index in config.engram.layer_ids:
            yield from _engram(config, config.engram, index)
        yield from _block(config, layer)
    yield from _exit(config, "")
    yield _bf16("head", config.vocab_size, config.hidden_size)
    if config.draft:
        yield from _drafter(config, config.draft)


def _engram(config: Config, engram: EngramSpec, index: int) -> Iterator[Entry]:
    name = f"layers.{index}.engram"
    streams = config.hc_mult
    hidden = config.hidden_size
    rows = engram.num_embeddings[engram.layer_ids.index(index)]
    yield Entry(f"{name}.embed", "rows", (rows, engram.head_dim), "FP8")
    yield Entry(f"{name}.q_weight", "array", (streams, hidden), "BF16")
    yield Entry(f"{name}.k_weight", "array", (streams, hidden), "BF16")
    yield _fp8(f"{name}.wkv", (streams + 1) * hidden, engram.columns * engram.head_dim)


def _block(config: Config, layer: LayerSpec) -> Iterator[Entry]:
    for part, sublayer in ("attn", _attention), ("ffn", _moe):
        yield from _mixer(config, f"{layer.name}.hc_{part}", config.hc_mult * (config.hc_mult + 2), 3)
        yield _norm(f"{layer.name}.{part}_norm", config.hidden_size)
        yield from sublayer(config, layer, f"{layer.name}.{part}")


def _mixer(config: Config, name: str, outputs: int, scales: int) -> Iterator[Entry]:
    yield _f32(f"{name}_fn", outputs, config.hc_mult * config.hidden_size)
    yield _f32(f"{name}_base", outputs)
    yield _f32(f"{name}_scale", scales)


def _attention(config: Config, layer: LayerSpec, name: str) -> Iterator[Entry]:
    hidden = config.hidden_size
    width = config.num_attention_heads * config.head_dim
    yield _fp8(f"{name}.wq_a", config.q_lora_rank, hidden)
    yield _norm(f"{name}.q_norm", config.q_lora_rank)
    yield _fp8(f"{name}.wq_b", width, config.q_lora_rank)
    yield _fp8(f"{name}.wkv", config.head_dim, hidden)
    yield _norm(f"{name}.kv_norm", config.head_dim)
    if layer.compresses:
        yield from _compressor(config, f"{name}.compressor", layer.ratio, config.head_dim)
        if config.generation.index_keys == "projected":
            yield _bf16(f"{name}.indexer.wk", config.index_head_dim, config.head_dim)
            yield _norm(f"{name}.indexer.k_norm", config.index_head_dim)
        elif layer.indexes:
            yield from _compressor(config, f"{name}.indexer.compressor", layer.ratio, config.index_head_dim)
    if layer.indexes:
        yield _fp8(f"{name}.indexer.wq_b", config.index_n_heads * config.index_head_dim, config.q_lora_rank)
        yield _bf16(f"{name}.indexer.weights_proj", config.index_n_heads, hidden)
    yield _f32(f"{name}.attn_sink", config.num_attention_heads)
    yield _fp8(f"{name}.wo_a", config.o_groups * config.o_lora_rank, width // config.o_groups)
    yield _fp8(f"{name}.wo_b", hidden, config.o_groups * config.o_lora_rank)


def _compressor(config: Config, name: str, ratio: int, width: int) -> Iterator[Entry]:
    positional = config.generation.compressor == "positional"
    projected = 2 * width if positional and ratio == 4 else width  # overlapping groups take half each
    yield _bf16(f"{name}.wkv", projected, config.hidden_size)
    if positional or ratio > 1:
        yield _bf16(f"{name}.wgate", projected, config.hidden_size)
    if positional:
        yield _f32(f"{name}.ape", ratio, projected)
    yield _norm(f"{name}.norm", width)


def _moe(config: Config, layer: LayerSpec, name: str) -> Iterator[Entry]:
    yield _bf16(f"{name}.gate", layer.experts, config.hidden_size)
    if layer.hashed:
        yield Entry(f"{name}.gate.tid2eid", "array", (config.vocab_size, layer.experts_per_token), "I64")
    else:
        yield _f32(f"{name}.gate.bias", layer.experts)
    routed = Entry(
        f"{name}.experts", "experts", (layer.experts, config.moe_intermediate_size, config.hidden_size), "FP4"
    )
    for projection, shape in zip(PROJECTIONS, projection_shapes(routed), strict=True):
        yield _fp8(f"{name}.shared_experts.{projection}", *shape)
    yield routed


def _exit(config: Config, prefix: str) -> Iterator[Entry]:
    if config.generation.learned_collapse:
        yield from _mixer(config, f"{prefix}hc_head", config.hc_mult, 1)
    yield _norm(f"{prefix}norm", config.hidden_size)


def _drafter(config: Config, draft: DraftSpec) -> Iterator[Entry]:
    first = draft.stages[0].name
    last = draft.stages[-1].name
    hidden = config.hidden_size
    yield _fp8(f"{first}.main_proj", hidden, hidden * len(draft.taps))
    yield _norm(f"{first}.main_norm", hidden)
    for stage in draft.stages:
        yield from _block(config, stage)
    yield from _exit(config, f"{last}.")
    for table in config.generation.markov_tables:
        yield _bf16(f"{last}.markov_head.{table}", config.vocab_size, draft.markov_rank)
    yield _bf16(f"{last}.confidence_head.proj", 1, hidden + draft.markov_rank)


def _vision(config: Config, vision: VisionSpec) -> Iterator[Entry]:
    width = vision.hidden_size
    hidden = config.hidden_size
    yield from _dense("vision.patch_embed.proj", width, 3 * vision.patch_size**2)
    for index in range(vision.num_hidden_layers):
        name = f"vision.blocks.{index}"
        yield _norm(f"{name}.norm1", width)
        yield from _dense(f"{name}.attn.wqkv", 3 * width, width)
        yield from _dense(f"{name}.attn.wo", width, width)
        yield _norm(f"{name}.norm2", width)
        yield from _dense(f"{name}.mlp.w1", 2 * vision.intermediate_size, width, bias=False)
        yield from _dense(f"{name}.mlp.w2", width, vision.intermediate_size, bias=False)
    yield _norm("vision.norm", width)
    yield from _dense("aligner.w1", hidden, width * vision.downsample_ratio**2)
    yield from _dense("aligner.w2", hidden, hidden)
    for mark in "start", "newline", "end":
        yield Entry(f"image_{mark}", "array", (hidden,), "BF16")
    for layer in config.layers:
        yield _f32(f"{layer.name}.ffn.gate.bias_vl", layer.experts)


def _dense(name: str, rows: int, columns: int, bias: bool = True) -> Iterator[Entry]:
    yield Entry(f"{name}.weight", "array", (rows, columns), "BF16")
    if bias:
        yield Entry(f"{name}.bias", "array", (rows,), "BF16")
