"""The content of a message, read from the parts of any of the APIs."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from ds4mlx.images.processor import Image
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, first_given

AttachmentKind = Literal["image", "document", "recording"]

_ATTACHMENTS: dict[str, AttachmentKind] = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "video", "video_url", "input_video"), "recording"),
}


@dataclass(frozen=True)
class Attachment:
    """A part of a message that is not text. `url` is a data URL, an address that is never fetched, or empty."""

    kind: AttachmentKind
    url: str = ""
    low_detail: bool = False

    @property
    def note(self) -> str:
        """What the model reads in its place."""
        if self.kind == "image":
            return "[An image was left out here.]"
        return f"[A {self.kind} was left out here: you cannot read one.]"


Part = str | Attachment | Image
"""An `Image` is an attachment that has been opened, for a model that can see it."""


def read_content(content: Any) -> list[Part]:
    """The parts of a string, a list of content blocks, or any other JSON value."""
    return [part for block in as_list(content) for part in _parts(block)]


def plain_text(parts: list[Part], placeholder: str = "") -> str:
    """The parts as the model reads them, with `placeholder` for each image."""
    texts = (part.note if isinstance(part, Attachment) else part for part in parts)
    return "\n\n".join(text if isinstance(text, str) else placeholder for text in texts)


def user_content(text: str, pictures: list[Json]) -> str | list[Json]:
    """The content of a user's message: the parts of any images, and then the words about them."""
    if not pictures:
        return text
    return [*pictures, {"type": "text", "text": text}] if text else pictures


def _parts(block: Any) -> list[Part]:
    if not isinstance(block, dict):
        return [as_text(block)]
    kind = as_text(block.get("type"))
    if kind in _ATTACHMENTS:
        return _attachment(_ATTACHMENTS[kind], block)
    if kind.endswith("text") or isinstance(block.get("text"), str):
        return [as_text(block.get("text"))]
    if kind == "refusal":
        return [as_text(block.get("refusal"))]
    if kind == "tool_reference":
        return [as_text(block.get("tool_name"))]
    if kind.endswith("_result") or kind == "compaction":  # of a search, or of a tool that another provider ran
        labels = [as_text(block[key]) for key in ("title", "source", "url") if block.get(key)]
        return [*labels, *read_content(block.get("content"))]
    if kind in ("redacted_thinking", "encrypted_content"):  # only their maker can read them
        return []
    return [as_text(block)] if block else []


def _attachment(kind: AttachmentKind, block: Json) -> list[Part]:
    source = as_object(first_given(block.get("source"), block.get("file"), block.get("image_url"))) or block
    title = [as_text(block["title"])] if block.get("title") else []
    if source.get("type") == "text":
        return [*title, as_text(source.get("data"))]
    if source.get("type") == "content":
        return [*title, *read_content(source.get("content"))]
    if isinstance(data := source.get("data"), str):
        media_type = as_text(source.get("media_type") or source.get("mimeType"))
        url = f"data:{media_type};base64,{data}"
    else:
        url = as_text(first_given(*map(source.get, ("url", "image_url", "file_data", "file_url"))))
    if url.startswith("data:text/") and (text := _decoded(url)) is not None:
        return [*title, text]
    if url.startswith("data:image/"):  # some clients send any file as a document
        kind = "image"
    return [Attachment(kind, url, low_detail=first_given(source.get("detail"), block.get("detail")) == "low")]


def _decoded(url: str) -> str | None:
    header, _, data = url.partition(",")
    try:
        raw = base64.b64decode(data) if header.endswith(";base64") else unquote_to_bytes(data)
    except ValueError:
        return None
    return raw.decode("utf-8-sig", "replace")
