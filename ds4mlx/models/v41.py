"""DeepSeek-V4.1-Flash."""

from __future__ import annotations

from ds4mlx.config import Config
from ds4mlx.layers.attention import AttentionKind
from ds4mlx.layers.compressor import Compressor, PoolingCompressor
from ds4mlx.layers.hyper import Collapse, HyperConnection
from ds4mlx.layers.indexer import Indexer
from ds4mlx.layers.linear import BuildContext
from ds4mlx.models.block import Architecture
from ds4mlx.quant.rows import q4e, q8


def architecture(config: Config) -> Architecture:
    attention = AttentionKind(
        window_format=q8(config.head_dim),
        row_format=q4e(config.head_dim),
        query_eps=None,
        compressor=_compressor,
        indexer=Indexer,
    )
    return Architecture(attention, HyperConnection, Collapse, markov_tables=("embed", "head"))


def _compressor(ctx: BuildContext, ratio: int) -> Compressor:
    return Compressor(ctx, ratio) if ratio == 1 else PoolingCompressor(ctx, ratio)
