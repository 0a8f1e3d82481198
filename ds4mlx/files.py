"""Paths as users give them, writing a file so that it is either whole or as it was, and locking one."""

import fcntl
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ds4mlx.errors import InputError

PathLike = str | os.PathLike[str]

PARTIAL = ".partial"
"""The suffix of a file that is still being written."""


def as_path(path: PathLike) -> Path:
    """A path with its leading tilde expanded, which shells leave alone in `--flag=~/folder`."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError(f"{path!r} is not a path. Give a string or a Path.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft)


def private_file(path: Path) -> Path:
    """Make sure that a file and its folder exist; if they are new, only their owner can read them."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    return path


@contextmanager
def atomic_write(path: Path, *, mode: int = 0o666, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """A new file that replaces `path` once the block has ended well and all of it is on the disk.

    It is written under a hidden name beside `path`. In `scratch`, a folder that the caller alone uses, its name is
    fixed instead, so that what a killed run left is overwritten. A file that is replaced keeps its
    permissions, as far as `mode` has them too.
    """
    hidden = f".{path.name[:48]}.{secrets.token_hex(4)}{PARTIAL}"
    partial = scratch / f"{path.name}{PARTIAL}" if scratch else path.with_name(hidden)
    is_replacing = path.exists()
    if is_replacing:
        mode &= path.stat().st_mode
    try:
        with open(partial, "w+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if is_replacing:
                with suppress(OSError):  # some disks have no permissions
                    os.fchmod(file.fileno(), mode)  # with the bits that the umask has taken
            yield file
            file.flush()
            os.fsync(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def exclusive(path: Path, *, refusal: str = "", notice: str = "") -> Iterator[None]:
    """Holds a folder, or a file that is created if need be, against other processes that call this.

    If another holds it, a `refusal` is raised as an error. Without one this waits, and logs any `notice`.
    """
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if refusal:
                raise InputError(refusal) from None
            if notice:
                logging.getLogger("ds4mlx").warning(notice)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # some network disks have no locks
        yield
    finally:
        os.close(descriptor)
