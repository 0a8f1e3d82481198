"""DeepSeek-V4-Flash."""

from __future__ import annotations

from ds4mlx.config import Config
from ds4mlx.layers.attention import AttentionKind
from ds4mlx.layers.compressor import PositionalCompressor
from ds4mlx.layers.hyper import DirectHyperConnection, LearnedCollapse
from ds4mlx.layers.indexer import CompressingIndexer
from ds4mlx.models.block import Architecture
from ds4mlx.quant.rows import q8


def architecture(config: Config) -> Architecture:
    row = q8(config.head_dim, block=64, tail=config.layers[0].rope.dims)  # the rotary channels stay BF16
    attention = AttentionKind(
        window_format=row,
        row_format=row,
        query_eps=config.rms_norm_eps,
        compressor=PositionalCompressor,
        indexer=CompressingIndexer,
    )
    return Architecture(attention, DirectHyperConnection, LearnedCollapse, markov_tables=("markov_w1", "markov_w2"))
