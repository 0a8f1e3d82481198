"""`/image`, and image files that are dragged into a message."""

import os
import re
import shlex
from pathlib import Path
from urllib.parse import unquote

from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.files import typed_paths
from ds4mlx.cli.ui.wording import counted
from ds4mlx.errors import InputError
from ds4mlx.images.sources import find_file, read_image

_SUFFIX = r"\.(?:png|jpe?g|gif|webp|hei[cf]|tiff?|bmp|avif)"  # also those that we refuse, so that we can say why
_DRAGGED = re.compile(
    rf"""(?<!\S)(?:
        '/(?:[^']|'\\''|'"'"'){{1,1024}}?{_SUFFIX}'
        | "/[^"]{{1,1024}}?{_SUFFIX}"
        # Terminals escape plain spaces, but not the narrow one before a screenshot's AM or PM.
        | (?:~|file://)?/(?:\\.|[^ \t\\]|\ (?=[AP]M\b)){{1,1024}}?{_SUFFIX}
    )(?=[.,;:?!]?(?:\s|$))""",
    re.VERBOSE | re.IGNORECASE,
)
_LONGEST_LINE = 16_384  # characters; a longer one is a paste
_LATER = " will go with your next message"


def image(chat: Chat, text: str) -> None:
    """Attach all the images that `text` names, or none."""
    if not text:
        raise InputError("Name an image, as in /image photo.jpg, or drag one into this window.")
    if os.path.lexists(whole := find_file(text)):
        paths = [whole]
    elif _has_words(text):
        paths = [find_file(str(path)) for path in typed_paths(text)]
    else:
        paths = [_path(match[0]) for match in _DRAGGED.finditer(text)]
    _attach(chat, paths, _LATER)


def attach_dragged(chat: Chat, message: str) -> str:
    """Attach the images whose whole paths are in a message's first or last line, and return the rest of it.

    The lines between are left alone, as they are mostly pasted. A path amid words becomes the file's name.
    """
    paths = []

    def take(match: re.Match[str]) -> str:
        if not os.path.lexists(path := _path(match[0])):
            chat.front.say(f"There is no file {path}, so only its path is sent.")
            return match[0]
        paths.append(path)
        is_amid_words = _has_words(match.string[: match.start()]) and _has_words(match.string[match.end() :])
        return path.name if is_amid_words else ""

    lines = message.split("\n")
    for place in sorted({0, len(lines) - 1}):
        line = lines[place].strip()
        if len(line) > _LONGEST_LINE:
            continue
        if re.fullmatch(rf"/.*{_SUFFIX}", line, re.IGNORECASE) and os.path.lexists(whole := find_file(line)):
            paths.append(whole)  # as Finder copies a path, with nothing escaped
            lines[place] = ""
        else:
            lines[place] = _DRAGGED.sub(take, lines[place])
    if not paths:
        return message
    words = "\n".join(lines).strip()
    _attach(chat, paths, "" if words else _LATER)
    return words


def _has_words(text: str) -> bool:
    return bool(_DRAGGED.sub("", text).strip())


def _path(dragged: str) -> Path:
    if dragged.startswith("file://"):
        return find_file(unquote(dragged.removeprefix("file://")))
    return find_file(shlex.split(dragged)[0] if dragged[0] in "'\"" else re.sub(r"\\(.)", r"\1", dragged))


def _attach(chat: Chat, paths: list[Path], when: str) -> None:
    room = chat.room
    attachments = {}
    lines = []
    for path in paths:
        part, (width, height) = read_image(path)
        tokens = chat.count_tokens([part])
        if tokens >= room:
            raise InputError(
                f"{path.name} takes {tokens:,} tokens, and the context has room for {max(room, 0):,}. "
                "/new starts afresh, and a larger --context makes more room."
            )
        room -= tokens
        attachments[path.absolute()] = part
        lines.append(f"{path.name} ({width} × {height}, {counted(tokens, 'token')}){when}.")
    chat.attachments |= attachments
    chat.front.say("\n".join(lines))
