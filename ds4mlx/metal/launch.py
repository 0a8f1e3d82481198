"""From a .metal file and a set of sizes to something that can be called with arrays.

A .metal file is a kernel's body; MLX writes the signature. Its `#include "name.h"` lines move above the signature,
after the launch's constants, which are macros and type aliases. So helpers see the sizes and `#if` works on them, and
the host pays for no template arguments at each call.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS

Constant = bool | int | float | str | mx.Dtype

NATIVE = "mlx"
"""The choice of MLX's own operation, on all of a step's rows at once, over a kernel's layouts."""

BY_ROW = "mlx by row"
"""The same on one row at a time, which is sure to keep rows independent."""

_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
_MOST_PLANS = 4096  # shapes follow the context's length, so a long run would otherwise collect plans without end


def available() -> bool:
    return mx.metal.is_available()


class Launch(NamedTuple):
    """One dispatch, but for its input arrays."""

    source: str  # the stem of a .metal file in kernels/
    inputs: Sequence[str]
    outputs: Mapping[str, tuple[Sequence[int], mx.Dtype]]
    constants: Mapping[str, Constant]
    threadgroups: tuple[int, int, int]
    threads: int  # in each threadgroup, along x


class LaunchOptions(NamedTuple):
    """Launches that do one job, by the name of their layout. Unless tuning has chosen, the first is used."""

    job: str  # the same for every row count, as the choice must be
    launches: Mapping[str, Launch]
    nbytes: int  # of the weights that one row reads


class Undecided(Exception):
    """Asks the caller to choose for this job, and to call again."""

    def __init__(self, options: LaunchOptions) -> None:
        self.options = options


class Declined(Exception):
    """No kernel is to run: there is none for these arguments, or else MLX's own operation was chosen."""

    def __init__(self, choice: str | None = None) -> None:
        self.choice = choice


class Launcher(dict[tuple[Any, ...], Callable[..., list[mx.array]]]):
    """One operation's prepared launches: `launcher[plan, *sizes](inputs=[...])` runs the Launch `plan(*sizes)`.

    A decode step makes some 800 of these calls, so all but the first are one dictionary look-up. A plan may also
    give Options, which `choices` (job to layout) decides, or None if the kernel does not cover such sizes. A launcher
    that `asks` raises Undecided for a job that `choices` lacks.
    """

    def __init__(self, choices: Mapping[str, str] | None = None, asks: bool = False) -> None:
        self.choices = {} if choices is None else choices
        self._asks = asks
        self.untried = False  # set when a launch needs a Metal compile that has not been checked yet
        self._kernels: dict[tuple[str, int], Any] = {}

    def forget(self) -> None:
        """Make every variant new again."""
        self.clear()
        self._kernels.clear()

    def __missing__(self, key: tuple[Any, ...]) -> Callable[..., list[mx.array]]:
        plan: Launch | LaunchOptions | None = key[0](*key[1:])
        if len(self) >= _MOST_PLANS:
            self.clear()
        if plan is None:
            self[key] = partial(_decline, None)
        elif isinstance(plan, Launch):
            self[key] = self._prepare(plan)
        elif self._asks and plan.job not in self.choices:
            raise Undecided(plan)
        elif (choice := self.choices.get(plan.job, "")) in (NATIVE, BY_ROW):
            self[key] = partial(_decline, choice)
        else:
            self[key] = self._prepare(plan.launches.get(choice) or next(iter(plan.launches.values())))
        return self[key]

    def _prepare(self, launch: Launch) -> Callable[..., list[mx.array]]:
        shapes, dtypes = zip(*launch.outputs.values(), strict=True)
        header, body = assemble(launch)
        name = f"{launch.source}_{hashlib.sha256(header.encode()).hexdigest()[:8]}"
        # MLX passes inputs of under 8 elements in another address space, so each row count may be a new compile.
        variant = name, min(shapes[0][0], MAX_DECODE_TOKENS)
        if variant not in self._kernels:
            self._kernels[variant] = mx.fast.metal_kernel(name, list(launch.inputs), list(launch.outputs), body, header)
            self.untried = True
        kernel = self._kernels[variant]
        (x, y, z) = launch.threadgroups
        grid = (x * launch.threads, y, z)
        group = (launch.threads, 1, 1)
        # Not `partial`, which copies its keywords at each call: a fifth of the cost of a launch.
        return lambda inputs: kernel(
            inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, grid=grid, threadgroup=group
        )


def _decline(choice: str | None, inputs: Sequence[mx.array]) -> list[mx.array]:
    raise Declined(choice)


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
    lines = [_declare(name, value) for name, value in launch.constants.items()]
    return "\n".join([*lines, *included.values(), ""]), body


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
