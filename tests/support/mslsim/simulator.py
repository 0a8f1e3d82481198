"""The stand-in for `mx.fast.metal_kernel`."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx.core.fast import metal_kernel as mlx_metal_kernel

from .compiler import CACHE, HERE, Compiler
from .errors import CompileError
from .extensions import extension
from .runtime import Order, load
from .source import generated_source, translate

_LEAST_DEVICE_SIZE = 8  # MLX passes a smaller input in the `constant` address space
_WHOLE_BUFFERS = re.compile(r"^#define WHOLE_BUFFERS (.*)", re.MULTILINE)  # inputs that are read past their view


def gpu_module() -> ModuleType:
    """The extension that gpu.cpp defines."""
    return extension("mslsim_gpu", *(HERE / name for name in ("gpu.cpp", "launch.cpp", "launch.h", "dispatch.h")))


@dataclass(frozen=True)
class Launch:
    """A record of one dispatch."""

    name: str
    grid: tuple[int, ...]
    threadgroup: tuple[int, ...]
    loaded: dict[str, int]  # bytes by buffer, summed over threads as if there were no cache; zero when unchecked

    @property
    def threadgroups(self) -> int:
        return math.prod(-(-threads // size) for threads, size in zip(self.grid, self.threadgroup, strict=True))


class Simulator:
    """A GPU for custom kernels. It runs each launch once in each of `orders`, and requires the same bits.

    Args:
        checked: False skips the checks on casts, loads and stores, for speed.
        lazy: False runs a kernel when it is called, so that a `CompileError` or a `KernelError` points at the call.
            True makes it an MLX primitive, which `mx.compile` can record and which fails in `mx.eval`, as on Metal.
        dry: True compiles and runs nothing, and fills every output with zeros.
        cache: Where compiled kernels are kept.
    """

    def __init__(
        self,
        *,
        orders: Sequence[Order] = tuple(Order),
        checked: bool = True,
        lazy: bool = False,
        dry: bool = False,
        cache: Path | None = None,
    ) -> None:
        self.orders = orders
        self.gpu = gpu_module().Gpu()  # counts lazy launches, and holds the faults that are planted in them
        self._checked = checked
        self._lazy = lazy
        self._dry = dry
        self._compiler = Compiler(cache or CACHE)
        self._variants: dict[tuple[Any, ...], dict[tuple[Any, ...], Any]] = {}  # by source, then by signature
        self._recordings: list[list[Launch]] = []

    @contextmanager
    def installed(self) -> Iterator["Simulator"]:
        """Replaces `mx.fast.metal_kernel`. Only lazy kernels can be traced, so for others `mx.compile` is off."""
        if not self._lazy:
            mx.disable_compile()
        try:
            with mock.patch.object(mx.fast, "metal_kernel", self.metal_kernel):
                yield self
        finally:
            mx.enable_compile()

    @contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        """Collects the launches that run inside the block. Lazy ones appear in the list when it ends."""
        self._collect(keep_recording=True)
        self._recordings.append([])
        try:
            yield self._recordings[-1]
            if self._lazy:
                mx.synchronize()
        finally:
            self._collect(keep_recording=len(self._recordings) > 1)
            self._recordings.pop()

    def metal_kernel(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        **options: Any,
    ) -> Callable[..., list[mx.array]]:
        definition = name, tuple(input_names), tuple(output_names), source, header, ensure_row_contiguous
        kernel: Any = mlx_metal_kernel(*definition, **options)
        variants = self._variants.setdefault((*definition, repr(options)), {})
        whole = " ".join(_WHOLE_BUFFERS.findall(header)).split()
        new_variant = partial(gpu_module().Variant, name, input_names, output_names, ensure_row_contiguous, whole)

        def call(*, inputs: Sequence[Any], init_value: float | None = None, **launch: Any) -> list[mx.array]:
            arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
            shapes = launch["output_shapes"]
            dtypes = launch["output_dtypes"]
            forms = tuple(map(_form, arrays))
            signature = forms, tuple(dtypes), len(shapes), repr(launch.get("template"))
            if signature not in variants:
                text = generated_source(kernel, [mx.zeros(*form) for form in forms], **launch)
                variants.setdefault(signature, new_variant(**self._compiled(*text)))
            initial = [] if init_value is None else [bytes(mx.array([init_value], dtype)) for dtype in dtypes]
            threads = launch["grid"], launch["threadgroup"], [int(order) for order in self.orders]
            outputs = self.gpu.launch(variants[signature], self._lazy, arrays, shapes, dtypes, *threads, initial)
            if self._recordings and not self._lazy:
                self._collect(keep_recording=True)
            return outputs

        return call

    def _compiled(self, name: str, text: str) -> dict[str, Any]:
        """The arguments of a Variant that say how to run it, or why it cannot run."""
        if self._dry:
            return {}
        try:
            translation = translate(name, text)
            library = self._compiler.kernel(translation.cpp, self._checked)
            dispatch, table = load(self._compiler.runtime(), library)
        except CompileError as error:
            if self._lazy:
                return {"build_error": str(error)}
            raise
        code = {"library": str(library), "dispatch": dispatch, "table": table, "checked": self._checked}
        return {"buffers": translation.buffers, **code}

    def _collect(self, keep_recording: bool) -> None:
        for name, grid, threadgroup, loaded in self.gpu.take_records(keep_recording):
            for recording in self._recordings:
                recording.append(Launch(name, tuple(grid), tuple(threadgroup), loaded))


def _form(x: mx.array) -> tuple[tuple[int, ...], mx.Dtype]:
    """The shape and dtype of a small array for which MLX writes the same parameter as for `x`."""
    if not x.ndim:
        return (), x.dtype
    return (1 if x.size < _LEAST_DEVICE_SIZE else _LEAST_DEVICE_SIZE,), x.dtype
