"""How a matvec is spread over the GPU's threads, and how its matrices are described to matvec.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import mlx.core as mx

from ds4mlx.metal.launch import Constant, Launch, LaunchOptions, dtype_name
from ds4mlx.quant.matrix import DENSE, Form

# What keeps the largest GPU's 80 cores loading: a few threadgroups and some 500 threads on each.
_THREADGROUPS = 400
_THREADS = 40_000
_SHAPES = (8, 4), (16, 4), (8, 2), (16, 2), (32, 2), (32, 1)  # lanes and depth, from the fewest loads of x to the most


class Layout(NamedTuple):
    """The division of a matvec among a threadgroup's threads."""

    lanes: int  # of a SIMD group, that share a matrix row
    depth: int  # matrix rows that each lane works on
    simds: int  # SIMD groups in a threadgroup
    grouped: bool = True  # a step's rows that chose one expert share its loads; either way the bits are the same

    def __str__(self) -> str:
        return f"{self.lanes}x{self.depth}x{self.simds}{'' if self.grouped else ' ungrouped'}"

    def tiles(self, outputs: int) -> int:
        return -(-outputs // (32 // self.lanes * self.depth))

    @property
    def constants(self) -> dict[str, Constant]:
        return {"LANES": self.lanes, "DEPTH": self.depth, "SIMDS": self.simds}


class Tile(NamedTuple):
    """What one SIMD group of the grouped matmul makes at a time. Both are multiples of 8."""

    rows: int
    outputs: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.outputs}"

    @property
    def constants(self) -> dict[str, Constant]:
        return {"TILES": self.rows // 8, "DEPTH": self.outputs // 8}


Division = TypeVar("Division", Layout, Tile)


def layouts(form: Form, outputs: int, simds: int | None = None) -> list[Layout]:
    """A few layouts worth timing, for `outputs` sums over rows of `form`. The first is the one to use untimed.

    `simds` is given if SIMD groups have work of their own; otherwise they share the columns.
    """
    bits = _bits(form)
    chunks = form.columns // (8 if bits >= 16 else 16 if bits == 8 else 32)

    def filled(lanes: int, depth: int) -> Layout:
        layout = Layout(lanes, depth, simds or (2 if chunks >= 2 * lanes else 1))
        while not simds and layout.tiles(outputs) * 32 * layout.simds < _THREADS and can_double(layout):
            layout = layout._replace(simds=2 * layout.simds)
        return layout

    def can_double(layout: Layout) -> bool:
        return layout.simds < 8 and 2 * layout.simds * layout.lanes <= chunks

    fitting = [filled(lanes, depth) for lanes, depth in _SHAPES if lanes == 8 or 2 * lanes <= chunks]
    plentiful = [layout for layout in fitting if layout.tiles(outputs) >= _THREADGROUPS] or fitting[-1:]
    first = min(plentiful, key=lambda layout: chunks % layout.lanes > 0)  # if possible, no lane idles at a row's end
    nearest = sorted(fitting, key=lambda layout: abs(fitting.index(layout) - fitting.index(first)))
    other = first._replace(simds=2 * first.simds) if not simds and can_double(first) else fitting[-1]
    return list(dict.fromkeys([*nearest[:3], other]))


def options(
    job: str,
    forms: Sequence[Form],
    dtype: mx.Dtype,
    among: Sequence[Division],
    launch: Callable[[Division], Launch],
    count: int = 1,
) -> LaunchOptions | None:
    """A launch for each layout, or None if matvec.h cannot read one of the matrices. A row reads `count` of each."""
    if not all(map(_readable, forms)):
        return None
    title = f"{job} {' + '.join(map(_title, forms))} on {dtype_name(dtype)}"
    return LaunchOptions(title, {str(layout): launch(layout) for layout in among}, count * sum(map(_nbytes, forms)))


def operands(dtype: mx.Dtype, rows: int, stride: int, forms: Sequence[Form]) -> tuple[list[str], dict[str, Constant]]:
    """The input names and the constants for `rows` rows of x, `stride` apart, and the matrices a and perhaps b."""
    inputs = ["x"]
    constants: dict[str, Constant] = {"X": dtype, "X_ENCODING": dtype_name(dtype).upper(), "X_STRIDE": stride}
    constants |= {"ROWS": rows, "WIDTH": forms[0].columns}
    for name, form in zip("ab", forms, strict=False):
        mode, _, group = form.format
        arrays = [name, f"{name}_scales", f"{name}_biases"][: {"dense": 1, "affine": 3}.get(mode, 2)]
        encoding = dtype_name(form.dtype) if form.format == DENSE else mode
        inputs += arrays
        constants |= {
            f"{name.upper()}_FORMAT": f"{encoding.upper()}, {_bits(form)}, {group or 32}",
            f"{name.upper()}_SCALE_ROWS": form.scale_rows,
            f"{name.upper()}_ARRAYS": ", ".join((arrays + 2 * arrays[-1:])[:3]),  # what a format lacks is never read
            f"{name.upper()}_OUTPUTS": form.rows,
        }
    return inputs, constants


def _bits(form: Form) -> int:
    return form.format.bits or 8 * form.dtype.size


def _nbytes(form: Form) -> int:
    mode, _, group = form.format
    scaling = (2 if mode == "affine" else 1) * form.columns // group * form.dtype.size if group else 0
    return form.rows * (form.columns * _bits(form) // 8 + scaling)


def _readable(form: Form) -> bool:
    whole_chunks = form.columns % 32 == 0 and form.format.group % 32 == 0
    return whole_chunks and form.rows * form.columns * _bits(form) >= 256  # under 8 words, it is not in device memory


def _title(form: Form) -> str:
    mode, bits, group = form.format
    kind = {"dense": dtype_name(form.dtype), "affine": f"affine{bits}/{group}"}.get(mode, mode)
    return f"{form.rows}x{form.columns} {kind}"
