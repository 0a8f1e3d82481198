"""From a .metal file and a set of sizes to something that can be called with arrays.

A .metal file is a kernel's body; MLX writes the signature. Its `#include "name.h"` lines move above the signature,
after the launch's constants, which are macros and type aliases. So helpers see the sizes and `#if` works on them, and
the host pays for no template arguments at each call.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVarTuple

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS

Constant = bool | int | float | str | mx.Dtype
Shape = tuple[int, ...]
Prepared = Callable[[Sequence[Any]], list[mx.array]]
"""A launch that lacks only its inputs."""

Sizes = TypeVarTuple("Sizes")
_Variant = tuple[str, int]  # a kernel's name, and its row count

MOST_THREADS = 256
"""In a threadgroup. Metal allows 1024, but fewer to a kernel that uses many registers, and how few varies by chip."""

_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
_SYSTEM_INCLUDE = re.compile(r"^#include <.*>$", re.MULTILINE)
_MOST_PLANS = 1024  # shapes follow the context's length, so a long run would otherwise collect plans without end


def available() -> bool:
    return mx.metal.is_available()


def has_tensor_units() -> bool:
    """Whether the GPU is an M5 or later, under a macOS that lets kernels use its tensor units."""
    return mx.metal.is_nax_available()


def environment() -> dict[str, str]:
    """The chip, the system and the version of MLX, any of which may change a kernel's speed or its bits."""
    device = mx.device_info()
    return {
        "chip": f"{device.get('device_name')} ({device.get('architecture')})",
        "os": os.uname().version,  # `platform.platform` would fork
        "mlx": mx.__version__,  # type: ignore[attr-defined]
    }


class Launch(NamedTuple):
    """One dispatch, but for its input arrays."""

    source: str  # the stem of a .metal file in kernels/
    inputs: Sequence[str]
    outputs: Mapping[str, tuple[Sequence[int], mx.Dtype]]
    constants: Mapping[str, Constant]
    threadgroups: tuple[int, int, int]
    threads: int  # in each threadgroup, along x


class LaunchOptions(NamedTuple):
    """Launches that do one job and give the same bits, by the name of their layout. Tuning chooses among them."""

    job: str
    launches: Mapping[str, Launch]
    nbytes: int  # of the weights that one row reads

    @property
    def default(self) -> str:
        """The layout to use where tuning has not chosen."""
        return next(iter(self.launches))


class Declined(Exception):
    """The signal that there is no kernel for these arguments."""


class Launcher:
    """One operation's prepared launches: `launcher(plan, *sizes)(inputs)` runs the Launch `plan(*sizes)`.

    A decode step makes some 800 of these calls, so all but the first are one dictionary look-up. A plan may also give
    LaunchOptions, which `choices` (job to layout) decides, or None if the kernel does not cover such sizes.

    A launcher that `checks` lists a variant in `unchecked` at every launch until `accept` is called, so an interrupted
    check is simply done again.
    """

    def __init__(self, choices: Mapping[str, str] | None = None, checks: bool = False) -> None:
        self.choices = {} if choices is None else choices
        self.offered: LaunchOptions | None = None  # the last that a plan gave
        self.unchecked: set[_Variant] = set()
        self._checks = checks
        self._accepted: set[_Variant] = set()
        self._prepared: dict[tuple[Any, ...], Prepared] = {}

    def __call__(self, plan: Callable[[*Sizes], Launch | LaunchOptions | None], *sizes: *Sizes) -> Prepared:
        prepared = self._prepared.get((plan, sizes))
        if prepared is None:
            prepared = self._resolve(plan(*sizes))
            if len(self._prepared) >= _MOST_PLANS:
                self._prepared.clear()
            if not self.unchecked:
                self._prepared[plan, sizes] = prepared
        return prepared

    def accept(self) -> None:
        """The variants in `unchecked` have passed."""
        self._accepted |= self.unchecked
        self.unchecked.clear()

    def _resolve(self, plan: Launch | LaunchOptions | None) -> Prepared:
        if plan is None:
            return _decline
        if isinstance(plan, Launch):
            return self._prepare(plan)
        self.offered = plan
        return self._prepare(plan.launches[self.choices.get(plan.job, plan.default)])

    def _prepare(self, launch: Launch) -> Prepared:
        shapes, dtypes = zip(*launch.outputs.values(), strict=True)
        header, body = assemble(launch)
        name = f"{launch.source}_{hashlib.sha256(header.encode()).hexdigest()[:8]}"
        # MLX passes inputs of under 8 elements in another address space, so each row count may be a new compile.
        variant = name, min(shapes[0][0], MAX_DECODE_TOKENS + 1)
        if self._checks and variant not in self._accepted:
            self.unchecked.add(variant)
        kernel: Any = mx.fast.metal_kernel(name, list(launch.inputs), list(launch.outputs), body, header)
        x, y, z = launch.threadgroups
        grid = (x * launch.threads, y, z)
        group = (launch.threads, 1, 1)
        # Not `partial`, which copies its keywords at each call: a fifth of the cost of a launch.
        return lambda inputs: kernel(
            inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, grid=grid, threadgroup=group
        )


def _decline(inputs: Sequence[mx.array]) -> list[mx.array]:
    raise Declined


def threads_for(items: int) -> int:
    """A threadgroup of whole SIMD groups that gives each item a thread, if it can."""
    return min(32 * math.ceil(items / 32), MOST_THREADS)


def spread(items: int, y: int, z: int = 1) -> tuple[tuple[int, int, int], int]:
    """A Launch's `threadgroups` and `threads` for at least one thread an item along x."""
    threads = threads_for(items)
    return (math.ceil(items / threads), y, z), threads


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def assemble(launch: Launch) -> tuple[str, str]:
    """The header and the body that MLX is given."""
    body = _read(f"{launch.source}.metal")
    included = dict[str, str]()

    def include(text: str) -> str:
        for name in _INCLUDE.findall(text):
            if name not in included:
                included[name] = include(_read(name))
        return _INCLUDE.sub("", text)

    body = include(body)
    helpers = "\n".join(included.values())
    system = _SYSTEM_INCLUDE.findall(helpers)  # first, where our macros cannot change them
    constants = [_declare(name, value) for name, value in launch.constants.items()]
    return "\n".join([*system, *constants, _SYSTEM_INCLUDE.sub("", helpers), ""]), body


@cache
def _read(name: str) -> str:
    """Without comments and indentation: MLX copies the source for each call, and hashes it for each dispatch."""
    return re.sub(
        r"^ +| *//.*", "", files("ds4mlx.metal").joinpath("kernels", name).read_text("utf-8"), flags=re.MULTILINE
    )


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, mx.Dtype):
        return f"using {name} = {'float' if value == mx.float32 else f'{dtype_name(value)}_t'};"
    if isinstance(value, float):
        return f"#define {name} {f'{value!r}f' if math.isfinite(value) else 'INFINITY'}"
    return f"#define {name} {value if isinstance(value, str) else int(value)}"
