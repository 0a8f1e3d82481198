"""What becomes of a conversation's attachments: an image that the model sees, a note in its place, or a refusal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ds4mlx.config import Config
from ds4mlx.errors import InputError
from ds4mlx.images.decoding import UnusableImage
from ds4mlx.images.processor import Image
from ds4mlx.images.sources import read_data_url
from ds4mlx.text.content import Attachment
from ds4mlx.text.conversation import Message
from ds4mlx.text.tokenizer import Tokenizer, TokenLimitError


class UnreadableAttachment(InputError):
    """The error for a document or a recording in the newest user message."""


def open_attachments(tokenizer: Tokenizer, messages: Sequence[Message], limit: int | None = None) -> list[Message]:
    """The messages, with an `Image` or a note for each image of a user or a tool.

    Only an attachment in the newest user message is refused: whoever has just attached it can mend it. Once the images
    alone take more than `limit` positions, no more are decoded and TokenLimitError is raised.
    """
    messages = [replace(message, parts=list(message.parts)) for message in messages]
    newest = _newest_user_message(messages)
    attachments = [
        (message, place, part)
        for message in messages
        for place, part in enumerate(message.parts)
        if isinstance(part, Attachment) and message.role in ("user", "tool")
    ]
    positions = 0
    for count, (message, place, attachment) in enumerate(attachments):
        if limit is not None and positions > limit:
            raise TokenLimitError(positions * len(attachments) // count, limit)
        if (kind := attachment.kind) != "image":
            if message is newest:
                raise UnreadableAttachment(
                    f"ds4mlx reads text and images, not {kind}s. Send the message without the {kind}."
                )
            continue
        try:
            message.parts[place] = image = open_image_part(tokenizer, attachment)
            positions += image.positions
        except UnusableImage as error:
            if message is newest:
                places = [other for owner, other, _ in attachments if owner is newest]
                raise (error.named(f"Image {places.index(place) + 1}") if places[1:] else error) from None
            message.parts[place] = f"[An image was left out here: {error.reason}.]"
    return messages


def open_image_part(tokenizer: Tokenizer, attachment: Attachment) -> Image:
    """The image as this model will see it. Raises UnusableImage."""
    if tokenizer.image_processor:
        return tokenizer.image_processor(read_data_url(attachment.url), attachment.low_detail)
    raise no_vision_tower(tokenizer.config)


def no_vision_tower(config: Config) -> UnusableImage:
    """The error for any image that is sent to a model of text alone."""
    generation = config.generation
    if not generation.sees_images:
        return UnusableImage(f"{generation.name} has no vision tower", "Leave it out, or use DeepSeek-V4.1-Flash.")
    return UnusableImage(
        "this model has no vision tower",
        "If it is DeepSeek-V4.1-Flash, run the same `ds4mlx pull` or `ds4mlx convert` again: it adds only the tower.",
    )


def _newest_user_message(messages: Sequence[Message]) -> Message | None:
    spoken = [message for message in messages if message.role not in ("system", "latest_reminder")]
    # Agents pass on what a tool has found in a user message straight after its result.
    if not spoken or spoken[-1].role != "user" or any(message.role == "tool" for message in spoken[-2:]):
        return None
    return spoken[-1]
