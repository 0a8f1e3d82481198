"""From the bytes of an image file to upright RGB pixels, with Pillow."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.ImageSequence

from ds4mlx.errors import InputError
from ds4mlx.memo import caller_cache

MAX_PIXELS = 100_000_000
MAX_SIDE = 65_535
MAX_BYTES = 64 << 20
MAX_PIECES = 32  # the images that one file may become
FORMAT_NAMES = "PNG, JPEG, HEIC, WebP, AVIF, GIF, TIFF or BMP"

# Pillow opens a phone's two-picture JPEG as a JPEG, and then calls it MPO.
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BACKDROP = (253, 253, 253)  # behind transparent pixels, as in DeepSeek's own servers
_GREY_BACKDROP = (127, 127, 127)  # on which both white and black lines show
_NEAR_WHITE = 224
_SLICE_HEIGHT = 1536  # pixels, at the least
_SLICE_OVERLAP = 48  # so that each line of text is whole in one slice
_LIMITS = f"{MAX_PIXELS // 10**6} megapixels and {MAX_SIDE:,} a side"
_SHRINK = "Scale it down, as `sips -Z 4096 FILE --out small.jpg -s format jpeg` does."
_warning_filters = threading.Lock()


class UnusableImage(InputError):
    """An image that cannot be shown to the model. `reason` is a clause that a note can quote without the `remedy`."""

    def __init__(self, reason: str, remedy: str, name: str = "The image") -> None:
        super().__init__(f"{name} cannot be used: {reason}. {remedy}")
        self.reason = reason
        self.remedy = remedy

    def named(self, name: str) -> UnusableImage:
        """The same error, saying which image it is about."""
        return UnusableImage(self.reason, self.remedy, name)


class UnknownFormat(UnusableImage):
    """The error for a file that does not start as any image that we read."""


def open_image(data: bytes) -> PIL.Image.Image:
    """The image with only its header read, which is enough to refuse one that is too large."""
    check_bytes(len(data))
    formats = list(_FORMATS)
    if data[4:8] == b"ftyp":
        import pillow_heif  # here, so that only such a file loads the library

        pillow_heif.register_heif_opener()
        formats.append("HEIF")
    try:
        with _no_warnings():
            picture = PIL.Image.open(BytesIO(_without_compressed_metadata(data)), formats=formats)
    except PIL.Image.DecompressionBombError:
        raise UnusableImage(f"it is over the limits of {_LIMITS}", _SHRINK) from None
    except Exception:  # Pillow's readers raise many kinds
        reason = f"it is damaged, or not a {FORMAT_NAMES} file"
        raise UnknownFormat(reason, "Save it again in one of those formats.") from None
    check_size(picture.size)
    return picture


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise UnusableImage(f"it is over the limit of {MAX_BYTES >> 20} MiB", _SHRINK)


def check_size(size: tuple[int, int]) -> None:
    if not 0 < math.prod(size) <= MAX_PIXELS or max(size) > MAX_SIDE:
        raise UnusableImage(f"it is {size[0]:,} × {size[1]:,} pixels, and the limits are {_LIMITS}", _SHRINK)


def to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """The current frame as a viewer shows it: upright, in 8 bits, and with its transparent parts filled."""
    try:
        picture = picture.copy()  # reads the pixels, which is when Pillow finds that a file is cut short
    except Exception:
        raise UnusableImage("it is damaged or cut short", "Save or download it again.") from None
    with _no_warnings(), suppress(Exception):  # broken EXIF data is no reason to refuse whole pixels
        PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith(("I", "F")):
        picture = _to_8_bits(picture)
    if picture.mode == "LAB":
        raise UnusableImage("its colours are in CIELAB", "Save it again as RGB.")
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    overlay = picture.convert("RGBA")
    blended = PIL.Image.new("RGB", picture.size, _GREY_BACKDROP if _has_white_outline(overlay) else _BACKDROP)
    blended.paste(overlay, mask=overlay)
    return blended


def as_png(picture: PIL.Image.Image) -> bytes:
    file = BytesIO()
    picture.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def split_image(data: bytes) -> list[bytes]:
    """The files of the images that the model sees for one file: the pages of a TIFF, slices, or the file itself."""
    picture = open_image(data)
    has_pages = picture.format == "TIFF" and getattr(picture, "is_animated", False)
    return _pieces(data) if has_pages or _is_tall(picture) else [data]


@caller_cache(maxsize=16)  # a client sends its images again with every turn
def _pieces(data: bytes) -> list[bytes]:
    picture = open_image(data)
    if picture.format != "TIFF":
        return list(map(as_png, _slices(to_rgb(picture))))
    pieces: list[bytes] = []
    try:
        for page in PIL.ImageSequence.Iterator(picture):
            check_size(page.size)
            pieces += map(as_png, _slices(to_rgb(page)))
            if len(pieces) > MAX_PIECES:
                raise UnusableImage(f"it has more than {MAX_PIECES} pages", "Give a part of it.")
    except UnusableImage:
        raise
    except Exception:
        raise UnusableImage("it is damaged or cut short", "Save or download it again.") from None
    return pieces


def _is_tall(picture: PIL.Image.Image) -> bool:
    """Whether a picture is like the capture of a whole page, whose text would be too small to read on one canvas."""
    return picture.height > max(3 * picture.width, 2 * _SLICE_HEIGHT)


def _slices(picture: PIL.Image.Image) -> list[PIL.Image.Image]:
    if not _is_tall(picture):
        return [picture]
    count = min(math.ceil(picture.height / max(1.5 * picture.width, _SLICE_HEIGHT)), MAX_PIECES)
    step = (picture.height - _SLICE_OVERLAP) / count
    bounds = ((round(place * step), round((place + 1) * step) + _SLICE_OVERLAP) for place in range(count))
    return [picture.crop((0, top, picture.width, bottom)) for top, bottom in bounds]


def _has_white_outline(overlay: PIL.Image.Image) -> bool:
    """Whether much of what borders on an RGBA picture's transparent parts would vanish on near white."""
    visible = np.asarray(overlay.getchannel("A")) >= 64
    around = np.pad(visible, 1, mode="edge")
    outline = visible & ~(around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:])
    is_white = np.asarray(overlay.convert("L"))[outline] >= _NEAR_WHITE
    return bool(is_white.sum() > is_white.size / 4)


def _without_compressed_metadata(data: bytes) -> bytes:
    """A PNG file less its colour profile and compressed text. Pillow refuses the file if one of them is over 1 MiB."""
    if not data.startswith(_PNG_SIGNATURE):
        return data
    kept = bytearray(_PNG_SIGNATURE)
    start = len(kept)
    while (kind := data[start + 4 : start + 8]).isalpha():
        chunk = data[start : start + 12 + int.from_bytes(data[start : start + 4])]  # a length, a type, data and a CRC
        is_compressed_text = kind == b"iTXt" and chunk[8:].partition(b"\0")[2].startswith(b"\1")  # after its keyword
        if not (is_compressed_text or kind in (b"zTXt", b"iCCP")):
            kept += chunk
        start += len(chunk)
    return bytes(kept) + data[start:]


def _to_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Grey in 16 bits or in floats from 0 to 1, which Pillow's own conversion would clip or make black."""
    values = np.nan_to_num(np.asarray(picture))
    if picture.mode == "F":
        values = (values * 255 if values.max() <= 1 else values).round().astype(np.int64)
    if picture.mode in ("I", "F") and values.max() <= 255:  # modes that do not say what their range is
        return PIL.Image.fromarray(values.clip(0).astype(np.uint8))
    levels = np.round(np.arange(1 << 16) / 257).astype(np.uint8)
    if isinstance(transparent := picture.info.get("transparency"), int):
        levels[transparent] = _BACKDROP[0]
    return PIL.Image.fromarray(levels[values.clip(0, len(levels) - 1)])


@contextmanager
def _no_warnings() -> Iterator[None]:
    """Pillow warns of huge images and of odd EXIF data, both of which are dealt with here."""
    with _warning_filters, warnings.catch_warnings(action="ignore"):
        yield
