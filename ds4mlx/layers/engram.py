"""Engram: a memory of n-grams. Its tables stay on disk, and the rows to read follow from the token ids alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.checkpoint.rows import PendingRows
from ds4mlx.config import EngramSpec
from ds4mlx.errors import CheckpointError
from ds4mlx.layers.batch import Batch
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.hyper import Streams
from ds4mlx.layers.linear import Linear
from ds4mlx.layers.module import Module, compiled_for_decode


class NgramHash:
    """The hash from n-grams to rows of one layer's table. Each column works modulo a prime, and owns that many rows."""

    def __init__(self, spec: EngramSpec, layer: int, classes: NDArray[np.integer]) -> None:
        self.spec = spec
        self.classes = classes.astype(np.int64)
        place = spec.layer_ids.index(layer)
        count = spec.compressed_vocab_size
        primes = (n for n in itertools.count(max(spec.vocab_size, 2)) if _is_prime(n))
        self.primes = np.fromiter(itertools.islice(primes, place * spec.columns, (place + 1) * spec.columns), np.int64)
        self.offsets = np.cumsum(self.primes) - self.primes
        bound = (2**63 - 1) // count // 2  # so that no product overflows
        self.multipliers = 2 * np.random.default_rng(10007 * layer).integers(0, bound, spec.max_ngram_size) + 1
        if classes.max() + 1 != count:
            raise CheckpointError(
                f"tokenizer.json has {classes.max() + 1} token classes, but the Engram tables were made for {count}. "
                "Use the tokenizer that came with these weights."
            )
        if self.primes.sum() != spec.num_embeddings[place]:
            raise CheckpointError(
                "engram_num_embeddings in config.json does not fit its other sizes. Download it again."
            )

    def __call__(self, before: Sequence[int], ids: Sequence[int]) -> NDArray[np.int64]:
        """[len(ids), columns] for `ids` that follow the tokens `before`, of which the last few are enough.

        An image position counts as padding.
        """
        back = self.spec.max_ngram_size - 1
        known = [*[self.spec.pad_token_id] * back, *before[-back:]][-back:]
        tokens = np.array([*known, *ids])
        classes = self.classes[np.where(tokens < 0, self.spec.pad_token_id, tokens)]
        ngrams = classes[np.arange(len(ids))[:, None] + np.arange(back, -1, -1)]  # the newest token first
        hashes = np.bitwise_xor.accumulate(ngrams * self.multipliers, axis=1)[:, 1:]
        return hashes.repeat(self.spec.n_heads, axis=1) % self.primes + self.offsets


class Engram(Module):
    """The n-gram memory of one layer. It adds a value from its table to each stream, gated by a key from the table."""

    def __init__(self, ctx: BuildContext, hash: NgramHash) -> None:
        super().__init__(ctx.ops)
        self.dtype = ctx.dtype
        self.eps = ctx.config.rms_norm_eps
        self.hash = hash
        self.embed = ctx.weights.rows("embed")
        self.wkv = Linear(ctx, "wkv")
        self.weight = ctx.array("q_weight") * ctx.array("k_weight")
        mx.eval(self.weight)

    def __call__(self, streams: Streams, batch: Batch, rows: NDArray[np.float32]) -> Streams:
        """`rows` [text tokens, columns, width] is from `read`, of this batch or of a longer one with the same end.

        Image positions get rows of zeros, whose value is zero, so their streams pass unchanged. So does `pre`.
        """
        if batch.has_images:
            rows = _with_zeros_for_images(rows, batch)
        rows = rows[-len(batch) :]
        embedded = mx.array(rows.reshape(len(rows), -1), self.dtype)
        return Streams(self._update(embedded, streams), streams.pre)

    def read(self, batch: Batch) -> PendingRows:
        """Start reading the batch's rows of the table from disk. No n-gram crosses from one sequence to another."""
        rows = np.concatenate([self.hash(span.before, span.ids) for span in batch.spans])
        return self.embed.read(rows[np.array(batch.ids) >= 0] if batch.has_images else rows)

    @compiled_for_decode
    def _update(self, embedded: mx.array, streams: Streams) -> mx.array:
        return self.ops.engram_gate(streams.materialize(self.ops), self.wkv(embedded), self.weight, self.eps)


def _with_zeros_for_images(rows: NDArray[np.float32], batch: Batch) -> NDArray[np.float32]:
    text = np.flatnonzero(np.array(batch.ids) >= 0)
    padded = np.zeros((len(batch), *rows.shape[1:]), rows.dtype)
    padded[text] = rows[len(rows) - len(text) :]
    return padded


def _is_prime(n: int) -> bool:
    return all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
