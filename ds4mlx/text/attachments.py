"""What becomes of the files in a conversation: text and images for the model, a note in their place, or a refusal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ds4mlx.attachments.contents import ImageFile, UnreadableAttachment, read_contents
from ds4mlx.attachments.sources import read_data_url
from ds4mlx.config import Config
from ds4mlx.images.decoding import UnusableImage, split_image
from ds4mlx.images.processor import Image, ImageProcessor
from ds4mlx.text.content import FilePart, Part
from ds4mlx.text.conversation import Message
from ds4mlx.text.tokenizer import TokenLimitError


class AttachmentOpener:
    """The opener of the files in one model's conversations."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._images = ImageProcessor(config.vision) if config.vision else None

    def open_all(self, messages: Sequence[Message], limit: int | None = None) -> list[Message]:
        """The messages, with text, `Image`s or a note for each file.

        Only a file in the newest user message is refused: whoever has just attached it can mend it. Once the images
        alone take more than `limit` positions, no more are decoded and TokenLimitError is raised.
        """
        newest = _newest_user_message(messages)
        total = sum(isinstance(part, FilePart) for message in messages for part in message.parts)
        count = 0
        positions = 0
        opened = []
        for message in messages:
            parts: list[Part] = []
            files = [part for part in message.parts if isinstance(part, FilePart)]
            for part in message.parts:
                if not isinstance(part, FilePart):
                    parts.append(part)
                    continue
                if limit is not None and positions > limit:
                    raise TokenLimitError(positions * total // count, limit)
                count += 1
                try:
                    contents = self._open(part, shows_images=message.role in ("user", "tool"))
                except (UnusableImage, UnreadableAttachment) as error:
                    if message is not newest:
                        contents = [part.note(error.reason)]
                    elif isinstance(error, UnusableImage) and len(files) > 1:
                        raise error.named(part.name or f"Image {files.index(part) + 1}") from None
                    else:
                        raise
                positions += sum(item.positions for item in contents if isinstance(item, Image))
                parts += contents
            opened.append(replace(message, parts=parts))
        return opened

    def _open(self, file: FilePart, shows_images: bool) -> list[Part]:
        if file.kind == "recording":
            reason = "ds4mlx reads text, PDFs and images, not recordings"
            raise UnreadableAttachment(file.name or "The recording", reason, "Send the message without it.")
        if file.kind == "image":
            return self._open_image(file.url, file.low_detail) if shows_images else [file]
        name = file.name or "document"
        parts: list[Part] = []
        for item in read_contents(read_data_url(file.url, name), name).contents:
            if not isinstance(item, ImageFile):
                parts.append(item.removesuffix("\n\n"))  # a message's parts are joined by a blank line
            elif shows_images:
                parts += self._open_image(item.data, file.low_detail)
            else:
                parts.append(FilePart("image"))
        return parts

    def _open_image(self, source: str | bytes, low_detail: bool) -> list[Part]:
        """The image in a data URL or in a file's bytes, as this model will see it."""
        if not self._images:
            raise no_vision_tower(self._config)
        try:
            data = source if isinstance(source, bytes) else read_data_url(source)
        except UnreadableAttachment as error:
            raise UnusableImage(error.reason, error.remedy) from None
        pieces = [data] if low_detail else split_image(data)
        images: list[Part] = [self._images(piece, low_detail) for piece in pieces]
        return images if len(images) == 1 else [f"[One file, as {len(images)} images from top to bottom.]", *images]


def no_vision_tower(config: Config) -> UnusableImage:
    """The error for any image that is sent to a model of text alone."""
    generation = config.generation
    if not generation.sees_images:
        return UnusableImage(f"{generation.name} has no vision tower", "Leave it out, or use DeepSeek-V4.1-Flash.")
    return UnusableImage(
        "this model has no vision tower",
        "It reads no images or scanned pages. If it is DeepSeek-V4.1-Flash and not the demo, run the same "
        "`ds4mlx pull` or `ds4mlx convert` again: it adds only the tower.",
    )


def _newest_user_message(messages: Sequence[Message]) -> Message | None:
    spoken = [message for message in messages if message.role not in ("system", "latest_reminder")]
    # Agents pass on what a tool has found in a user message straight after its result.
    if not spoken or spoken[-1].role != "user" or any(message.role == "tool" for message in spoken[-2:]):
        return None
    return spoken[-1]
