"""Files that users hand over on the command line: named, piped, or dragged into a message."""

from __future__ import annotations

import fcntl
import logging
import os
import re
import shlex
import stat
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from ds4mlx.errors import InputError

if TYPE_CHECKING:  # the functions import it themselves, since it loads numpy and Pillow, which --help does without
    from ds4mlx.attachments import Attachment

_DRAGGED = re.compile(
    r"""(?<!\S)(?:
        '/(?:[^']|'\\''|'"'"'){1,1024}'
        | "/[^"]{1,1024}"
        # Terminals escape plain spaces, but not the narrow one before a screenshot's AM or PM.
        | (?:~|file://)?/(?:\\.|[^ \t\\]|\ (?=[AP]M\.\w)){1,1024}?
    )(?=[.,;:?!]?(?:[ \t](?![AP]M\.\w)|$))""",
    re.VERBOSE,
)
_MEDIA_NAME = re.compile(r".*\.(?:png|jpe?g|gif|webp|hei[cf]|tiff?|bmp|avif|pdf)", re.IGNORECASE)
_LONGEST_LINE = 16_384  # characters; a longer one is a paste


class Dragged(NamedTuple):
    """A typed message, with the files that were dragged into it taken out."""

    words: str
    attachments: list[Attachment]
    notices: list[str]  # about paths that are sent only as text


def read_text(path: str | Path, limit: int | None = None) -> str:
    """A text file, or standard input for "-", with Unix line ends and no byte-order mark. `limit` is in bytes."""
    from ds4mlx.attachments.contents import MAX_TEXT_BYTES, decode

    name = "Standard input" if path == "-" else str(path)
    limit = limit or MAX_TEXT_BYTES
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            text, encoding = decode(file.read(limit + 1), name, limit)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Name a text file.") from error
    if encoding == "cp1252":  # a guess, which one stray byte in UTF-8 also leads to
        logging.getLogger("ds4mlx").warning("%s is not UTF-8, and is read as Windows-1252.", name)
    return text


def read_lines() -> Iterator[str]:
    """The lines of standard input, each as soon as it is whole."""
    from ds4mlx.attachments.contents import MAX_TEXT_BYTES, decode

    while line := sys.stdin.buffer.readline(MAX_TEXT_BYTES + 1):
        yield from decode(line, "Standard input")[0].removesuffix("\n").split("\n")


def prompt_content(typed: str | None, files: Sequence[str], images: Sequence[str]) -> str | list[dict[str, Any]]:
    """The content of the message that `generate`'s -p, -f and --image make up. A file named "-" is standard input.

    Text from standard input has no name, and neither has a text file that is the whole prompt.
    """
    from ds4mlx.attachments import read_attachments, user_content
    from ds4mlx.attachments.sources import read_and_log
    from ds4mlx.images.decoding import MAX_BYTES

    attachments = read_attachments(images)
    words = []
    for name in files:
        piped = sys.stdin.buffer.read(MAX_BYTES + 1) if name == "-" else None
        if piped is not None and not piped.strip():
            continue
        attachment = read_and_log(name) if piped is None else read_and_log(piped, "Standard input")
        is_prompt = name == "-" or (len(files) == 1 and not typed)
        if is_prompt and attachment.text is not None:
            words.append(attachment.text.strip("\n"))  # editors and `echo` add line ends that nobody meant
        else:
            attachments.append(attachment)
    text = "\n\n".join(filter(None, [*words, typed]))
    if not text.strip() and len(attachments) == len(images):
        raise InputError("The prompt is empty. Give one with -p TEXT or -f FILE, or pipe it in.")
    return user_content(text, attachments)


def take_dragged(message: str) -> Dragged:
    """Read the files whose whole paths are in a message's first or last line.

    The lines between are left alone, as they are mostly pasted. A path amid words becomes the file's name.
    """
    from ds4mlx.attachments import read_attachment
    from ds4mlx.attachments.sources import find_file

    attachments = []
    notices = []
    has_words = _has_words(message)

    def take(match: re.Match[str]) -> str:
        path = find_file(_unescaped(match[0]))
        is_media = _MEDIA_NAME.fullmatch(path.name)
        if os.path.isdir(path) and has_words:  # noqa: PTH112, as Path's own raises for a name that is too long
            notices.append(f"{path} is a folder, so only its path is sent. /read attaches its files.")
            return match[0]
        if not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113
            if is_media:
                notices.append(f"There is no file {path}, so only its path is sent.")
            return match[0]
        if match[0].startswith("~") and not is_media:  # typed, since dragging gives the whole path
            notices.append(f"Only the path {match[0]} is sent. /read attaches the file.")
            return match[0]
        try:
            attachments.append(read_attachment(path))
        except InputError as error:
            if is_media or not has_words:
                raise
            notices.append(f"{error} Only its path is sent.")
            return match[0]
        is_amid_words = _has_words(match.string[: match.start()]) and _has_words(match.string[match.end() :])
        return path.name if is_amid_words else ""

    lines = message.split("\n")
    for place in sorted({0, len(lines) - 1}):
        line = lines[place].strip()
        if line.startswith("/") and " " in line and os.path.isfile(find_file(line)):  # noqa: PTH113
            lines[place] = shlex.quote(line)  # as Finder copies a path, with nothing escaped
        if len(line) <= _LONGEST_LINE:
            lines[place] = _DRAGGED.sub(take, lines[place])
    return Dragged("\n".join(lines).strip() if attachments else message, attachments, notices)


def _has_words(text: str) -> bool:
    return len(text) > _LONGEST_LINE or bool(_DRAGGED.sub("", text).strip())


def _unescaped(dragged: str) -> str:
    if dragged.startswith("file://"):
        return unquote(dragged.removeprefix("file://"))
    if dragged[0] in "'\"":
        with suppress(ValueError):
            return shlex.split(dragged)[0]
    return re.sub(r"\\(.)", r"\1", dragged)


def is_piped() -> bool:
    """Whether standard input is a pipe or a file, and not a terminal or /dev/null."""
    try:
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except (OSError, AttributeError):  # it is closed, or has been replaced
        return False


def has_unread_input() -> bool:
    """Whether piped data is waiting on standard input. None of it is taken."""
    with suppress(OSError):
        return is_piped() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False


def typed_path(text: str) -> Path:
    """A path as typed at one of our prompts: bare, or with the quotes or backslashes that dragging a file adds."""
    words = typed_paths(text)
    return words[0] if len(words) == 1 else Path(os.path.expanduser(text))  # noqa: PTH111


def typed_paths(text: str) -> list[Path]:
    from ds4mlx.attachments.sources import find_file

    if os.path.lexists(whole := find_file(text)):
        return [whole]
    if not _has_words(text):
        return [find_file(_unescaped(match[0])) for match in _DRAGGED.finditer(text)]
    try:
        return [find_file(word) for word in shlex.split(text)]
    except ValueError:  # an apostrophe in a name is not an open quote
        return [whole]
