"""The canvas: the whole number of patches onto which an image is fitted, and the positions that it takes."""

from __future__ import annotations

import math

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ds4mlx.config import VisionSpec

Size = tuple[int, int]
"""A width and a height, in pixels."""

_GREY = (127, 127, 127)


def count_positions(spec: VisionSpec, canvas: Size) -> int:
    """One for each group of patches, a newline after each row of groups, and a start and an end."""
    width, height = canvas
    return math.ceil(height / spec.group_size) * (math.ceil(width / spec.group_size) + 1) + 2


def canvas_size(spec: VisionSpec, size: Size) -> Size:
    """The canvas for an image: at least `min_pixels`, and at most `max_image_tokens` positions.

    The order of the floating-point operations is DeepSeek's. Another gives a different canvas for some sizes.
    """
    patch = spec.patch_size
    group = spec.group_size
    height: float = size[1]
    width: float = min(size[0], height * spec.max_wh_ratio)
    if width * height < spec.min_pixels:
        scale = math.sqrt(spec.min_pixels / (width * height))
        width = int(width * scale)
        height = int(height * scale)
    canvas = patch * math.ceil(width / patch), patch * math.ceil(height / patch)
    if count_positions(spec, canvas) <= spec.max_image_tokens:
        return canvas

    room = spec.max_image_tokens - 2
    aspect = height / width
    columns = math.sqrt(room / aspect + 0.25) - 0.5
    rows = columns * aspect
    if columns < 1:
        return group, room // 2 * group
    if rows < 1:
        return (room - 1) * group, group
    scale = min(int(columns) * group / width, int(rows) * group / height)
    return patch * int(width * scale / patch), patch * int(height * scale / patch)


def draw_canvas(spec: VisionSpec, picture: PIL.Image.Image) -> NDArray[np.uint8]:
    """An RGB image, scaled to fit its canvas and centred on grey: [height, width, 3]."""
    width, height = canvas_size(spec, picture.size)
    if picture.width >= picture.height * spec.max_wh_ratio:
        fitted = width, height
    elif picture.width / picture.height > width / height:
        fitted = width, max(1, round(picture.height / picture.width * width))
    else:
        fitted = max(1, round(picture.width / picture.height * height)), height
    canvas = PIL.Image.new("RGB", (width, height), _GREY)
    corner = round((width - fitted[0]) / 2), round((height - fitted[1]) / 2)
    canvas.paste(picture.resize(fitted, PIL.Image.Resampling.BICUBIC), corner)
    return np.asarray(canvas)
