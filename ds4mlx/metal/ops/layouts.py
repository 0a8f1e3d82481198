"""How a matvec is spread over the GPU's threads, and how its matrices are described to matvec.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.launch import Constant, Launch, LaunchOptions, dtype_name
from ds4mlx.quant.matrix import DENSE, Form

ROW_CLASSES = range(1, 2), range(2, 4), range(4, 7), range(7, MAX_DECODE_TOKENS + 1)
"""The row counts of a step that share a layout. Six is a drafted block, and eight a full batch."""

# What keeps the largest GPU's 80 cores loading: a few threadgroups and some 500 threads on each.
_THREADGROUPS = 400
_THREADS = 40_000
_LEAST_THREADGROUPS = 160  # two for each core, which is enough where arithmetic and not memory is the limit
_MOST_SUMS = 32  # in a lane's registers
_SHAPES = (8, 4), (16, 4), (8, 2), (16, 2), (32, 2), (32, 1)  # lanes and depth, from the fewest loads of x to the most


class Layout(NamedTuple):
    """The division of a matvec among a threadgroup's threads. Only `lanes` and `simds` set the order of a sum."""

    lanes: int  # of a SIMD group, that share a matrix row
    depth: int  # matrix rows that each lane works on
    simds: int  # SIMD groups in a threadgroup
    grouped: bool = True  # a step's rows that chose one expert share its loads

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


def row_class(rows: int) -> range:
    return next(each for each in ROW_CLASSES if rows in each)


def step_job(name: str, rows: int) -> str:
    """The start of a job's title, which all the row counts of a class share."""
    return f"{name}, up to {row_class(rows)[-1]} rows,"


def layouts(form: Form, outputs: int, rows: int, simds: int | None = None) -> list[Layout]:
    """The layouts worth timing for `rows` rows of x times `outputs` rows of `form`, the default first.

    They differ only in depth, so all give the same bits. More depth shares each load and conversion of x among more
    weights, and costs registers and threadgroups. `simds` is given if SIMD groups have work of their own; otherwise
    they share the columns.
    """
    layout = _one_row_layout(form, outputs, simds)
    most_rows = row_class(rows)[-1]
    while most_rows > 1 and layout.depth < 4 and layout.tiles(outputs) >= 2 * _LEAST_THREADGROUPS:
        layout = layout._replace(depth=2 * layout.depth)
    depths = layout.depth, layout.depth // 2, 2 * layout.depth
    return [layout._replace(depth=depth) for depth in depths if 0 < depth * most_rows <= _MOST_SUMS]


def _one_row_layout(form: Form, outputs: int, simds: int | None) -> Layout:
    """The layout that fixes a shape's order of sums. It depends on neither the chip nor a timing."""
    chunks = form.columns // _chunk_columns(form)
    fitting = [Layout(lanes, depth, 1) for lanes, depth in _SHAPES if lanes == 8 or 2 * lanes <= chunks]
    plentiful = [layout for layout in fitting if layout.tiles(outputs) >= _THREADGROUPS] or fitting[-1:]
    layout = min(plentiful, key=lambda each: chunks % each.lanes > 0)  # if possible, no lane idles at a row's end
    if simds is None:
        simds = 2 if chunks >= 2 * layout.lanes else 1
        while layout.tiles(outputs) * 32 * simds < _THREADS and simds < 8 and 2 * simds * layout.lanes <= chunks:
            simds *= 2
    return layout._replace(simds=simds)


def _chunk_columns(form: Form) -> int:
    """How many weights of a row a lane loads at once, as in matvec.h."""
    if form.format == DENSE:
        return 8
    return 16 if form.format.bits == 8 else 32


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
    title = f"{job} {count} of {' + '.join(map(_title, forms))} on {dtype_name(dtype)}"
    return LaunchOptions(title, {str(layout): launch(layout) for layout in among}, count * sum(map(_nbytes, forms)))


def operands(dtype: mx.Dtype, rows: int, stride: int, forms: Sequence[Form]) -> tuple[list[str], dict[str, Constant]]:
    """The input names and the constants for `rows` rows of x, `stride` apart, and the matrices a and perhaps b."""
    inputs = ["x"]
    constants: dict[str, Constant] = {"X": dtype, "X_ENCODING": dtype_name(dtype).upper(), "X_STRIDE": stride}
    constants |= {"ROWS": rows, "WIDTH": forms[0].columns}
    for name, form in zip("ab", forms, strict=False):
        arrays = _array_names(name, form)
        inputs += arrays
        constants |= {
            f"{name.upper()}_FORMAT": f"{_encoding(form)}, {_bits(form)}, {form.format.group or 32}",
            f"{name.upper()}_SCALE_ROWS": form.scale_rows,
            f"{name.upper()}_ARRAYS": ", ".join((arrays + 2 * arrays[-1:])[:3]),  # what a format lacks is never read
            f"{name.upper()}_OUTPUTS": form.rows,
        }
    return inputs, constants


def _array_names(name: str, form: Form) -> list[str]:
    """The kernel's names for a matrix's `step_arrays`."""
    if form.format == DENSE:
        return [name]
    if form.format.mode == "affine":
        return [name, f"{name}_scales", f"{name}_biases"]
    if form.packed:
        return [name, f"{name}_scales", f"{name}_exceptions"]
    return [name, f"{name}_scales"]


def _encoding(form: Form) -> str:
    """The member of weights.h's Encoding."""
    if form.format == DENSE:
        return dtype_name(form.dtype).upper()
    return "PACKED_MXFP4" if form.packed else form.format.mode.upper()


def _bits(form: Form) -> int:
    return form.format.bits or 8 * form.dtype.size


def _nbytes(form: Form) -> int:
    """Of the weights, without their scales."""
    return form.rows * form.columns * _bits(form) // 8


def _readable(form: Form) -> bool:
    if form.packed and form.rows < 8:
        return False  # its words could be in constant memory, and its exceptions never are
    whole_chunks = form.columns % 32 == 0 and form.format.group % 32 == 0
    return whole_chunks and form.rows * form.columns * _bits(form) >= 256  # under 8 words, it is not in device memory


def _title(form: Form) -> str:
    mode, bits, group = form.format
    kind = {"dense": dtype_name(form.dtype), "affine": f"affine{bits}/{group}"}.get(mode, mode)
    return f"{form.rows}x{form.columns} {'packed ' if form.packed else ''}{kind}"
