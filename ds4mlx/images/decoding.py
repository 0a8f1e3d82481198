"""From the bytes of an image file to upright RGB pixels, with Pillow."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
import PIL.Image
import PIL.ImageOps

from ds4mlx.errors import InputError

MAX_SIDE = 8192
MAX_BYTES = 64 << 20

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow opens a phone's two-picture JPEG as a JPEG, and then calls it MPO
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BACKDROP = (253, 253, 253)  # behind transparent pixels, as in DeepSeek's own servers
_SHRINK = f"Scale it down, as `sips -Z {MAX_SIDE // 2} FILE --out small.jpg -s format jpeg` does."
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


def open_image(data: bytes) -> PIL.Image.Image:
    """The image with only its header read, which is enough to refuse one that is too large."""
    check_bytes(len(data))
    try:
        with _no_warnings():
            picture = PIL.Image.open(BytesIO(_without_compressed_metadata(data)), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise UnusableImage(f"it is over the limit of {MAX_SIDE:,} pixels a side", _SHRINK) from None
    except Exception:  # Pillow's readers raise many kinds
        if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS:
            remedy = "Convert it, as `sips -s format jpeg FILE --out photo.jpg` does."
            raise UnusableImage("it is a HEIC file", remedy) from None
        reason = "it is damaged, or not a PNG, JPEG, WebP or GIF file"
        raise UnusableImage(reason, "Save it again in one of those formats.") from None
    check_size(picture.size)
    return picture


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise UnusableImage(f"it is over the limit of {MAX_BYTES >> 20} MiB", _SHRINK)


def check_size(size: tuple[int, int]) -> None:
    if not 0 < min(size) <= max(size) <= MAX_SIDE:
        raise UnusableImage(f"it is {size[0]:,} × {size[1]:,} pixels, and the limit is {MAX_SIDE:,} a side", _SHRINK)


def to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """The current frame as a viewer shows it: upright, in 8 bits, and with transparent parts on near white."""
    try:
        picture = picture.copy()  # reads the pixels, which is when Pillow finds that a file is cut short
    except Exception:
        raise UnusableImage("it is damaged or cut short", "Save or download it again.") from None
    with _no_warnings(), suppress(Exception):  # broken EXIF data is no reason to refuse whole pixels
        PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):
        picture = _to_8_bits(picture)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    overlay = picture.convert("RGBA")
    blended = PIL.Image.new("RGB", picture.size, _BACKDROP)
    blended.paste(overlay, mask=overlay)
    return blended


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
    """16-bit grey, which Pillow's own conversion would clip at 255."""
    values = np.asarray(picture)
    levels = np.round(np.arange(1 << 16) / 257).astype(np.uint8)
    if isinstance(transparent := picture.info.get("transparency"), int):
        levels[transparent] = _BACKDROP[0]
    return PIL.Image.fromarray(levels[values.clip(0, len(levels) - 1)])


@contextmanager
def _no_warnings() -> Iterator[None]:
    """Pillow warns of huge images and of odd EXIF data, both of which are dealt with here."""
    with _warning_filters, warnings.catch_warnings(action="ignore"):
        yield
