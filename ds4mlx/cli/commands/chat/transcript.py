"""A conversation as text: files inside a message, a title, and the Markdown export."""

import re
import textwrap
from typing import Any

Message = dict[str, Any]

_ATTACHMENT = re.compile(r"File: (.+)\n(`{3,})\n(?s:.*?)\n\2\n\n")


def attachment(name: str, text: str) -> str:
    """A file as the model reads it, in a fence that nothing in the file can close. The user's words follow it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    body = text.strip("\n")
    return f"File: {' '.join(name.splitlines())}\n{fence}\n{body}\n{fence}\n\n"


def split_attachments(content: str) -> tuple[list[str], str]:
    """The names of the files that open a message, and the words after them."""
    names = []
    start = 0
    while match := _ATTACHMENT.match(content, start):
        names.append(match[1])
        start = match.end()
    return names, content[start:]


def split_images(content: Any) -> tuple[list[dict[str, Any]], str]:
    """The image parts of a message's content, and its text."""
    if not isinstance(content, list):
        return [], str(content or "")
    images = [part for part in content if part.get("type") == "image_url"]
    return images, "\n\n".join(part["text"] for part in content if "text" in part)


def title(messages: list[Message]) -> str:
    first = next((message["content"] for message in messages if message["role"] == "user"), "")
    words = " ".join(split_attachments(split_images(first)[1])[1][:200].split())
    return words if len(words) <= 60 else words[:59] + "…"


def as_markdown(messages: list[Message]) -> str:
    parts = [f"# {title(messages)}"]
    for message in messages:
        parts.append(f"## {message['role'].capitalize()}")
        if reasoning := message.get("reasoning_content"):
            parts.append(textwrap.indent(reasoning.strip(), "> ", lambda line: True))
        images, text = split_images(message["content"])
        parts += ["*(an image)*"] * len(images) + [text]
    return "\n\n".join(parts) + "\n"
