"""Images as prompts hold them, and the processor that makes them from files' bytes.

The model gives every position of every image one token id, so its ids cannot tell two pictures apart. Inside the engine
those positions have negative ids instead, made from a digest of the canvas. Whatever compares ids then compares
pictures too, and the sign is the mask that the router and Engram need.
"""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ds4mlx.config import VisionSpec
from ds4mlx.images.canvas import Size, count_positions, draw_canvas
from ds4mlx.images.decoding import UnusableImage, open_image, to_rgb
from ds4mlx.memo import current_caller

_LOW_DETAIL = (512, 512)
_REMEMBERED = 4096  # images, at a few hundred bytes each


@dataclass(frozen=True)
class Image:
    """A checked image. It holds its file, which is smaller than its pixels and is what a session saves."""

    data: bytes = field(repr=False)
    low_detail: bool
    size: Size  # of the upright picture
    digest: str  # of the canvas and its size
    positions: int

    @property
    def ids(self) -> list[int]:
        """The negative id of each position. The first, whose embedding is the same in all images, differs too."""
        words = np.frombuffer(hashlib.shake_256(self.digest.encode()).digest(4 * self.positions), "<i4")
        return (words | np.int32(-(2**31))).tolist()

    def canvas(self, spec: VisionSpec) -> NDArray[np.uint8]:
        """The pixels that the tower reads, decoded anew: [height, width, 3]."""
        return _canvas(spec, to_rgb(open_image(self.data)), self.low_detail)


Images = Mapping[int, Image]
"""The images of a prompt or a sequence, by their first position."""


class ImageProcessor:
    """The maker of one model's images. An agent resends its images, so a file is decoded once for each caller."""

    def __init__(self, spec: VisionSpec) -> None:
        self.spec = spec
        self._seen: OrderedDict[tuple[str, bytes, bool], Image | tuple[str, str]] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, data: bytes, low_detail: bool = False) -> Image:
        """The image in a file's bytes. With `low_detail` it is first shrunk. Raises UnusableImage."""
        key = current_caller.get(), hashlib.sha256(data).digest(), low_detail
        with self._lock:  # held while decoding, so that many callers never hold many large pictures at once
            image = self._seen.pop(key, None) or self._describe(data, low_detail)
            self._seen[key] = image
            if len(self._seen) > _REMEMBERED:
                self._seen.popitem(last=False)
        if not isinstance(image, Image):
            raise UnusableImage(*image)
        return replace(image, data=data)

    def _describe(self, data: bytes, low_detail: bool) -> Image | tuple[str, str]:
        """The image without its data, or else the reason and the remedy of its refusal."""
        try:
            picture = to_rgb(open_image(data))
        except UnusableImage as error:
            return error.reason, error.remedy
        size = picture.size
        pixels = _canvas(self.spec, picture, low_detail)
        height, width, _ = pixels.shape
        digest = hashlib.sha256(f"{width}x{height}".encode() + pixels.tobytes()).hexdigest()
        return Image(b"", low_detail, size, digest, count_positions(self.spec, (width, height)))


def _canvas(spec: VisionSpec, picture: PIL.Image.Image, low_detail: bool) -> NDArray[np.uint8]:
    if low_detail:
        picture.thumbnail(_LOW_DETAIL, PIL.Image.Resampling.BICUBIC, reducing_gap=None)
    return draw_canvas(spec, picture)
