"""`/read`: text files, named one by one, by a pattern or by their folder, for the next message."""

import glob
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.commands.chat.transcript import attachment
from ds4mlx.cli.files import TEXT_LIMIT, read_text, typed_paths
from ds4mlx.cli.ui.wording import counted
from ds4mlx.errors import InputError

BYTES_PER_TOKEN = 16  # far above any real text's average: a larger file is refused without being tokenized
MOST_FILES = 1000  # of one folder or pattern
GENERATED_FOLDERS = ("__pycache__", "node_modules")
NAMED_OMISSIONS = 5


def read(chat: Chat, text: str) -> None:
    """Attach all that `text` names, or nothing. A folder or a pattern is one attachment, which one /undo takes back."""
    if not text:
        raise InputError("Name a file, as in /read notes.md, or drag one into this window after /read.")
    limit = min(TEXT_LIMIT, chat.engine.context * BYTES_PER_TOKEN)
    room = chat.room
    attachments = {}
    lines = []
    for path in typed_paths(text):
        is_group = path.is_dir() or (not os.path.lexists(path) and glob.has_magic(str(path)))
        left_out: list[str] = []
        files = _group(path, limit, left_out) if is_group else [attachment(path.name, _text(path, limit))]
        parts = []
        tokens = 0
        for part in files:
            parts.append(part)
            tokens += chat.count_tokens(part)
            if tokens >= room:
                raise InputError(
                    f"{path} is too large: it has {'at least ' * is_group}{tokens:,} tokens, and the context has room "
                    f"for {max(room, 0):,}. Read a part of it, or start the chat with a larger --context."
                )
        if not parts:
            raise InputError(f"{path} has no text files that can be read. Name a folder or a pattern that has some.")
        room -= tokens
        key = _absolute(path)
        attachments[key] = "".join(parts)
        size = f"{counted(len(parts), 'file')}, " * is_group + counted(tokens, "token")
        lines.append(f"{key.name} ({size}) will go with your next message.")
        if left_out:
            others = len(left_out) - NAMED_OMISSIONS
            names = ", ".join(left_out[:NAMED_OMISSIONS]) + (f" and {others:,} more" if others > 0 else "")
            lines.append(f"Left out as empty, unreadable, too large or not UTF-8 text: {names}.")
    chat.attachments |= attachments
    chat.front.say("\n".join(lines))


def _text(path: Path, limit: int) -> str:
    content = read_text(path, limit)
    if not content.strip():
        raise InputError(f"{path} is empty. Name a file with text in it.")
    return content


def _group(path: Path, limit: int, left_out: list[str]) -> Iterator[str]:
    """The text files of a folder or a pattern, named from the folder that they share. The others go to `left_out`."""
    matches = [str(path)] if path.is_dir() else glob.iglob(str(path), recursive=True)  # noqa: PTH207 (it may be absolute)
    found = list(islice((file for match in matches for file in _files(_absolute(match))), MOST_FILES + 1))
    if len(found) > MOST_FILES:
        raise InputError(f"{path} has more than {MOST_FILES:,} files. Name a part of it, as in /read src/*.py.")
    if not found:
        return
    root = _absolute(path).parent if path.is_dir() else os.path.commonpath([file.parent for file in found])
    for file in sorted(set(found)):
        name = str(file.relative_to(root))
        try:
            yield attachment(name, _text(file, limit))
        except InputError:
            left_out.append(name)


def _files(path: Path) -> Iterator[Path]:
    """The file itself, or those under the folder. Hidden ones, which often hold secrets, are passed over."""
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in GENERATED_FOLDERS]
        yield from (file for name in names if not name.startswith(".") and (file := Path(folder, name)).is_file())


def _absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).absolute()))
