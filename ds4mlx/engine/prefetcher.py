"""What the runner can tell the pools of streamed experts about the work ahead."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from ds4mlx.layers.experts import StreamedExperts
from ds4mlx.layers.moe import HashRouter
from ds4mlx.models.block import Block


class ExpertPrefetcher:
    """With resident experts it does nothing."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._layers = [(b.ffn.gate, b.ffn.experts) for b in blocks if isinstance(b.ffn.experts, StreamedExperts)]
        self._hashed = [(gate, experts) for gate, experts in self._layers if isinstance(gate, HashRouter)]
        self._pools = {experts.pool for _, experts in self._layers}
        for (_, experts), (gate, following) in pairwise(self._layers):
            if not isinstance(gate, HashRouter):
                experts.lookahead = partial(following.watch, gate.choose)

    def begin_step(self, ids: Sequence[int] = ()) -> None:
        """End any prefill, and start on the experts that these token ids choose by themselves."""
        for pool in self._pools:
            if pool.prefilling:
                pool.rest()
        for gate, experts in self._hashed if ids else ():
            experts.pool.prefetch(set(experts.keys_of(gate.tid2eid[ids].ravel().tolist())) - {-1})

    def expect(self, layer: int, rows: int) -> None:
        """Prefill will soon take this many rows through a layer."""
        for gate, experts in self._layers[layer : layer + 1]:
            experts.pool.expect(experts.own, rows * gate.k * len(experts.held) // gate.projection.matrix.shape[0])
