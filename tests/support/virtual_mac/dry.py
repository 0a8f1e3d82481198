"""What a dry run leaves out, so that a hollow checkpoint of the released size runs in seconds and in little memory."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_map

from tests.support.mslsim.simulator import gpu_module

_SKIPPED = (
    *((mx, name) for name in ("quantized_matmul", "gather_qmm", "gather_mm", "quantize", "matmul", "addmm")),
    *((mx.fast, name) for name in ("rms_norm", "scaled_dot_product_attention")),
    (mx.array, "__matmul__"),
)
_LARGE_BYTES = 1 << 20


@contextmanager
def dry_run() -> Iterator[None]:
    """MLX's heavy operations give zeros, and large runs of zeros are never written, so their pages take no memory."""
    with ExitStack() as patches:
        for owner, name in _SKIPPED:
            patches.enter_context(mock.patch.object(owner, name, _skipped(getattr(owner, name))))
        patches.enter_context(mock.patch.object(mx, "zeros", _skipped(mx.zeros, _LARGE_BYTES)))
        patches.enter_context(mock.patch.object(os, "preadv", _skipping_holes(os.preadv)))
        yield


def _skipped(operation: Callable[..., Any], min_bytes: int = 0) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, mx.array)]
        return tree_map(lambda each: gpu_module().skipped(each, inputs) if each.nbytes >= min_bytes else each, result)

    return call


def _skipping_holes(preadv: Callable[..., int]) -> Callable[..., int]:
    def call(descriptor: int, buffers: Sequence[Any], offset: int) -> int:
        size = sum(memoryview(buffer).nbytes for buffer in buffers)
        if size >= _LARGE_BYTES and _end_of_hole(descriptor, offset) >= offset + size:
            return size
        return preadv(descriptor, buffers, offset)

    return call


def _end_of_hole(descriptor: int, offset: int) -> int:
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return os.fstat(descriptor).st_size
