"""A group of positions pooled into one latent."""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.metal.op import Op


def pool(
    members: mx.array, values: mx.array, gates: mx.array, ape: mx.array | None, norm: mx.array, eps: float
) -> mx.array:
    """For each group, the normed sum of its members' values under a softmax of their gates, channel by channel.

    `members`, int32 [groups, size], are rows of the float32 `values` and `gates`; -1 is no member. Member i adds row
    i % len(ape) of `ape` to its gates. Where the rows are twice as wide as `norm`, groups overlap: the first half of
    the members give their first half of the channels, the others their second. Returns [groups, width] like `norm`.
    """
    size, width = members.shape[1], len(norm)
    values, gates = values[members], gates[members]
    if ape is not None:
        gates = gates + mx.tile(ape, (size // len(ape), 1))
    if values.shape[2] > width:
        half = size // 2
        values, gates = (mx.concatenate([a[:, :half, :width], a[:, half:, width:]], axis=1) for a in (values, gates))
    shares = mx.softmax(mx.where(members[..., None] >= 0, gates, -mx.inf), axis=1)
    return mx.fast.rms_norm((shares * values).sum(axis=1), norm.astype(mx.float32), eps).astype(norm.dtype)


POOL = Op(pool, row_args=1)
