"""Patches `mlx.core` so that it reports a GPU, and computes and allocates as it would on one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import mlx.core as mx

from tests.support.mslsim.extensions import extension

from .device import Device
from .dry import dry_run
from .products import Products

_MEMORY_FUNCTIONS = (
    *("get_active_memory", "get_cache_memory", "get_peak_memory", "get_memory_limit"),
    *("reset_peak_memory", "clear_cache", "set_memory_limit", "set_cache_limit", "set_wired_limit"),
)
_TAKE_A_DEVICE = (
    *("default_stream", "new_stream", "new_thread_local_stream", "new_thread_unsafe_stream"),
    *("stream", "synchronize", "set_default_device", "is_available", "device_count"),
)


def backend() -> ModuleType:
    """The extension that backend.cpp defines."""
    sources = "backend.cpp", "allocator.h", "interpose.h"
    return extension("virtual_mac_backend", *(Path(__file__).parent / name for name in sources))


@contextmanager
def metal(device: Device, dry: bool) -> Iterator[None]:
    """Everything of Metal but its custom kernels. If `dry`, MLX's heavy operations give zeros at no cost."""
    with ExitStack() as patches:

        def patch(owner: Any, name: str, value: Any) -> None:
            patches.enter_context(mock.patch.object(owner, name, value))

        products = Products(device)
        patch(mx.metal, "is_available", lambda: True)
        patch(mx.metal, "is_nax_available", lambda: products.has_tensor_units)
        patch(mx, "default_device", lambda: mx.Device(mx.gpu))
        patch(mx, "device_info", lambda d=None: asdict(device))
        for name in _MEMORY_FUNCTIONS:
            patch(mx, name, getattr(backend(), name))
        for name in _TAKE_A_DEVICE:
            patch(mx, name, _on_the_cpu(getattr(mx, name)))
        if dry:
            patches.enter_context(dry_run())
        else:
            for name in products.NAMES:
                patch(mx, name, getattr(products, name))
            patch(mx.array, "__matmul__", lambda a, b: products.matmul(a, b))

        backend().compile_without_fusing()  # the CPU back end would run g++ for each fused operation
        patches.callback(mx.enable_compile)
        working_set = device.max_recommended_working_set_size
        backend().start(device.memory_size, working_set, device.max_buffer_length, device.resource_limit)
        patches.callback(backend().stop)
        yield


def _on_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def moved(value: Any) -> Any:
        return mx.Device(mx.cpu) if isinstance(value, mx.Device | mx.DeviceType) else value

    return lambda *args, **kwargs: function(*map(moved, args), **{key: moved(kwargs[key]) for key in kwargs})
