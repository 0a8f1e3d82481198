"""A group of positions pooled into one latent."""

from __future__ import annotations

from collections.abc import Iterator

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import Launch, Launcher, Shape, threads_for
from ds4mlx.metal.op import Arguments, Op


def pool(
    members: mx.array, values: mx.array, gates: mx.array, ape: mx.array | None, norm: mx.array, eps: float
) -> mx.array:
    """For each group, the normed sum of its members' values under a softmax of their gates, channel by channel.

    `members`, int32 [groups, size], are rows of the float32 `values` and `gates`; -1 is no member. Member i adds row
    i % len(ape) of `ape` to its gates. Where the rows are twice as wide as `norm`, groups overlap: the first half of
    the members give their first half of the channels, the others their second. Returns [groups, width] like `norm`.
    """
    size = members.shape[1]
    width = len(norm)
    values = values[members]
    gates = gates[members]
    if ape is not None:
        gates = gates + mx.tile(ape, (size // len(ape), 1))
    if values.shape[2] > width:
        half = size // 2
        values, gates = (mx.concatenate([a[:, :half, :width], a[:, half:, width:]], axis=1) for a in (values, gates))
    shares = mx.softmax(mx.where(members[..., None] >= 0, gates, -mx.inf), axis=1)
    return mx.fast.rms_norm((shares * values).sum(axis=1), norm.astype(mx.float32), eps).astype(norm.dtype)


def _launch(
    gpu: Launcher,
    members: mx.array,
    values: mx.array,
    gates: mx.array,
    ape: mx.array | None,
    norm: mx.array,
    eps: float,
) -> mx.array:
    launch = gpu(_plan, members.shape, values.shape[1], 0 if ape is None else len(ape), len(norm), norm.dtype, eps)
    return launch([members, values, gates, norm] if ape is None else [members, values, gates, norm, ape])[0]


def _plan(shape: Shape, stride: int, period: int, width: int, dtype: mx.Dtype, eps: float) -> Launch:
    groups, size = shape
    threads = threads_for(width // 4)
    sizes = {"MEMBERS": size, "STRIDE": stride, "PERIOD": period, "WIDTH": width, "THREADS": threads}
    return Launch(
        "pool",
        inputs=("members", "values", "gates", "norm") + (("ape",) if period else ()),
        outputs={"pooled": ((groups, width), dtype)},
        constants={**sizes, "T": dtype, "NORM_EPS": eps},
        threadgroups=(groups, 1, 1),
        threads=threads,
    )


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    positional = config.generation.compressor == "positional"
    for ratio, indexes in sorted({(layer.ratio, layer.indexes) for layer in config.layers if layer.compresses}):
        if ratio == 1:
            continue
        overlap = 2 if positional and indexes else 1
        for width in (config.head_dim, config.index_head_dim)[:overlap]:
            members = draw.ids(rows, overlap * ratio, 3 * ratio)
            values, gates = (draw.normal(3 * ratio, overlap * width) for _ in range(2))
            ape = draw.normal(ratio, overlap * width) if positional else None
            yield members, values, gates, ape, draw.normal(width, dtype=dtype, mean=1, spread=0.2), config.rms_norm_eps


POOL = Op(pool, row_args=1, launch=_launch, examples=_examples, both_phases=True, activations=(1, 2), version=2)
