"""The shards of a conversion and what goes where in each, worked out from the source's headers alone.

There is a shard for each layer, as in the release. Its routed experts come first, from a page boundary, each in one run
of bytes: w1, w2 and w3, every one followed by its scales. The exceptions of packed scales come last, as only the scales
themselves tell how many there are. What images need has a shard of its own, so that it can be added to a conversion
that lacks it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.checkpoint.catalog import PACKED_SCALES, SCALE_EXCEPTIONS, Catalog
from ds4mlx.checkpoint.files import VISION_SHARD
from ds4mlx.checkpoint.schema import PROJECTIONS, Entry
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.checkpoint.stored import StoredExpert, StoredMatrix, Tensor, layout
from ds4mlx.checkpoint.writer import Declared, Header
from ds4mlx.quant import packed_scales
from ds4mlx.quant.matrix import Form, Format
from ds4mlx.tools.convert.recipe import Recipe

PARTS = {
    "dense": "Dense weights",
    "experts": "Routed experts",
    "drafter": "Drafter",
    "engram": "Engram tables",
    "vision": "Vision tower",
}
_DTYPE_NAMES = {mx.uint32: "U32", mx.uint8: "U8", mx.bfloat16: "BF16"}


class Piece(NamedTuple):
    """Tensors that are copied one for one, a matrix that is quantized to `format`, or one whose scales are packed.

    A table of exceptions that the packing fills has no sources, and an estimated size until it is written.
    """

    part: str  # a key of PARTS
    sources: tuple[Tensor, ...]
    targets: tuple[Declared, ...]
    matrix: StoredMatrix | None = None
    format: Format | None = None
    importance: tuple[str, int] | None = None  # a calibration's key, and the expert
    table: str | None = None  # the tensor that takes its exceptions, if its scales are to be packed

    @property
    def source_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.sources)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.targets)


@dataclass(frozen=True)
class OutputShard:
    """One safetensors file of a conversion, with the pieces that it will hold."""

    name: str
    pieces: list[Piece]
    verbatim: Shard | None = None  # a file of the source that will do as it is

    @property
    def tensors(self) -> list[Declared]:
        return [tensor for piece in self.pieces for tensor in piece.targets]

    @cached_property
    def header(self) -> Header:
        return Header(self.tensors)

    @cached_property
    def sources(self) -> list[Shard]:
        """The files that it needs whole. Each layer's shard also has 1.5 kB for images, which is read by itself."""
        taken = Counter[Shard]()
        for piece in self.pieces:
            for tensor in piece.sources:
                taken[tensor.shard] += tensor.nbytes
        return [shard for shard in taken if self.name != VISION_SHARD or 2 * taken[shard] > shard.size]

    @cached_property
    def tables(self) -> list[str]:
        """The tables of exceptions that packing its scales fills."""
        return [piece.targets[0].name for piece in self.pieces if not piece.sources]

    def with_tables(self, counts: Mapping[str, int]) -> OutputShard:
        """The shard as it was written, given the number of exceptions in each of its `tables`."""
        pieces = [p if p.sources else _table(p.part, p.targets[0].name, counts[p.targets[0].name]) for p in self.pieces]
        return OutputShard(self.name, pieces)

    @property
    def size(self) -> int:
        """An estimate, if it has `tables`."""
        return self.verbatim.size if self.verbatim else self.header.file_size

    @property
    def source_bytes(self) -> int:
        return self.verbatim.size if self.verbatim else sum(piece.source_bytes for piece in self.pieces)


def lay_out(catalog: Catalog, recipe: Recipe) -> list[OutputShard]:
    """Engram's shards come first: from the Hub, their huge sources then come and go while the disk is still empty."""
    groups: dict[str, list[Piece]] = defaultdict(list)
    for entry in catalog.schema.values():
        groups[_group(entry.name)].extend(pieces(catalog, entry, recipe))
    vision = [_array("vision", name, tensor) for name, tensor in catalog.vision.items()]
    for group in *groups.values(), vision:
        group.sort(key=_place)
    # mlx-lm opens every model*.safetensors, and must not open these.
    tables = {f"engram-{name.split('.')[1]}.safetensors": g for name, g in groups.items() if name.endswith(".engram")}
    others = [group for name, group in groups.items() if not name.endswith(".engram")]
    return [
        *(OutputShard(name, group, _verbatim(catalog, group)) for name, group in tables.items()),
        *(OutputShard(f"model-{i:05d}-of-{len(others):05d}.safetensors", g) for i, g in enumerate(others, 1)),
        *([OutputShard(VISION_SHARD, vision)] if vision else []),
    ]


def pieces(catalog: Catalog, entry: Entry, recipe: Recipe) -> Iterator[Piece]:
    name = entry.name
    part = _part(entry)
    if entry.kind == "array":
        yield _array(part, name, catalog.arrays[name])
    elif entry.kind == "experts":
        yield from _experts(part, entry, catalog.experts[name], recipe)
    else:
        matrix = (catalog.tables if entry.kind == "rows" else catalog.matrices)[name]
        yield _matrix(part, name, matrix, recipe.form(entry, matrix))


def sizes(shards: list[OutputShard]) -> dict[str, tuple[int, int]]:
    """Each part's bytes in the source and in the output."""
    before = Counter[str]()
    after = Counter[str]()
    for shard in shards:
        for piece in shard.pieces:
            before[piece.part] += piece.source_bytes
            after[piece.part] += piece.nbytes
    return {part: (before[part], after[part]) for part in PARTS if part in before}


def _array(part: str, name: str, tensor: Tensor) -> Piece:
    return Piece(part, (tensor,), (Declared(name, tensor.dtype, tensor.shape),))


def _experts(part: str, entry: Entry, layer: list[StoredExpert], recipe: Recipe) -> Iterator[Piece]:
    forms = [recipe.form(entry, matrix) for matrix in layer[0]]
    tables = [f"{entry.name}.{projection}.{SCALE_EXCEPTIONS}" for projection in PROJECTIONS]
    for index, expert in enumerate(layer):
        for projection, matrix, form, table in zip(PROJECTIONS, expert, forms, tables, strict=True):
            name = f"{entry.name}.{index}.{projection}"
            if form.packed:
                yield _packed(part, name, matrix, form, table)
            else:
                inputs = f"{entry.name}.{'w2' if projection == 'w2' else 'w1'}"  # w3 has w1's
                yield _matrix(part, name, matrix, form, (inputs, index))
    for matrix, form, table in zip(layer[0], forms, tables, strict=True):
        if form.packed and matrix.exceptions:
            yield _array(part, table, matrix.exceptions)
        elif form.packed:
            yield _table(part, table, packed_scales.expected_exceptions(len(layer) * form.rows * form.blocks))


def _packed(part: str, name: str, matrix: StoredMatrix, form: Form, table: str) -> Piece:
    weight = matrix.parts[0]
    targets = (
        Declared(f"{name}.weight", weight.dtype, weight.shape),
        Declared(f"{name}.{PACKED_SCALES}", "U32", (form.rows, form.blocks)),
    )
    return Piece(part, matrix.parts, targets, table=None if matrix.form.packed else table)


def _table(part: str, name: str, count: int) -> Piece:
    return Piece(part, (), (Declared(name, "U8", (count, packed_scales.BLOCK)),))


def _matrix(part: str, name: str, matrix: StoredMatrix, form: Form, importance: tuple[str, int] | None = None) -> Piece:
    if form.format == matrix.format:
        return Piece(part, matrix.parts, _declare(name, [(tensor.dtype, tensor.shape) for tensor in matrix.parts]))
    targets = _declare(name, [(_DTYPE_NAMES[dtype], shape) for shape, dtype in layout(form)])
    return Piece(part, matrix.parts, targets, matrix, form.format, importance if form.format.mode == "affine" else None)


def _declare(name: str, arrays: list[tuple[str, tuple[int, ...]]]) -> tuple[Declared, ...]:
    """Released bytes keep the release's `.scale`; what MLX has packed has MLX's `.scales` and `.biases`."""
    suffixes = ("weight", "scales" if arrays[0][0] == "U32" else "scale", "biases")
    return tuple(Declared(f"{name}.{suffix}", *array) for suffix, array in zip(suffixes, arrays, strict=False))


def _part(entry: Entry) -> str:
    if entry.name.startswith("mtp."):
        return "drafter"
    return {"experts": "experts", "rows": "engram"}.get(entry.kind, "dense")


def _group(name: str) -> str:
    words = name.split(".")
    if words[0] not in ("layers", "mtp"):
        return "input" if name == "embed" else "output"
    return ".".join(words[: 3 if words[2] == "engram" else 2])


def _place(piece: Piece) -> tuple[int, int]:
    """The key that orders a shard. Tensors may not have gaps between them, so their order must keep them aligned."""
    name = piece.targets[0].name
    if name.endswith(SCALE_EXCEPTIONS):
        return 2, 0
    if ".experts." in name:
        return 0, 0
    alignment = piece.nbytes & -piece.nbytes
    return 1, -alignment


def _verbatim(catalog: Catalog, group: list[Piece]) -> Shard | None:
    if any(piece.format or piece.table for piece in group):
        return None
    wanted = {t.name: source for piece in group for t, source in zip(piece.targets, piece.sources, strict=True)}
    shard = group[0].sources[0].shard
    return shard if catalog.files.tensors(catalog.files.name_of(shard)) == wanted else None
