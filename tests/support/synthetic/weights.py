"""Every tensor of a V4.1 checkpoint: its name, shape, scale and shard."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tests.support.synthetic.tensors import E2M1_RMS, ITEM_BYTES, Floats, Tensor, e4m3_table, e8m0_table, normal_table
from tests.support.synthetic.tokenizer import Json

BLOCK = 32


def engram_rows(text: Json) -> list[int]:
    """Rows of each Engram table: a run of consecutive primes, one per hash column, summed."""
    numbers = itertools.count(max(text["engram_vocab_size"], 2))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    columns = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"]
    return [sum(itertools.islice(primes, columns)) for _ in text["engram_layer_ids"]]


class Weights:
    """Describes the tensors of one checkpoint. Nothing is drawn until a tensor is written."""

    def __init__(self, config: Json, seed: int) -> None:
        self.text: Json = config["text_config"]
        self.vision: Json | None = config.get("vision_config")
        self.seed = seed
        self.dim: int = self.text["hidden_size"]
        self.vocab: int = self.text["vocab_size"]
        # Sublayer output size at which the embedding is still a large part of the final stream.
        self.branch = math.sqrt(0.6 / self.text["num_hidden_layers"])

    def raw(self, name: str, start: int, count: int, width: int = 1) -> NDArray[Any]:
        """Items `start` to `start + count` of the tensor's stream of `width`-byte integers."""
        key = hashlib.sha256(f"{self.seed}:{name}".encode()).digest()
        words, skip = divmod(start * width, 8)
        stream = np.random.PCG64(int.from_bytes(key, "little")).advance(words)
        data = stream.random_raw((skip + count * width + 7) // 8).view(np.uint8)
        return data[skip : skip + count * width].view(f"<u{width}")

    def normal(self, name: str, start: int, count: int) -> Floats:
        return normal_table(1 << 16).take(self.raw(name, start, count, 2))

    def dense(self, name: str, shape: tuple[int, ...], std: float, mean: Any = 0.0, dtype: str = "BF16") -> Tensor:
        def items(start: int, count: int) -> Floats:
            values: Floats = self.normal(name, start, count) * np.float32(std) + np.asarray(mean, np.float32)
            return values

        return Tensor(name, dtype, shape, items)

    def norm(self, name: str, size: int) -> Tensor:
        return self.dense(f"{name}.weight", (size,), 0.2, 1.0)

    def bf16(self, name: str, rows: int, cols: int, gain: float = 1.0) -> Tensor:
        return self.dense(f"{name}.weight", (rows, cols), gain / math.sqrt(cols))

    def scales(self, name: str, shape: tuple[int, int], rms: float) -> Tensor:
        name = f"{name}.scale"
        return Tensor(name, "F8_E8M0", shape, lambda s, n: e8m0_table(rms).take(self.raw(name, s, n)))

    def fp8(self, name: str, rows: int, cols: int, gain: float = 1.0, tile_rows: int = BLOCK) -> list[Tensor]:
        codes, rms = e4m3_table()
        weight = Tensor(f"{name}.weight", "F8_E4M3", (rows, cols), lambda s, n: codes.take(self.raw(name, s, n)))
        return [weight, self.scales(name, (-(-rows // tile_rows), cols // BLOCK), gain / math.sqrt(cols) / rms)]

    def fp4(self, name: str, rows: int, cols: int, gain: float = 1.0) -> list[Tensor]:
        weight = Tensor(f"{name}.weight", "I8", (rows, cols // 2), lambda s, n: self.raw(name, s, n))
        return [weight, self.scales(name, (rows, cols // BLOCK), gain / math.sqrt(cols) / E2M1_RMS)]

    def successor_head(self, name: str, embedding: str, cols: int, match: float, noise: float) -> Tensor:
        """Row v is noise plus a multiple of the embedding of the token whose successor is v."""
        stride = next(s for s in itertools.count(self.vocab * 3 // 8) if math.gcd(s, self.vocab) == 1)
        total = self.vocab * cols

        def items(start: int, count: int) -> Floats:
            source = (start - stride * cols) % total
            before_wrap = min(count, total - source)
            parts = [self.normal(embedding, source, before_wrap), self.normal(embedding, 0, count - before_wrap)]
            return np.concatenate(parts) * np.float32(match) + self.normal(name, start, count) * np.float32(noise)

        return Tensor(name, "BF16", (self.vocab, cols), items)

    def attention(self, prefix: str, layer: int) -> Iterator[Tensor]:
        t = self.text
        d = self.dim
        heads = t["num_attention_heads"]
        head_dim = t["head_dim"]
        q_rank = t["q_lora_rank"]
        o_rank = t["o_groups"] * t["o_lora_rank"]
        yield self.dense(f"{prefix}.attn_sink", (heads,), 1.0, math.log(t["sliding_window"]) - 0.5, "F32")
        yield from self.fp8(f"{prefix}.wq_a", q_rank, d)
        yield from self.fp8(f"{prefix}.wq_b", heads * head_dim, q_rank, 0.9)
        yield from self.fp8(f"{prefix}.wkv", head_dim, d)
        yield from self.fp8(f"{prefix}.wo_a", o_rank, heads * head_dim // t["o_groups"], 2.5)
        yield from self.fp8(f"{prefix}.wo_b", d, o_rank, self.branch)
        yield self.norm(f"{prefix}.q_norm", q_rank)
        yield self.norm(f"{prefix}.kv_norm", head_dim)
        if layer in t["kv_source_layer_ids"]:
            yield self.bf16(f"{prefix}.compressor.wkv", head_dim, d)
            yield self.norm(f"{prefix}.compressor.norm", head_dim)
            if t["compress_ratios"][layer] > 1:
                yield self.bf16(f"{prefix}.compressor.wgate", head_dim, d)
            yield self.bf16(f"{prefix}.indexer.wk", t["index_head_dim"], head_dim)
            yield self.norm(f"{prefix}.indexer.k_norm", t["index_head_dim"])
        if layer in t["index_source_layer_ids"]:
            yield from self.fp8(f"{prefix}.indexer.wq_b", t["index_n_heads"] * t["index_head_dim"], q_rank)
            yield self.bf16(f"{prefix}.indexer.weights_proj", t["index_n_heads"], d)

    def moe(self, prefix: str, experts: int) -> Iterator[Tensor]:
        d = self.dim
        inner = self.text["moe_intermediate_size"]
        yield self.bf16(f"{prefix}.gate", experts, d, 1.5)
        for bias in ("bias", "bias_vl") if self.vision else ("bias",):
            yield self.dense(f"{prefix}.gate.{bias}", (experts,), 0.15, dtype="F32")
        up = (self.text["swiglu_limit"] or 2.0) / 2  # the clamp acts on about 5% of the values
        down = self.branch * 1.2 / (up * up)
        names = [(self.fp4, f"experts.{e}") for e in range(experts)] + [(self.fp8, "shared_experts")]
        for matrix, name in names:
            yield from matrix(f"{prefix}.{name}.w1", inner, d, up)
            yield from matrix(f"{prefix}.{name}.w3", inner, d, up)
            yield from matrix(f"{prefix}.{name}.w2", d, inner, down)

    def block(self, prefix: str, layer: int, experts: int) -> Iterator[Tensor]:
        hc = self.text["hc_mult"]
        mixes = hc * (hc + 2)
        width = hc * self.dim
        keep_streams = np.concatenate([np.zeros(2 * hc), 2.5 * np.eye(hc).ravel()])
        for part in ("attn", "ffn"):
            yield self.norm(f"{prefix}.{part}_norm", self.dim)
            yield self.dense(f"{prefix}.hc_{part}_fn", (mixes, width), width**-0.5, dtype="F32")
            yield self.dense(f"{prefix}.hc_{part}_base", (mixes,), 0.5, keep_streams, "F32")
            yield self.dense(f"{prefix}.hc_{part}_scale", (3,), 0.1, [0.9, 0.5, 0.7], "F32")
        yield from self.attention(f"{prefix}.attn", layer)
        yield from self.moe(f"{prefix}.ffn", experts)

    def engram(self, layer: int, rows: int) -> Iterator[Tensor]:
        t = self.text
        prefix = f"layers.{layer}.engram"
        hc = t["hc_mult"]
        size = t["engram_head_dim"]
        columns = (t["engram_max_ngram_size"] - 1) * t["engram_n_heads"]
        yield from self.fp8(f"{prefix}.embed", rows, size, math.sqrt(size), tile_rows=1)
        for name in ("q_weight", "k_weight"):
            yield self.dense(f"{prefix}.{name}", (hc, self.dim), 0.3, 1.0)
        yield from self.fp8(f"{prefix}.wkv", (hc + 1) * self.dim, columns * size, 0.7)

    def output(self) -> Iterator[Tensor]:
        # The favoured successor scores about as high as the best of the other tokens.
        share = min(0.9, 1.5 * math.sqrt(2 * math.log(self.vocab) / self.dim))
        std = 2.0 / math.sqrt(self.dim)
        yield self.norm("norm", self.dim)
        yield self.successor_head("head.weight", "embed.weight", self.dim, std * share, std * math.sqrt(1 - share**2))

    def dspark(self, stage: int) -> Iterator[Tensor]:
        t = self.text
        d = self.dim
        prefix = f"mtp.{stage}"
        experts = t["dspark_n_routed_experts"] or t["n_routed_experts"]
        yield from self.block(prefix, t["num_hidden_layers"] + stage, experts)
        if stage == 0:
            yield from self.fp8(f"{prefix}.main_proj", d, d * len(t["dspark_target_layer_ids"]))
            yield self.norm(f"{prefix}.main_norm", d)
        if stage == t["num_nextn_predict_layers"] - 1:
            rank = t["dspark_markov_rank"]
            embed = f"{prefix}.markov_head.embed.weight"
            boost = 3.6 * math.sqrt(2 * math.log(self.vocab))
            yield self.norm(f"{prefix}.norm", d)
            yield self.dense(embed, (self.vocab, rank), 1.0)
            yield self.successor_head(f"{prefix}.markov_head.head.weight", embed, rank, boost / rank, 0.5 / rank**0.5)
            yield self.bf16(f"{prefix}.confidence_head.proj", 1, d + rank)

    def vision_tower(self, v: Json) -> Iterator[Tensor]:
        def affine(name: str, rows: int, cols: int) -> list[Tensor]:
            return [self.bf16(name, rows, cols), self.dense(f"{name}.bias", (rows,), 0.1)]

        width = v["hidden_size"]
        inner = v["intermediate_size"]
        yield from affine("vision.patch_embed.proj", width, 3 * v["patch_size"] ** 2)
        for prefix in (f"vision.blocks.{i}" for i in range(v["num_hidden_layers"])):
            yield from affine(f"{prefix}.attn.wqkv", 3 * width, width)
            yield from affine(f"{prefix}.attn.wo", width, width)
            yield self.bf16(f"{prefix}.mlp.w1", 2 * inner, width)
            yield self.bf16(f"{prefix}.mlp.w2", width, inner)
            yield self.norm(f"{prefix}.norm1", width)
            yield self.norm(f"{prefix}.norm2", width)
        yield self.norm("vision.norm", width)
        yield from affine("aligner.w1", self.dim, width * v["downsample_ratio"] ** 2)
        yield from affine("aligner.w2", self.dim, self.dim)

    def shards(self) -> dict[str, list[Tensor]]:
        """File name to tensors, grouped and ordered as in the release."""
        t = self.text
        inputs = [self.dense("embed.weight", (self.vocab, self.dim), 1.0)]
        if self.vision:
            inputs += [self.dense(f"image_{name}", (self.dim,), 1.0) for name in ("start", "end", "newline")]
        groups = [
            *([self.vision_tower(self.vision)] if self.vision else []),
            iter(inputs),
            *(self.block(f"layers.{i}", i, t["n_routed_experts"]) for i in range(t["num_hidden_layers"])),
            self.output(),
            *(self.dspark(stage) for stage in range(t["num_nextn_predict_layers"])),
        ]
        order = list(ITEM_BYTES)
        files = [sorted(group, key=lambda x: (order.index(x.dtype), x.name)) for group in groups]
        tables = zip(t["engram_layer_ids"], engram_rows(t), strict=True)
        files += [list(self.engram(layer, rows)) for layer, rows in tables]
        return {f"model-{i:05d}-of-{len(files):05d}.safetensors": file for i, file in enumerate(files, 1)}
