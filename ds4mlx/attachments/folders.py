"""The files of a folder or a glob pattern, without those that are hidden or that git ignores."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from pathspec import GitIgnoreSpec

_GENERATED = "__pycache__", "node_modules"  # left out even where no .gitignore says so


def group_files(path: Path) -> Iterator[Path]:
    """The files under a folder, or those that a pattern matches. `path` is absolute.

    A pattern names its files itself, so only the folders that it passes through can be ignored.
    """
    is_folder = path.is_dir()
    base = path if is_folder else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    rules = _IgnoreRules(base)
    matches = [path] if is_folder else map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
    for match in matches:
        folders = takewhile(lambda folder: folder != base, (match, *match.parents))
        if any(rules.ignores(folder) for folder in folders if folder.is_dir()):
            continue
        if match.is_file():
            yield match
        for parent, subfolders, names in os.walk(match):
            subfolders[:] = [name for name in subfolders if not rules.ignores(Path(parent, name))]
            yield from (file for name in names if (file := Path(parent, name)).is_file() and not rules.ignores(file))


class _IgnoreRules:
    """What git would ignore under a folder that the user has named, whether or not that is in a repository."""

    def __init__(self, base: Path) -> None:
        self._real_base = base.resolve()
        self._specs: dict[Path, GitIgnoreSpec] = {}
        self._top = next((folder for folder in (base, *base.parents) if (folder / ".git").exists()), base)
        if self._git_ignores(base):  # the user wants it all the same, so the rules from above it do not count
            self._top = base

    def ignores(self, path: Path) -> bool:
        """Hidden files often hold secrets, and so may the target of a link that leads out of the folder."""
        if path.name.startswith(".") or path.name in _GENERATED:
            return True
        return (path.is_symlink() and not path.resolve().is_relative_to(self._real_base)) or self._git_ignores(path)

    def _git_ignores(self, path: Path) -> bool:
        """The nearest .gitignore that mentions a path decides."""
        slash = "/" if path.is_dir() else ""
        for folder in takewhile(lambda folder: folder.is_relative_to(self._top), path.parents):
            ignored = self._spec(folder).check_file(f"{path.relative_to(folder)}{slash}").include
            if ignored is not None:
                return ignored
        return False

    def _spec(self, folder: Path) -> GitIgnoreSpec:
        if folder not in self._specs:
            files = [folder / ".gitignore"]
            if folder == self._top:
                settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
                files = [settings / "git/ignore", folder / ".git/info/exclude", *files]
            self._specs[folder] = GitIgnoreSpec.from_lines(line for file in files for line in _patterns(file))
        return self._specs[folder]


def _patterns(file: Path) -> Iterator[str]:
    """The lines of an ignore file, but for the malformed ones, which git passes over too."""
    with suppress(OSError):
        for line in file.read_text("utf-8-sig", "replace").splitlines():
            with suppress(Exception):
                GitIgnoreSpec.from_lines([line])
                yield line
