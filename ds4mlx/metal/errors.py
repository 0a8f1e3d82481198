"""Failures of the GPU itself, told apart from a kernel's own faults by the messages of MLX's Metal back end."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.errors import ResourceError

_FAILURE = re.compile(
    r"\[METAL\] Command buffer execution failed"
    r"|\[(metal::)?malloc\]"
    r"|\[metal::(load_device|CommandEncoder)\]"
    r"|Failed to create Metal shared event"
    r"|Unable to construct residency set"
    r"|Unable to reach MTLCompilerService"
)
_BANNED = re.compile(r"Submissions ?Ignored")
_KILLED = re.compile(r"Impacting ?Interactivity|Time ?out|Error ?Hang|GPU Hang|Innocent ?Victim", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"malloc\]|Insufficient Memory|OutOfMemory")


class CommandBufferKilled(ResourceError):
    """GPU work that macOS stopped because it ran for too long. The same work may succeed in smaller pieces."""


class GPUBanned(ResourceError):
    """After repeated GPU errors, macOS ignores all later work of the process. Only a new process can use the GPU."""


def gpu_failure(error: BaseException) -> ResourceError | None:
    """The error to show if MLX raised `error` because Metal failed, and otherwise None.

    A kernel that does not build, or that asks for too many threads, is at fault itself and gives None.
    """
    if not (isinstance(error, RuntimeError) and _FAILURE.search(str(error))):
        return None
    detail = " ".join(str(error).split()).rstrip(".")
    if _BANNED.search(detail):
        return GPUBanned(
            f"After earlier GPU errors, macOS ignores this process's work ({detail}). "
            "Start ds4mlx again, with a smaller --prefill-chunk if this came during a prompt."
        )
    if _OUT_OF_MEMORY.search(detail):
        return ResourceError(
            f"The GPU ran out of memory ({detail}). Close other programs, or lower --memory or --context."
        )
    if _KILLED.search(detail):
        return CommandBufferKilled(
            f"macOS stopped the GPU's work ({detail}). "
            "Close other programs that use the GPU, or let the display sleep, and try again."
        )
    return ResourceError(
        f"Metal failed ({detail}). Start ds4mlx again. If it fails again, try --kernels ops, "
        "and report this with the output of `ds4mlx doctor`."
    )


def translate_gpu_error(error: BaseException) -> BaseException:
    """Return a Metal failure as a ResourceError with a remedy, and any other error as it is."""
    if failure := gpu_failure(error):
        failure.__cause__ = error
        return failure
    return error


@contextmanager
def translate_gpu_errors() -> Iterator[None]:
    """Raise a Metal failure inside the block as a ResourceError with a remedy."""
    try:
        yield
    except RuntimeError as error:
        if failure := gpu_failure(error):
            raise failure from error
        raise


def to_numpy(array: mx.array) -> NDArray[Any]:
    """A copy on the host of an array that may still be lazy or queued, or else the GPU's failure.

    MLX raises a failure only once. `np.array` alone would swallow it, try again, and return garbage.
    """
    mx.eval(array)
    return np.array(array)
