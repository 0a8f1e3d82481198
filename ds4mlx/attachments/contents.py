"""From the bytes of a file to what the model reads. The content decides what a file is, never its name."""

from __future__ import annotations

import base64
import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from ds4mlx.attachments.pdf import UnreadablePdf, read_pdf
from ds4mlx.errors import InputError
from ds4mlx.images.decoding import FORMAT_NAMES, MAX_BYTES, UnknownFormat, UnusableImage, open_image, to_rgb
from ds4mlx.units import counted, format_bytes

MAX_TEXT_BYTES = 16_000_000
"""About four times what the longest context, a million tokens, can hold."""

_UTF_16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE

ContentPart = dict[str, Any]
"""A part of a message's content, in the form of OpenAI's Chat Completions."""


class UnreadableAttachment(InputError):
    """A file that cannot be shown to the model. `reason` is a clause that a note can quote without the `remedy`."""

    def __init__(self, name: str, reason: str, remedy: str) -> None:
        super().__init__(f"{name} cannot be read: {reason}. {remedy}")
        self.reason = reason
        self.remedy = remedy


class ImageFile(NamedTuple):
    """The bytes of an image file that is known to decode."""

    data: bytes
    media_type: str

    @property
    def part(self) -> ContentPart:
        url = f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}


@dataclass(frozen=True)
class Attachment:
    """A file, a folder or a pattern of files that has been read."""

    name: str
    summary: str  # for the user, such as "12 pages"
    contents: tuple[str | ImageFile, ...]  # each text opens with the name of its file
    notice: str = ""  # sentences that tell the user what the model does not get, or may get wrongly
    text: str | None = None  # of a single text file, without its name

    @property
    def has_images(self) -> bool:
        return any(isinstance(item, ImageFile) for item in self.contents)

    @property
    def parts(self) -> list[ContentPart]:
        return _parts(self.contents)


def user_content(text: str, attachments: Iterable[Attachment]) -> str | list[ContentPart]:
    """The content of a user's message: attachments first, then the words. It is a string unless it has images."""
    parts = _parts([*(item for attachment in attachments for item in attachment.contents), text])
    if any(part["type"] != "text" for part in parts):
        return parts
    return "".join(part["text"] for part in parts)


def _parts(contents: Iterable[str | ImageFile]) -> list[ContentPart]:
    """One part for each image, and one for each run of texts."""
    parts = []
    for is_text, run in groupby(filter(None, contents), lambda item: isinstance(item, str)):
        if is_text:
            parts.append({"type": "text", "text": "".join(map(str, run))})
        else:
            parts += (item.part for item in run if isinstance(item, ImageFile))
    return parts


def read_contents(data: bytes, name: str) -> Attachment:
    """The attachment for a text file, a PDF or an image. Raises UnreadableAttachment or UnusableImage."""
    if len(data) > MAX_BYTES:
        raise UnreadableAttachment(name, f"it is over the limit of {MAX_BYTES >> 20} MiB", "Give a part of it.")
    if is_pdf(data):
        return _pdf(data, name)
    if is_text(data):
        return _text(data, name)
    try:
        return read_image(data, name)
    except UnknownFormat:
        reason = f"it is not plain text, a PDF or an image ({FORMAT_NAMES}), or it is damaged"
        raise UnreadableAttachment(name, reason, "Export it as a PDF, or as plain text in UTF-8.") from None
    except UnusableImage as error:
        raise error.named(name) from None


def is_pdf(data: bytes) -> bool:
    return data[:1024].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"%PDF-")


def is_text(data: bytes) -> bool:
    """Whether a file may be text. Binary formats have a zero byte near their start, and of texts only UTF-16 has."""
    return data.startswith(_UTF_16_MARKS) or b"\0" not in data[:8192]


def read_image(data: bytes, name: str) -> Attachment:
    picture = open_image(data)
    width, height = to_rgb(picture).size
    kind = "jpeg" if picture.format == "MPO" else str(picture.format).lower()
    notice = ""
    if picture.format in ("GIF", "WEBP", "PNG") and getattr(picture, "is_animated", False):
        notice = f"The model sees only the first frame of {name}."
    return Attachment(name, f"{width} × {height}", (ImageFile(data, f"image/{kind}"),), notice)


def decode(data: bytes, name: str, limit: int = MAX_TEXT_BYTES) -> tuple[str, str]:
    """A text with Unix line ends and no byte-order mark, and its encoding: "utf_8", "utf_16" or "cp1252"."""
    if len(data) > limit:
        raise UnreadableAttachment(name, f"it is too large: the limit is {format_bytes(limit)}", "Give a part of it.")
    try:
        text, encoding = data.decode("utf-8-sig"), "utf_8"  # charset-normalizer takes some valid UTF-8 for cp1252
    except UnicodeDecodeError:
        match = from_bytes(data, cp_isolation=["utf_16", "cp1252"], preemptive_behaviour=False).best()
        text, encoding = str(match), match.encoding if match else ""
    if not encoding or "\0" in text:
        reason = "it is not text in UTF-8, UTF-16 or Windows-1252"
        raise UnreadableAttachment(name, reason, "Save it as plain text in UTF-8.")
    return re.sub(r"\r\n?", "\n", text), encoding


def _text(data: bytes, name: str) -> Attachment:
    text, encoding = decode(data, name)
    if not text.strip():
        raise UnreadableAttachment(name, "it is empty", "Name a file with something in it.")
    summary = counted(text.strip("\n").count("\n") + 1, "line")
    notice = ""
    if encoding == "cp1252":  # a guess, since nearly any bytes are valid in it
        notice = f"{name} is not UTF-8, and is read as Windows-1252."
    return Attachment(name, summary, (_fenced(name, text),), notice, text)


def _pdf(data: bytes, name: str) -> Attachment:
    try:
        pdf = read_pdf(data)
    except UnreadablePdf as error:
        raise UnreadableAttachment(name, *error.args) from None
    summary = counted(pdf.pages, "page") + (f", {len(pdf.images)} scanned" if pdf.images else "")
    notice = f"Left out of {name}: {' and '.join(pdf.left_out)}." if pdf.left_out else ""
    images = (ImageFile(image, "image/jpeg") for image in pdf.images)
    return Attachment(name, summary, (_fenced(name, pdf.text), *images), notice)


def _fenced(name: str, text: str) -> str:
    """A file as the model reads it, in a fence that nothing in the file can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    label = " ".join(name.encode(errors="replace").decode().splitlines())
    body = text.strip("\n")
    return f"File: {label}\n{fence}\n{body}\n{fence}\n\n"
