"""What a Mac needs to be told so that a large model runs at full speed. Elsewhere these do nothing."""

from __future__ import annotations

import os
import platform
import resource
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import mlx.core as mx
import numpy as np

from ds4mlx.errors import ResourceError

_KEEP_ALIVE_SECONDS = 0.5
_OLDEST_MACOS = 15  # the first with residency sets
_DESCRIPTORS = 4096  # macOS refuses more than 10,240
_WIRED_MARGIN = (32 << 20) - 1  # covers MLX's 1 MiB heap, and 1,900 small buffers that Metal rounds up to a page

_filler: list[mx.array] = []  # see `freeze_wired`


def on_metal() -> bool:
    """Whether MLX computes on a Mac's GPU. MLX's CUDA back end also calls its device `mx.gpu`."""
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def configure_mlx() -> None:
    """MLX reads these once, when it first uses the GPU. A value that the user has set stands."""
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or an M5 runs the router and the mixers at reduced precision
    # With a display on, macOS 26 kills GPU work that holds it up. This relaxes that, though it does not end it.
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    # The defaults end a command buffer every 40 or 50 launches. A far larger size would hold 38 GB of prefill scratch.
    os.environ.setdefault("MLX_MAX_OPS_PER_BUFFER", "1000")
    os.environ.setdefault("MLX_MAX_MB_PER_BUFFER", "400")


def check_macos() -> None:
    if (release := platform.mac_ver()[0]) and int(release.split(".")[0]) < _OLDEST_MACOS:
        raise ResourceError(
            f"ds4mlx needs macOS {_OLDEST_MACOS} or later, and this is {release}, on which MLX cannot keep a model in "
            "memory. Update macOS."
        )


def raise_file_limit() -> None:
    """macOS starts a process with 256 descriptors, which the readers and a server's connections soon use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Shared:
    """A setting of the whole process. Engines may close in any order: the first sets it, and the last puts it back."""

    def __init__(self, setting: Callable[..., Iterator[None]]) -> None:
        self._setting = contextmanager(setting)
        self._lock = threading.RLock()
        self._holders = 0
        self._undo = ExitStack()

    @property
    def is_set(self) -> bool:
        return self._holders > 0

    @contextmanager
    def __call__(self, *values: int) -> Iterator[None]:
        with self._lock:
            if not self._holders and on_metal():
                self._undo.enter_context(self._setting(*values))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()


@contextmanager
def wired() -> Iterator[None]:
    """Keep the arrays that are allocated from here until `freeze_wired` in physical memory, until the context ends.

    With unwired weights, each token pages them in again, which is tens of times slower.
    """
    with _wiring():
        if on_metal():
            mx.set_wired_limit(_working_set())
        yield
    freeze_wired()  # if another engine is open, or temporaries would take the place of this one's weights


def freeze_wired() -> None:
    """Keep the arrays that exist now wired, and wire no later one.

    Buffers that keep joining and leaving Metal's residency sets have been seen to panic macOS. MLX wires any new buffer
    that fits under its limit, and unwires arbitrary ones if the limit is too low, so the limit must be met exactly.
    MLX does not say how much is wired. So set the limit a little high, and fill the rest with ever smaller arrays.
    """
    if not (_wiring.is_set and on_metal()) or sys.is_finalizing():
        return
    _filler.clear()
    mx.clear_cache()
    active = mx.get_active_memory()
    margin = min(_WIRED_MARGIN, active // 32)
    mx.set_wired_limit(min(active + margin, _working_set()))
    for power in reversed(range(margin.bit_length())):
        _filler.append(mx.array(np.zeros(1 << power, np.uint8)))


def _working_set() -> int:
    return int(mx.device_info()["max_recommended_working_set_size"])


@_Shared
def _wiring() -> Iterator[None]:
    before = mx.set_wired_limit(_working_set())
    done = threading.Event()
    thread = threading.Thread(target=_keep_alive, args=(done,), name="ds4mlx-keep-alive", daemon=True)
    thread.start()
    yield
    done.set()
    if not sys.is_finalizing():  # when a daemon thread would never end
        thread.join()
        with suppress(RuntimeError):  # the memory must be unwired even if the GPU has failed
            mx.synchronize()
        mx.set_wired_limit(before)
        _filler.clear()


@_Shared
def limited(budget: int, scratch: int) -> Iterator[None]:
    """On a GPU, MLX keeps all buffers that are freed, for reuse. Make it give them back before they break a budget."""
    memory = mx.set_memory_limit(budget)
    cache = mx.set_cache_limit(scratch)
    yield
    mx.set_memory_limit(memory)
    mx.set_cache_limit(cache)


def _keep_alive(done: threading.Event) -> None:
    """macOS unwires the memory of a GPU that has been idle for about six seconds."""
    while not done.wait(_KEEP_ALIVE_SECONDS) and threading.main_thread().is_alive():
        with suppress(RuntimeError):  # if the GPU is failing, a reply will say so
            mx.eval(mx.array(1) + 1)
    mx.clear_streams()


@_Shared
def awake() -> Iterator[None]:
    """Keep the Mac from idle sleep, for no longer than this process lives."""
    # Unless close_fds is off, Python forks, and a child can then spin for ever in Metal's fork handlers.
    with subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())], close_fds=False) as process:
        yield
        process.terminate()
