"""The stand-in for `mx.fast.metal_kernel`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.core.fast import metal_kernel as mlx_metal_kernel

from .compiler import Compiler
from .errors import KernelError
from .runtime import Buffer, Order, Program
from .source import generated_source, translate

MAX_THREADS = 1024


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, ...]
    threadgroup: tuple[int, ...]
    loaded: dict[str, int]  # bytes by buffer, summed over threads as if there were no cache; zero when unchecked

    @property
    def threadgroups(self) -> int:
        return math.prod(-(-threads // size) for threads, size in zip(self.grid, self.threadgroup, strict=True))


class Simulator:
    """Runs each launch once in each of `orders` and requires the same bits. `checked=False` skips the checks on
    loads and stores, for speed. Compiled kernels are kept under `cache`."""

    def __init__(
        self, *, orders: Sequence[Order] = tuple(Order), checked: bool = True, cache: Path | None = None
    ) -> None:
        self.orders = orders
        self._checked = checked
        self._compiler = Compiler(cache or Path.home() / ".cache" / "mslsim")
        self._programs: dict[str, tuple[Program, tuple[str, ...]]] = {}
        self._recordings: list[list[Launch]] = []

    @contextmanager
    def installed(self) -> Iterator["Simulator"]:
        """Replaces `mx.fast.metal_kernel`. Simulated kernels are eager and cannot be traced, so `mx.compile` is off."""
        mx.disable_compile()
        try:
            with mock.patch.object(mx.fast, "metal_kernel", self.metal_kernel):
                yield self
        finally:
            mx.enable_compile()

    @contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        """Collects the launches made inside the block."""
        self._recordings.append([])
        try:
            yield self._recordings[-1]
        finally:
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
        kernel: Any = mlx_metal_kernel(
            name, input_names, output_names, source, header, ensure_row_contiguous, **options
        )

        def call(*, inputs: Sequence[Any], init_value: float | None = None, **launch: Any) -> list[mx.array]:
            arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
            program, signature = self._program(*generated_source(kernel, arrays, **launch))
            grid, threadgroup = tuple(launch["grid"]), tuple(launch["threadgroup"])
            if math.prod(threadgroup) > MAX_THREADS or min(*grid, *threadgroup) < 1:
                raise KernelError(f"threadgroup {threadgroup}, grid {grid}: need 1 to {MAX_THREADS} threads a group")
            memory = {
                buffer.name: buffer
                for input_name, x in zip(input_names, arrays, strict=True)
                for buffer in _input_buffers(input_name, x, ensure_row_contiguous, signature)
            }
            specs = zip(output_names, launch["output_shapes"], launch["output_dtypes"], strict=True)
            outputs = [_Output(*spec, init_value) for spec in specs]
            results: list[mx.array] = []
            for order in self.orders:
                memory |= {output.name: output.buffer() for output in outputs}
                loaded = program.dispatch([memory[name] for name in signature], grid, threadgroup, order)
                earlier, results = results, [output.read(memory[output.name], self._checked) for output in outputs]
                for output, before, now in zip(outputs, earlier, results, strict=False):
                    if _elements(before).tobytes() != _elements(now).tobytes():
                        raise KernelError(f"output `{output.name}` depends on the order in which threads run")
            for recording in self._recordings:
                recording.append(Launch(name, grid, threadgroup, loaded))
            return results

        return call

    def _program(self, name: str, text: str) -> tuple[Program, tuple[str, ...]]:
        if text not in self._programs:
            translation = translate(name, text)
            library = self._compiler.kernel(translation.cpp, self._checked)
            self._programs[text] = Program(self._compiler.runtime(), library), translation.buffers
        return self._programs[text]


@dataclass(frozen=True)
class _Output:
    name: str
    shape: Sequence[int]
    dtype: mx.Dtype
    init_value: float | None

    def buffer(self) -> Buffer:
        size = math.prod(self.shape) * self.dtype.size
        if self.init_value is None:  # all ones read as NaN, or -1
            return Buffer.holding(self.name, np.full(size, 0xFF, np.uint8), np.zeros(size, bool))
        filled = mx.full(self.shape, self.init_value, self.dtype)
        return Buffer.holding(self.name, _elements(filled), np.ones(size, bool))

    def read(self, buffer: Buffer, checked: bool) -> mx.array:
        if checked and buffer.written is not None and not buffer.written.all():
            element = buffer.written.argmin() // self.dtype.size
            raise KernelError(f"element {element} of output `{self.name}` was never written")
        result = mx.array(buffer.data).view(self.dtype).reshape(self.shape)
        mx.eval(result)
        return result


def _elements(x: mx.array) -> np.ndarray:
    """A view with the array's own strides. NumPy has no bfloat16."""
    return np.asarray(x.view(mx.uint16) if x.dtype == mx.bfloat16 else x)


def _input_buffers(name: str, x: mx.array, row_contiguous: bool, signature: Sequence[str]) -> Iterator[Buffer]:
    """The bytes that a kernel sees of `x`, and those of its shape, strides and rank if the kernel asks for them."""
    elements = _elements(x)
    if row_contiguous or not elements.size:
        elements = np.asarray(elements, order="C")
    strides = [stride // elements.itemsize for stride in elements.strides]
    if min(strides, default=0) < 0:
        raise KernelError("negative strides are not simulated")
    span = elements.size and 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    yield Buffer.holding(name, np.lib.stride_tricks.as_strided(elements, (span,), (elements.itemsize,)))
    for suffix, values, dtype in (
        ("shape", x.shape, np.int32),
        ("strides", strides, np.int64),
        ("ndim", x.ndim, np.int32),
    ):
        if f"{name}_{suffix}" in signature:
            yield Buffer.holding(f"{name}_{suffix}", np.array(values, dtype))
