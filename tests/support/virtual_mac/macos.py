"""Patches the standard library so that ds4mlx takes its macOS paths, and meets macOS's limits."""

import fcntl
import os
import platform
import resource
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

DESCRIPTORS = 256

_FCNTL_COMMANDS = {"F_NOCACHE": 48, "F_FULLFSYNC": 51}
_F_RDADVISE = 44  # Python has no name for it
_LINUX_ONLY = "posix_fadvise", "posix_fallocate", "fdatasync", "sched_getaffinity", "O_DIRECT"


@contextmanager
def macos(version: str, memory: int) -> Iterator[None]:
    """Only ds4mlx is told that this is macOS. Other packages would load binaries that are not here."""
    with ExitStack() as patches:

        def patch(owner: Any, name: str, value: Any) -> None:
            patches.enter_context(mock.patch.object(owner, name, value, create=True))

        answers = {"system": "Darwin", "machine": "arm64", "mac_ver": (version, ("", "", ""), "arm64")}
        for name, answer in answers.items():
            patch(platform, name, _answering(getattr(platform, name), answer))
        sys.__class__ = _Sys
        patches.callback(setattr, sys, "__class__", ModuleType)

        patch(os, "sysconf", _sysconf(os.sysconf, memory))
        for name in _LINUX_ONLY:
            patches.callback(setattr, os, name, getattr(os, name))
            delattr(os, name)
        for name, command in _FCNTL_COMMANDS.items():
            patch(fcntl, name, command)
        patch(fcntl, "fcntl", _fcntl(fcntl.fcntl))
        patch(subprocess.Popen, "__init__", _with_caffeinate(subprocess.Popen.__init__))
        for owner, name in (os, "fork"), (os, "forkpty"), (subprocess, "_fork_exec"):
            patch(owner, name, _refused_to_ds4mlx(getattr(owner, name)))
        patch(subprocess, "_HAVE_POSIX_SPAWN_CLOSEFROM", False)  # so `close_fds=True` forks, as on macOS
        patch(platform, "_uname_cache", None)  # `platform` forks only to fill these two
        patch(platform, "_platform_cache", {})

        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, limits[1]))
        patches.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        yield


def _asked_by_ds4mlx() -> bool:
    """Whether the function that calls this was called from ds4mlx."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "ds4mlx"


class _Sys(ModuleType):
    """The class of `sys` on a virtual Mac."""

    @property
    def platform(self) -> str:
        return "darwin" if _asked_by_ds4mlx() else vars(self)["platform"]


def _answering(function: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer if _asked_by_ds4mlx() else function(*args, **kwargs)


def _refused_to_ds4mlx(fork: Callable[..., Any]) -> Callable[..., Any]:
    """The child of a process that uses Metal can hang. The simulator, which runs a compiler, and tests may fork."""

    def call(*args: Any) -> Any:
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            module = frame.f_globals.get("__name__", "")
            if module.startswith("tests.") and module != __name__:
                break
            assert not module.startswith("ds4mlx"), f"{module} forks, which can hang on a Mac. Use posix_spawn."
        return fork(*args)

    return call


def _sysconf(sysconf: Callable[[Any], int], memory: int) -> Callable[[Any], int]:
    return lambda name: memory // sysconf("SC_PAGE_SIZE") if name == "SC_PHYS_PAGES" else sysconf(name)


def _fcntl(control: Callable[..., Any]) -> Callable[..., Any]:
    def call(file: Any, command: int, argument: Any = 0) -> Any:
        if command not in (*_FCNTL_COMMANDS.values(), _F_RDADVISE):
            return control(file, command, argument)
        control(file, fcntl.F_GETFD)  # a closed descriptor is still an error
        return 0

    return call


def _with_caffeinate(start: Callable[..., None]) -> Callable[..., None]:
    def call(process: Any, args: Any, *rest: Any, **options: Any) -> None:
        if isinstance(args, list | tuple) and str(args[0]).endswith("caffeinate"):
            args = [shutil.which("tail"), f"--pid={os.getpid()}", "-f", os.devnull]  # it too only waits for our end
        start(process, args, *rest, **options)

    return call
