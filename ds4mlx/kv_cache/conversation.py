"""A conversation, and its encoding in a session file.

Each message is a record, and one more holds their count and the notes. A record is the byte 0x1E, a digest, a space,
a JSON object and a line feed. JSON escapes both delimiters, so the records that damage has spared can be found.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import re
from dataclasses import dataclass, field
from typing import Any

from ds4mlx.errors import InputError

RECORD_START = re.compile(rb"\x1e([0-9a-f]{32}) ")

_RECORD = re.compile(RECORD_START.pattern + rb"([^\x1e\n]+)\n")


@dataclass(frozen=True)
class Conversation:
    """OpenAI-style messages, in which images are data URLs, and the caller's notes."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    damage: str = ""  # what could not be read, such as "messages 3 and 4 of 10"


def encode(conversation: Conversation) -> bytes:
    """The conversation's records. Adding a message leaves the bytes of the earlier ones as they were."""
    records = [{"index": index, "message": message} for index, message in enumerate(conversation.messages)]
    records.append({"count": len(conversation.messages), "notes": conversation.notes})
    try:
        texts = [json.dumps(record).encode() for record in records]
    except (TypeError, ValueError) as error:
        raise InputError(f"A session's messages and notes must be fit for JSON: {error}.") from error
    return b"".join(b"\x1e%s %s\n" % (digest(text).encode(), text) for text in texts)


def decode(data: bytes | mmap.mmap) -> Conversation | None:
    """The conversation in the intact records of `data`, or None if it has none. Of two copies, the first counts."""
    messages: dict[int, dict[str, Any]] = {}
    summary = None
    for expected, text in _RECORD.findall(data):
        if digest(text) != expected.decode():
            continue
        record = json.loads(text)
        if "index" in record:
            messages.setdefault(record["index"], record["message"])
        else:
            summary = summary or record
    if not summary and not messages:
        return None
    count = summary["count"] if summary else max(messages) + 1
    lost = [index + 1 for index in range(count) if index not in messages]
    damage = [f"{_numbered(lost)} of {count}"] if lost else []
    if not summary:
        damage.append(f"the settings and any message after number {count}")
    kept = [messages[index] for index in range(count) if index in messages]
    return Conversation(kept, summary["notes"] if summary else {}, ", and ".join(damage))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _numbered(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"messages {', '.join(others)} and {last}" if others else f"message {last}"
