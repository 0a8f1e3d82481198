"""Where attachments come from: paths, patterns, bytes, data URLs and Pillow images."""

from __future__ import annotations

import base64
import glob
import logging
import os
import unicodedata
from collections.abc import Iterable, Mapping
from io import IOBase
from pathlib import Path
from typing import cast
from urllib.parse import unquote_to_bytes

import PIL.Image

from ds4mlx.attachments.contents import (
    Attachment,
    ContentPart,
    ImageFile,
    UnreadableAttachment,
    is_pdf,
    is_text,
    read_contents,
    read_image,
)
from ds4mlx.attachments.folders import group_files
from ds4mlx.errors import InputError
from ds4mlx.images.decoding import MAX_BYTES, UnusableImage, as_png, check_size, to_rgb
from ds4mlx.units import counted

Source = str | os.PathLike[str] | bytes | PIL.Image.Image

MAX_FILES = 1000  # of one folder or pattern

_URLS = "data:", "http://", "https://"
_NAMED_OMISSIONS = 5

log = logging.getLogger("ds4mlx")


def read_attachment(source: Source, name: str | None = None) -> Attachment:
    """Read a file, a folder, a glob pattern, a file's bytes or a Pillow image. Raises InputError."""
    if isinstance(source, str | os.PathLike) and not os.fspath(source).startswith(_URLS):
        path = find_file(os.fspath(source))
        if os.path.isdir(path) or (glob.has_magic(str(path)) and not os.path.lexists(path)):  # noqa: PTH112
            return _read_group(Path(os.path.normpath(path.absolute())))
        return read_contents(_read_file(path), name or path.name)
    return read_contents(_bytes_of(source), name or "attachment")


def read_and_log(source: Source, name: str | None = None) -> Attachment:
    """`read_attachment` for a caller that has no other way to tell its user what is left out."""
    attachment = read_attachment(source, name)
    if attachment.notice:
        log.warning("%s", attachment.notice)
    return attachment


def read_attachments(sources: Source | Iterable[Source] | None) -> list[Attachment]:
    """Read one source, several or none, and log what is left out of them."""
    if isinstance(sources, Iterable) and not isinstance(sources, str | bytes | bytearray | IOBase | Mapping):
        return [read_and_log(source) for source in sources]
    return [] if sources is None else [read_and_log(cast(Source, sources))]


def file_parts(source: Source, name: str | None = None) -> list[ContentPart]:
    """The OpenAI-style content parts for a text file, a PDF, an image or a folder."""
    return read_and_log(source, name).parts


def image_part(source: Source) -> ContentPart:
    """The OpenAI-style content part for an image. A file's bytes go into it unchanged."""
    is_path = isinstance(source, str | os.PathLike) and not os.fspath(source).startswith(_URLS)
    name = str(source) if is_path else "The image"
    try:
        return read_image(_read_file(find_file(name)) if is_path else _bytes_of(source), name).parts[0]
    except UnusableImage as error:
        raise error.named(name) from None


def find_file(name: str) -> Path:
    """The file that a user means by a path, or else the path as it is.

    macOS writes a narrow no-break space before AM or PM in a screenshot's name, and typing or a terminal makes a plain
    space of it. So if there is no such file, the only one whose name looks the same will do.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111, as Path's own raises for an unknown user
    try:
        if path.exists():
            return path
        look = unicodedata.normalize("NFKC", path.name)
        alike = [other for other in path.parent.iterdir() if unicodedata.normalize("NFKC", other.name) == look]
    except (OSError, ValueError):
        return path
    return alike[0] if len(alike) == 1 else path


def read_data_url(url: str, name: str = "The attachment") -> bytes:
    """The bytes in a data URL, whatever type it claims for them. No other kind of URL is followed."""
    header, comma, payload = url.partition(",")
    if header.lower().startswith(("http:", "https:", "file:")):
        remedy = "Download it, and send the file or a data URL."
        raise UnreadableAttachment(name, "it is an address, and ds4mlx fetches nothing", remedy)
    if not (comma and header.lower().startswith("data:")):
        raise UnreadableAttachment(name, "its data is missing", "Send it as a data URL: data:TYPE;base64,...")
    if len(payload) * 3 // 4 - 2 > MAX_BYTES:
        raise UnreadableAttachment(name, f"it is over the limit of {MAX_BYTES >> 20} MiB", "Send a smaller file.")
    data = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    try:
        return base64.urlsafe_b64decode(data + b"==")  # which reads both alphabets, and ignores spare padding
    except ValueError:
        raise UnreadableAttachment(name, "its base64 data is damaged", "Send it again.") from None


def _bytes_of(source: Source) -> bytes:
    if isinstance(source, PIL.Image.Image):
        check_size(source.size)
        return as_png(to_rgb(source))
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, str):
        return read_data_url(source)
    raise InputError(f"An attachment is a path, bytes or a Pillow image, not {type(source).__name__}.")


def _read_file(path: Path, limit: int = MAX_BYTES) -> bytes:
    """A file's bytes, up to one more than the limit."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid path"
        raise UnreadableAttachment(str(path), cause, "Check its path.") from None


def _read_group(path: Path) -> Attachment:
    """The files of a folder or a pattern, named from the folder that they share. A folder's images are left out."""
    files = set()
    for file in group_files(path):
        files.add(file)
        if len(files) > MAX_FILES:
            raise InputError(f"{path} has more than {MAX_FILES:,} files. Name a part of it, such as src/*.py.")
    is_folder = path.is_dir()
    root = path.parent if is_folder or not files else Path(os.path.commonpath([file.parent for file in files]))
    read: list[Attachment] = []
    skipped = []
    size = 0
    for file in sorted(files):
        name = str(file.relative_to(root))
        if attachment := _read_member(file, name, with_images=not is_folder):
            read.append(attachment)
            size += sum(len(item.data if isinstance(item, ImageFile) else item) for item in attachment.contents)
        else:
            skipped.append(name)
        if size > MAX_BYTES:
            raise InputError(f"{path} is too large: the limit is {MAX_BYTES >> 20} MiB. Name a part of it.")
    if not read:
        raise InputError(
            f"{path} has no text files that can be read, apart from any that are hidden or that git ignores. "
            "Name the files themselves, or images by a pattern such as *.png."
        )
    notices = [attachment.notice for attachment in read if attachment.notice][:_NAMED_OMISSIONS]
    if skipped:
        names = ", ".join(skipped[:_NAMED_OMISSIONS])
        if len(skipped) > _NAMED_OMISSIONS:
            names += f" and {len(skipped) - _NAMED_OMISSIONS:,} more"
        notices.append(f"Left out as empty, unreadable, too large or not text: {names}.")
    contents = tuple(item for attachment in read for item in attachment.contents)
    return Attachment(path.name, counted(len(read), "file"), contents, " ".join(notices))


def _read_member(file: Path, name: str, with_images: bool) -> Attachment | None:
    try:
        start = _read_file(file, limit=8192)
        if with_images or is_text(start) or is_pdf(start):
            attachment = read_contents(_read_file(file), name)
            return attachment if with_images or not attachment.has_images else None
    except InputError:
        pass
    return None
