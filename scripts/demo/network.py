"""DeepSeek-V4.1 for training: whole batches, no cache, and every sparse choice written as a mask over a dense product.

It shares no arithmetic with the engine, so each checks the other. Shapes: B sequences, T positions, H heads, N
compressed rows, and n streams of width d.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx
import numpy as np

from demo.storage import Parameters
from ds4mlx.config import Config, EngramSpec, LayerSpec, RopeSpec

HIDDEN = -1e9  # added to the scores of rows out of sight


@dataclass
class Pass:
    """What the layers of one forward pass leave for later layers, for the drafter and for the optimizer."""

    shift: mx.array  # [B, 1]: compressed rows are rotated as if they lay this much further back
    rows: mx.array = field(init=False)
    keys: mx.array = field(init=False)
    candidates: mx.array = field(init=False)
    selected: mx.array = field(init=False)
    taps: list[mx.array] = field(default_factory=list)
    index_losses: list[mx.array] = field(default_factory=list)
    loads: Parameters = field(default_factory=dict)  # each expert's share of the tokens, by the router's bias


class Network:
    def __init__(self, config: Config, parameters: Parameters, classes: np.ndarray) -> None:
        assert config.engram and config.draft and config.candidates
        self.config = config
        self.weights = parameters
        self.classes = classes
        self.engram = config.engram
        self.drafter = config.draft
        self.candidates = config.candidates

    def backbone(self, ids: np.ndarray, state: Pass) -> mx.array:
        """[B, T] ids to [B, T, d], the input of `logits`."""
        streams, read = self.embed(mx.array(ids))
        for i, layer in enumerate(self.config.layers):
            if i in self.engram.layer_ids:
                streams = self.recall(f"{layer.name}.engram", streams, engram_rows(self.engram, i, self.classes, ids))
            if i in self.drafter.taps:
                state.taps.append(streams.mean(-2))
            streams, read = self.block(layer, streams, read, partial(self.attention, layer, state), state)
        return (read @ streams).squeeze(-2)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.linear("head", self.norm("norm", hidden))

    def draft(self, state: Pass, anchors: mx.array, tokens: mx.array) -> tuple[mx.array, mx.array]:
        """Logits and confidences of a block after each of [B, A] positions, given its [B, A, block] true inputs."""
        first = self.drafter.stages[0].name
        last = self.drafter.stages[-1].name
        context = self.norm(f"{first}.main_norm", self.linear(f"{first}.main_proj", mx.concatenate(state.taps, -1)))
        slots = mx.where(mx.arange(tokens.shape[-1]) == 0, tokens, self.drafter.noise_token_id)
        streams, read = self.embed(slots.flatten(1))
        for stage in self.drafter.stages:
            attention = partial(self.draft_attention, stage, context, anchors)
            streams, read = self.block(stage, streams, read, attention, state)
        hidden = (read @ streams).reshape(*tokens.shape, -1)
        markov = self.weights[f"{last}.markov_head.embed.weight"][tokens]
        logits = self.linear("head", self.norm(f"{last}.norm", hidden)) + self.linear(
            f"{last}.markov_head.head", markov
        )
        features = mx.stop_gradient(mx.concatenate([hidden, markov], -1))
        return logits, self.linear(f"{last}.confidence_head.proj", features).squeeze(-1)

    def embed(self, ids: mx.array) -> tuple[mx.array, mx.array]:
        """[B, T, n, d] streams and the [1, n] vector that reads them."""
        n = self.config.hc_mult
        return mx.stack([self.weights["embed.weight"][ids]] * n, -2), mx.eye(1, n)

    def block(
        self,
        layer: LayerSpec,
        streams: mx.array,
        read: mx.array,
        attention: Callable[[mx.array], mx.array],
        state: Pass,
    ) -> tuple[mx.array, mx.array]:
        for part, function in ("attn", attention), ("ffn", partial(self.moe, layer, state)):
            y = function(self.norm(f"{layer.name}.{part}_norm", (read @ streams).squeeze(-2)))
            read, write, mix = self.coefficients(f"{layer.name}.hc_{part}", streams)
            streams = mx.concatenate([mix, write], -2).mT @ mx.concatenate([streams, y[..., None, :]], -2)
        return streams, read

    def coefficients(self, name: str, streams: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        n = self.config.hc_mult
        eps = self.config.hc_eps
        flat = streams.flatten(-2)
        scales = self.weights[f"{name}_scale"][mx.array([0] * n + [1] * n + [2] * n * n)]
        z = flat @ self.weights[f"{name}_fn"].T * self.inverse_rms(flat) * scales + self.weights[f"{name}_base"]
        read, write, mix = mx.split(mx.unflatten(z, -1, (-1, n)), [1, 2], -2)
        mix = mx.softmax(mix, -1) + eps
        for axis in [-2] + [-1, -2] * (self.config.hc_sinkhorn_iters - 1):
            mix = mix / (mix.sum(axis, keepdims=True) + eps)
        return mx.sigmoid(read) + eps, 2 * mx.sigmoid(write), mix

    def attention(self, layer: LayerSpec, state: Pass, x: mx.array) -> mx.array:
        name = f"{layer.name}.attn"
        positions = mx.arange(x.shape[1])[None]
        latent = self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", x))
        rows = self.window_rows(layer, x, positions)
        seen = self.in_window(positions, x.shape[1])
        if layer.compresses:
            self.compress(layer, state, x)
        if layer.indexes:
            scores = self.select(layer, state, mx.stop_gradient(x), mx.stop_gradient(latent))
        if layer.ratio:
            rows = mx.concatenate([rows, state.rows], 1)
            seen = mx.concatenate([mx.repeat(seen, len(x), 0), state.selected], -1)
        output, attended = self.attend(layer, latent, positions, rows, seen)
        if layer.indexes:
            # No gradient passes through a selection, so the indexer learns to imitate the attention that it serves.
            wanted = mx.stop_gradient(attended[..., x.shape[1] : -1].mean(2))
            state.index_losses.append((wanted * (mx.logsumexp(scores, -1, keepdims=True) - scores)).sum(-1).mean())
        return output

    def draft_attention(self, stage: LayerSpec, context: mx.array, anchors: mx.array, x: mx.array) -> mx.array:
        name = f"{stage.name}.attn"
        length = context.shape[1]
        slots = mx.arange(x.shape[1])
        blocks = slots // self.drafter.block_size
        positions = anchors[:, blocks] + 1 + slots % self.drafter.block_size
        rows = [self.window_rows(stage, context, mx.arange(length)[None]), self.window_rows(stage, x, positions)]
        seen = [self.in_window(anchors[:, blocks], length), mx.stack([blocks[:, None] == blocks] * len(x))]
        latent = self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", x))
        return self.attend(stage, latent, positions, mx.concatenate(rows, 1), mx.concatenate(seen, -1))[0]

    def window_rows(self, layer: LayerSpec, x: mx.array, positions: mx.array) -> mx.array:
        rows = self.norm(f"{layer.name}.attn.kv_norm", self.linear(f"{layer.name}.attn.wkv", x))
        return cached(rotate(rows, positions, layer.rope), "mxfp8")

    def in_window(self, positions: mx.array, length: int) -> mx.array:
        age = positions[..., None] - mx.arange(length)
        return (age >= 0) & (age < self.config.sliding_window)

    def attend(
        self, layer: LayerSpec, latent: mx.array, positions: mx.array, rows: mx.array, seen: mx.array
    ) -> tuple[mx.array, mx.array]:
        """The layer's output, and its [B, T, H, rows + 1] attention weights. The sink is a last row of zeros."""
        name = f"{layer.name}.attn"
        config = self.config
        queries = mx.unflatten(self.linear(f"{name}.wq_b", latent * config.head_dim**-0.5), -1, (-1, config.head_dim))
        queries = rotate(queries, positions[..., None], layer.rope)
        sink = mx.pad(self.weights[f"{name}.attn_sink"][:, None], [(0, 0), (rows.shape[1], 0)])
        mask = mx.pad(~seen * HIDDEN, [(0, 0), (0, 0), (0, 1)])[:, :, None]
        rows = mx.pad(rows, [(0, 0), (0, 1), (0, 0)])
        weights = mx.softmax(by_head(queries, rows.mT) + mask + sink, -1)
        heads = rotate(by_head(weights, rows), -positions[..., None], layer.rope).flatten(-2)
        groups = zip(
            heads.split(config.o_groups, -1), self.weights[f"{name}.wo_a.weight"].split(config.o_groups), strict=True
        )
        return self.linear(f"{name}.wo_b", mx.concatenate([piece @ band.T for piece, band in groups], -1)), weights

    def compress(self, layer: LayerSpec, state: Pass, x: mx.array) -> None:
        name = f"{layer.name}.attn"
        count = x.shape[1] // layer.ratio
        groups = mx.unflatten(x[:, : count * layer.ratio], 1, (count, layer.ratio))
        pooled = self.linear(f"{name}.compressor.wkv", groups)
        if layer.ratio > 1:
            pooled = pooled * mx.softmax(self.linear(f"{name}.compressor.wgate", groups), 2)
        latent = self.norm(f"{name}.compressor.norm", pooled.sum(2))
        keys = self.norm(f"{name}.indexer.k_norm", self.linear(f"{name}.indexer.wk", mx.stop_gradient(latent)))
        positions = mx.arange(count) * layer.ratio - state.shift
        state.rows = cached(rotate(latent, positions, layer.rope), "nvfp4")
        state.keys = cached(rotate(keys, positions, layer.rope), "mxfp4")

    def select(self, layer: LayerSpec, state: Pass, x: mx.array, latent: mx.array) -> mx.array:
        """Sets the [B, T, N] selection, and returns the scores behind it."""
        name = f"{layer.name}.attn.indexer"
        config = self.config
        positions = mx.arange(x.shape[1])[:, None]
        queries = mx.unflatten(self.linear(f"{name}.wq_b", latent), -1, (-1, config.index_head_dim))
        matches = mx.maximum(by_head(cached(rotate(queries, positions, layer.rope), "mxfp4"), state.keys.mT), 0)
        votes = self.linear(f"{name}.weights_proj", x) * (config.index_head_dim * config.index_n_heads) ** -0.5
        rows = mx.arange(state.keys.shape[1])
        newest = (positions + 1) // layer.ratio - 1
        visible = (rows <= newest) & (state.candidates if layer.candidates == "uses" else True)
        scores = (votes[:, :, None] @ matches).squeeze(2) + ~visible * HIDDEN
        if layer.candidates == "makes":
            size = self.candidates.block_size
            padded = mx.pad(scores, [(0, 0), (0, 0), (0, -len(rows) % size)], constant_values=HIDDEN)
            blocks = mx.unflatten(padded, -1, (-1, size)).max(-1)
            blocks = mx.where(mx.arange(blocks.shape[-1]) == newest // size, mx.inf, blocks)
            state.candidates = mx.repeat(best(blocks, self.candidates.topk_blocks), size, -1)[..., : len(rows)]
        state.selected = best(scores, config.index_topk) & visible
        return mx.where(visible, scores, -1e4)

    def moe(self, layer: LayerSpec, state: Pass, x: mx.array) -> mx.array:
        name = f"{layer.name}.ffn"
        flat = x.flatten(0, 1)
        scores = mx.sqrt(mx.logaddexp(self.linear(f"{name}.gate", flat), 0))
        chosen = best(scores + self.weights[f"{name}.gate.bias"], layer.experts_per_token)
        state.loads[f"{name}.gate.bias"] = chosen.mean(0)
        gains = self.config.routed_scaling_factor * scores * chosen / (scores * chosen).sum(-1, keepdims=True)
        # The one exception to masking: sorting tokens by expert on the host saves most of the model's arithmetic.
        experts, tokens = np.nonzero(np.array(chosen).T)
        batches = flat[mx.array(tokens)].split(np.searchsorted(experts, range(1, layer.experts)).tolist())
        routed = mx.concatenate(
            [self.expert(f"{name}.experts.{e}", rows) for e, rows in enumerate(batches) if len(rows)]
        )
        routed = routed * gains[mx.array(tokens), mx.array(experts)][:, None]
        return self.expert(f"{name}.shared_experts", flat).at[mx.array(tokens)].add(routed).reshape(x.shape)

    def expert(self, name: str, x: mx.array) -> mx.array:
        limit = self.config.swiglu_limit
        gate = mx.minimum(self.linear(f"{name}.w1", x), limit)
        up = mx.clip(self.linear(f"{name}.w3", x), -limit, limit)
        return self.linear(f"{name}.w2", gate * mx.sigmoid(gate) * up)

    def recall(self, name: str, streams: mx.array, rows: np.ndarray) -> mx.array:
        found = self.linear(f"{name}.wkv", self.weights[f"{name}.embed.weight"][mx.array(rows)].flatten(-2))
        keys, value = mx.unflatten(found, -1, (-1, streams.shape[-1])).split([self.config.hc_mult], -2)
        products = streams * keys * (self.weights[f"{name}.q_weight"] * self.weights[f"{name}.k_weight"])
        match = products.sum(-1, keepdims=True) * self.inverse_rms(streams) * self.inverse_rms(keys)
        root = mx.sqrt(mx.maximum(match.abs() / math.sqrt(streams.shape[-1]), 1e-6))
        return streams + mx.sigmoid(mx.where(match < 0, -root, root)) * value

    def linear(self, name: str, x: mx.array) -> mx.array:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name: str, x: mx.array) -> mx.array:
        return x * self.inverse_rms(x) * self.weights[f"{name}.weight"]

    def inverse_rms(self, x: mx.array) -> mx.array:
        return mx.rsqrt(x.square().mean(-1, keepdims=True) + self.config.rms_norm_eps)


def by_head(heads: mx.array, matrices: mx.array) -> mx.array:
    """[B, T, H, i] @ [B, i, o], as one product for each sequence."""
    return (heads.flatten(1, 2) @ matrices).reshape(*heads.shape[:3], -1)


def best(scores: mx.array, count: int) -> mx.array:
    """A mask of the `count` highest scores along the last axis."""
    chosen = mx.argpartition(-mx.stop_gradient(scores), min(count, scores.shape[-1]) - 1, -1)[..., :count]
    return mx.put_along_axis(mx.zeros(scores.shape, mx.bool_), chosen, mx.array(True), -1)


def cached(x: mx.array, mode: str) -> mx.array:
    """`x` as the cache rounds it, with the gradient of the identity."""
    exact = mx.stop_gradient(x)
    return x - exact + mx.dequantize(*mx.quantize(exact, mode=mode), mode=mode, dtype=mx.float32)


def rotate(x: mx.array, positions: mx.array, rope: RopeSpec) -> mx.array:
    """RoPE on the last `rope.dims` channels. `positions` broadcasts against the other axes."""
    pairs = np.arange(rope.dims // 2)
    frequencies = rope.theta ** (-2 * pairs / rope.dims)
    if yarn := rope.yarn:
        turns = yarn.original_max_position_embeddings / (2 * math.pi * np.array([yarn.beta_fast, yarn.beta_slow]))
        fast, slow = rope.dims * np.log(turns) / (2 * math.log(rope.theta))
        low = max(math.floor(fast), 0)
        high = min(math.ceil(slow), rope.dims - 1)
        ramp = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
        frequencies *= 1 - ramp + ramp / yarn.factor
    angles = positions[..., None] * mx.array(frequencies.repeat(2), mx.float32)
    quarter_turn = mx.array(np.kron(np.eye(len(pairs)), [[0, 1], [-1, 0]]), mx.float32)
    plain, turned = x.split([x.shape[-1] - rope.dims], -1)
    return mx.concatenate([plain, turned * mx.cos(angles) + turned @ quarter_turn * mx.sin(angles)], -1)


def engram_rows(spec: EngramSpec, layer: int, classes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """[B, T, columns]: the table rows that each token reads."""
    size = spec.max_ngram_size
    first = spec.layer_ids.index(layer) * spec.columns
    primes = (n for n in itertools.count(spec.vocab_size) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    moduli = np.array(list(itertools.islice(primes, first, first + spec.columns)))
    bound = (2**63 - 1) // spec.compressed_vocab_size // 2
    multipliers = 2 * np.random.default_rng(10007 * layer).integers(0, bound, size) + 1
    padded = classes[np.pad(ids, [(0, 0), (size - 1, 0)], constant_values=spec.pad_token_id)]
    recent = np.lib.stride_tricks.sliding_window_view(padded, size, -1)[..., ::-1]
    hashes = np.bitwise_xor.accumulate(recent * multipliers, -1)[..., 1:]
    return hashes.repeat(spec.n_heads, -1) % moduli + moduli.cumsum() - moduli
