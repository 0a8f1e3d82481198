"""The image encoder: the embeddings of a prefill chunk's image positions, with a cache of recent images."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Generator, Mapping

import mlx.core as mx
import numpy as np

from ds4mlx.errors import InputError
from ds4mlx.images.processor import Image
from ds4mlx.layers.batch import Span
from ds4mlx.models.vision import VisionModel


class ImageEncoder:
    """Runs the vision model, and keeps up to `budget` bytes of its latest results.

    They serve the next chunk of an image that is cut in two, and any prompt that has a known image after new text.
    """

    def __init__(self, model: VisionModel, budget: int) -> None:
        self.model = model
        self.budget = budget
        self.encoded = 0  # how many images have gone through the tower
        self.nbytes = 0
        self._cache: OrderedDict[str, mx.array] = OrderedDict()  # by digest, the least recently used first

    def embed(self, span: Span, images: Mapping[int, Image]) -> Generator[None, None, mx.array]:
        """Returns a row for each of the span's image positions. `images` are its sequence's, by first position.

        It yields after each block of the tower, so that the scheduler can run other work in between.
        """
        wanted = span.positions[np.array(span.ids) < 0]
        starts = np.array([-1, *sorted(images)])
        owners = starts[np.searchsorted(starts, wanted, "right") - 1]
        parts = []
        for start in np.unique(owners).tolist():
            offsets = wanted[owners == start] - start
            if start not in images or offsets[-1] >= images[start].positions:
                raise InputError("This session no longer holds one of its images. Send the conversation again.")
            embeddings = yield from self._encode(images[start])
            parts.append(embeddings[int(offsets[0]) : int(offsets[-1]) + 1])
        return mx.concatenate(parts)

    def _encode(self, image: Image) -> Generator[None, None, mx.array]:
        if (embeddings := self._cache.get(image.digest)) is None:
            pixels = image.canvas(self.model.spec)
            yield
            embeddings = yield from self.model(pixels)
            self.encoded += 1
        self._cache[image.digest] = embeddings
        self._cache.move_to_end(image.digest)
        self.nbytes = sum(held.nbytes for held in self._cache.values())
        while self.nbytes > self.budget and len(self._cache) > 1:
            self.nbytes -= self._cache.popitem(last=False)[1].nbytes
        return embeddings
