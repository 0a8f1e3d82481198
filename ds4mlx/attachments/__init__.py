"""The one reader of what users attach to a message: text files, folders, PDFs, images and the clipboard."""

from ds4mlx.attachments.clipboard import read_clipboard
from ds4mlx.attachments.contents import Attachment, UnreadableAttachment, user_content
from ds4mlx.attachments.sources import Source, file_parts, image_part, read_attachment, read_attachments

__all__ = [
    "Attachment",
    "Source",
    "UnreadableAttachment",
    "file_parts",
    "image_part",
    "read_attachment",
    "read_attachments",
    "read_clipboard",
    "user_content",
]
