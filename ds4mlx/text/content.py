"""The content of a message, read from the parts of any of the APIs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from ds4mlx.images.processor import Image
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, first_given

FileKind = Literal["image", "document", "recording"]

_FILE_KINDS: dict[str, FileKind] = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "video", "video_url", "input_video"), "recording"),
}


@dataclass(frozen=True)
class FilePart:
    """A file in a message, not yet opened. `url` is a data URL, an address that is never fetched, or empty."""

    kind: FileKind
    url: str = ""
    name: str = ""
    low_detail: bool = False

    def note(self, reason: str = "") -> str:
        """What the model reads in its place."""
        subject = "An image" if self.kind == "image" else f"A {self.kind}"
        return f"[{subject} was left out here: {reason}.]" if reason else f"[{subject} was left out here.]"


Part = str | FilePart | Image
"""An `Image` comes from a file that has been opened, for a model that can see it."""


def read_content(content: Any) -> list[Part]:
    """The parts of a string, a list of content blocks, or any other JSON value."""
    return [part for block in as_list(content) for part in _parts(block)]


def plain_text(parts: list[Part], placeholder: str = "") -> str:
    """The parts as the model reads them, with `placeholder` for each image."""
    texts = (part.note() if isinstance(part, FilePart) else part for part in parts)
    return "\n\n".join(text if isinstance(text, str) else placeholder for text in texts)


def _parts(block: Any) -> list[Part]:
    if not isinstance(block, dict):
        return [as_text(block)]
    kind = as_text(block.get("type"))
    if kind in _FILE_KINDS:
        return _file(_FILE_KINDS[kind], block)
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


def _file(kind: FileKind, block: Json) -> list[Part]:
    source = as_object(first_given(block.get("source"), block.get("file"), block.get("image_url"))) or block
    title = [as_text(block["title"])] if block.get("title") else []
    if source.get("type") == "text":
        return [*title, as_text(source.get("data"))]
    if source.get("type") == "content":
        return [*title, *read_content(source.get("content"))]
    if isinstance(data := source.get("data"), str):
        media_type = as_text(source.get("media_type") or source.get("mimeType"))
        url = f"data:{media_type};base64,{data}"
    elif (data := source.get("file_data")) and ":" not in as_text(data)[:16]:  # base64 alone
        url = f"data:;base64,{data}"
    else:
        url = as_text(first_given(*map(source.get, ("url", "image_url", "file_data", "file_url"))))
    # Some clients send any file as a document, and others as an image.
    if url.startswith("data:image/") and not url.startswith("data:image/svg"):
        kind = "image"
    elif url.startswith(("data:application/pdf", "data:text/", "data:image/svg")):
        kind = "document"
    name = as_text(first_given(source.get("filename"), block.get("filename"), block.get("title")))
    return [FilePart(kind, url, name, low_detail=first_given(source.get("detail"), block.get("detail")) == "low")]
