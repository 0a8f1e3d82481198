"""The image encoder: the embeddings of a prefill chunk's image positions, with a cache of recent images."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Generator
from concurrent.futures import Executor, wait

import mlx.core as mx
import numpy as np

from ds4mlx.errors import InputError
from ds4mlx.images.processor import Image, Images
from ds4mlx.layers.batch import Span
from ds4mlx.models.vision import VisionModel

_POLL_SECONDS = 0.005


class ImageEncoder:
    """The runner of the vision model, which keeps up to `budget` bytes of its latest results.

    They serve the next chunk of an image that is cut in two, and any prompt that has a known image after new text.
    Files are decoded on `threads`, as a large one would hold up every reply for a second.
    """

    def __init__(self, model: VisionModel, budget: int, threads: Executor) -> None:
        self.model = model
        self.budget = budget
        self.encoded = 0  # how many images have gone through the tower
        self._threads = threads
        self._cache: OrderedDict[str, mx.array] = OrderedDict()  # by digest, the least recently used first

    @property
    def nbytes(self) -> int:
        return sum(embeddings.nbytes for embeddings in self._cache.values())

    def embed(self, span: Span, images: Images) -> Generator[None, None, mx.array]:
        """Returns a row for each of the span's image positions. `images` are those of its sequence.

        It yields after each block of the tower, so that the scheduler can run other work in between.
        """
        wanted = span.positions[np.array(span.ids) < 0]
        starts = np.array([-1, *sorted(images)])
        owners = starts[np.searchsorted(starts, wanted, "right") - 1]
        parts = []
        for start in np.unique(owners).tolist():
            offsets = wanted[owners == start] - start
            if start not in images or offsets[-1] >= images[start].positions:
                raise InputError("This session no longer holds one of its images. Send its messages again.")
            embeddings = yield from self._encode(images[start])
            parts.append(embeddings[int(offsets[0]) : int(offsets[-1]) + 1])
        return mx.concatenate(parts)

    def clear(self) -> None:
        self._cache.clear()

    def _encode(self, image: Image) -> Generator[None, None, mx.array]:
        if (embeddings := self._cache.get(image.digest)) is None:
            canvas = self._threads.submit(image.canvas, self.model.spec)
            while not wait([canvas], _POLL_SECONDS).done:
                yield
            embeddings = yield from self.model(canvas.result())
            self.encoded += 1
        self._cache[image.digest] = embeddings
        self._cache.move_to_end(image.digest)
        while self.nbytes > self.budget and len(self._cache) > 1:
            self._cache.popitem(last=False)
        return embeddings
