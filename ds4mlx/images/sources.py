"""Where images come from: paths, bytes and Pillow images. Messages hold each of them as a data URL."""

from __future__ import annotations

import base64
import os
import unicodedata
from collections.abc import Iterable, Mapping
from io import BytesIO, IOBase
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote_to_bytes

import PIL.Image

from ds4mlx.errors import InputError
from ds4mlx.images.canvas import Size
from ds4mlx.images.decoding import MAX_BYTES, UnusableImage, check_bytes, check_size, open_image, to_rgb

ImageSource = str | os.PathLike[str] | bytes | PIL.Image.Image

_ADDRESS = "it is an address, and ds4mlx fetches nothing", "Download it, and send the file or a data URL."


def image_part(source: ImageSource) -> dict[str, Any]:
    """The OpenAI-style content part for a path, bytes or a Pillow image. A file's bytes go into it unchanged."""
    return read_image(source)[0]


def read_image(source: ImageSource) -> tuple[dict[str, Any], Size]:
    """An image's content part, and its size when it is upright. Raises UnusableImage, with a file's name."""
    name = "The image"
    try:
        if isinstance(source, PIL.Image.Image):
            data = _as_png(source)
        elif isinstance(source, bytes | bytearray):
            data = bytes(source)
        elif isinstance(source, str) and source.startswith(("data:", "http://", "https://")):
            data = read_data_url(source)
        elif isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            data = _read(find_file(name))
        else:
            raise InputError(f"An image is a path, bytes or a Pillow image, not {type(source).__name__}.")
        picture = open_image(data)
        size = to_rgb(picture).size
    except UnusableImage as error:
        raise error.named(name) from None
    kind = "jpeg" if picture.format == "MPO" else str(picture.format).lower()
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}, size


def image_parts(sources: ImageSource | Iterable[ImageSource] | None) -> list[dict[str, Any]]:
    """The parts for one image, several or none."""
    if isinstance(sources, Iterable) and not isinstance(sources, str | bytes | bytearray | IOBase | Mapping):
        return [image_part(source) for source in sources]
    return [] if sources is None else [image_part(cast(ImageSource, sources))]


def read_data_url(url: str) -> bytes:
    """The bytes in a data URL, whatever type it claims for them. No other kind of URL is followed."""
    header, comma, payload = url.partition(",")
    if not (comma and header.lower().startswith("data:")):
        if header.lower().startswith(("http:", "https:", "file:")):
            raise UnusableImage(*_ADDRESS)
        raise UnusableImage("its data is missing", "Send it as a data URL: data:image/png;base64,...")
    check_bytes(len(payload) * 3 // 4 - 2)
    data = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    try:
        return base64.urlsafe_b64decode(data + b"==")  # which reads both alphabets, and ignores spare padding
    except ValueError:
        raise UnusableImage("its base64 data is damaged", "Send it again.") from None


def find_file(name: str) -> Path:
    """The file that a user means by a path, or else the path as it is.

    macOS writes a narrow no-break space before AM or PM in a screenshot's name, and typing or a terminal makes a plain
    space of it. So if there is no such file, the only one whose name looks the same will do.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111, as Path's own raises for an unknown user
    try:
        if path.exists():
            return path
        alike = [other for other in path.parent.iterdir() if _look(other.name) == _look(path.name)]
    except (OSError, ValueError):
        return path
    return alike[0] if len(alike) == 1 else path


def _look(name: str) -> str:
    return unicodedata.normalize("NFKC", name)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid path"
        raise UnusableImage(f"the file cannot be read ({cause})", "Check its path.") from None


def _as_png(picture: PIL.Image.Image) -> bytes:
    check_size(picture.size)
    file = BytesIO()
    to_rgb(picture).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()
