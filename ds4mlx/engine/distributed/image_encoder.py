"""Images over several ranks. Rank 0 encodes them, so no other rank needs their files or the tower's memory."""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import Executor

import mlx.core as mx

from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.image_encoder import ImageEncoder
from ds4mlx.images.processor import Images
from ds4mlx.layers.batch import Span
from ds4mlx.models.vision import VisionModel


class DistributedImageEncoder(ImageEncoder):
    """An encoder that gives every rank the embeddings of rank 0, and yields just as often on each."""

    def __init__(self, model: VisionModel, budget: int, threads: Executor, ranks: Ranks) -> None:
        super().__init__(model, budget, threads)
        self._ranks = ranks

    def embed(self, span: Span, images: Images) -> Generator[None, None, mx.array]:
        return self._receive() if self._ranks.rank else self._send(super().embed(span, images))

    def _send(self, work: Generator[None, None, mx.array]) -> Generator[None, None, mx.array]:
        while True:
            try:
                next(work)
            except StopIteration as finished:
                self._ranks.broadcast_object(finished.value.shape)
                return self._ranks.broadcast(finished.value)
            self._ranks.broadcast_object(None)
            yield

    def _receive(self) -> Generator[None, None, mx.array]:
        while not (shape := self._ranks.broadcast_object(list[int]())):
            yield
        return self._ranks.broadcast(mx.zeros(shape, self.model.dtype))
