"""What a model holds and where, from its config and headers alone, with every tensor checked against the config."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from ds4mlx.checkpoint.files import CONFIG, ENGRAM_FOLDER, Files
from ds4mlx.checkpoint.manifest import Manifest
from ds4mlx.checkpoint.schema import PROJECTIONS, Entry, projection_shapes, schema, vision_schema
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.checkpoint.stored import StoredExpert, StoredMatrix, Tensor
from ds4mlx.config import BLOCK, Config
from ds4mlx.errors import CheckpointError
from ds4mlx.quant import packed_scales
from ds4mlx.quant.matrix import DENSE, FP4, FP8, Format

FORMAT_VERSION = 2
"""Of converted models, which state it in their config as {"ds4mlx": {"format": 2}}. Format 1 has no packed scales."""

PACKED_SCALES = "packed_scales"
SCALE_EXCEPTIONS = "scale_exceptions"

_FLOATS = ("BF16", "F16", "F32")
_ADVICE = "ds4mlx reads DeepSeek's releases, its own conversions, and those of mlx-lm, mlx-vlm, oMLX and Rapid-MLX"


class Catalog:
    """A model's checked description. Each of its four tables holds one kind of `schema`'s entries, by name.

    `vision` holds all of `vision_schema`'s entries or, like `config.vision`, nothing.
    """

    def __init__(self, files: Files) -> None:
        self.files = files
        _check_version(files.config(), files)
        manifest = Manifest(files)
        self.file_names = manifest.downloads()
        self.document = manifest.document
        self.arrays: dict[str, Tensor] = {}
        self.matrices: dict[str, StoredMatrix] = {}
        self.experts: dict[str, list[StoredExpert]] = {}
        self.tables: dict[str, StoredMatrix] = {}
        tensors = manifest.tensors()
        _check_layout(tensors, manifest.config, files)
        has_drafter = any(name.startswith("mtp.") for name in tensors)
        matcher = _Matcher(tensors, manifest.config, files)
        self.config = dataclasses.replace(manifest.config, draft=None)
        self.schema = schema(self.config)
        self._match(self.schema.values(), matcher)
        matcher.finish()
        if has_drafter:
            self._add_drafter(manifest.config, matcher)
        self.vision = _match_vision(manifest, files)
        if not self.vision:
            self.drop_vision()
        for key, value in manifest.restored.items():
            _warn("%s lacks %s, so the release's value is used: %s.", files.where(CONFIG), key, json.dumps(value))

    def drop_vision(self) -> None:
        """Make this a model of text alone."""
        self.vision = {}
        self.config = dataclasses.replace(self.config, vision=None)

    def _match(self, entries: Iterable[Entry], matcher: _Matcher) -> None:
        for entry in entries:
            if entry.kind == "array":
                self.arrays[entry.name] = matcher.array(entry)
            elif entry.kind == "matrix":
                self.matrices[entry.name] = matcher.matrix(entry.name, entry.shape, tiled=True)
            elif entry.kind == "experts":
                self.experts[entry.name] = matcher.experts(entry)
            else:
                self.tables[entry.name] = matcher.matrix(entry.name, entry.shape)

    def _add_drafter(self, config: Config, matcher: _Matcher) -> None:
        """The drafter cannot change a token, so a model whose drafter is faulty runs without it."""
        whole = schema(config)
        entries = [entry for name, entry in whole.items() if name not in self.schema]
        try:
            self._match(entries, matcher)
        except _MismatchError as error:
            for entry in entries:
                for table in self.arrays, self.matrices, self.experts:
                    table.pop(entry.name, None)
            _warn("The drafter is incomplete, and is left out: %s. Replies are the same, but slower.", error.fact)
        else:
            self.config = config
            self.schema = whole

    def tensors(self) -> Iterator[Tensor]:
        yield from self.arrays.values()
        routed = (matrix for layer in self.experts.values() for expert in layer for matrix in expert)
        for matrix in (*self.matrices.values(), *self.tables.values(), *routed):
            yield from matrix.parts
        yield from (matrix.exceptions for layer in self.experts.values() for matrix in layer[0] if matrix.exceptions)

    @property
    def expert_shards(self) -> set[Shard]:
        """The files that hold routed experts."""
        experts = (expert for layer in self.experts.values() for expert in layer)
        return {part.shard for expert in experts for matrix in expert for part in matrix.parts}

    @cached_property
    def file_bytes(self) -> int:
        """The size of the shards that are needed."""
        return sum(shard.size for shard in {tensor.shard for tensor in (*self.tensors(), *self.vision.values())})


def _match_vision(manifest: Manifest, files: Files) -> dict[str, Tensor]:
    """Text needs none of these tensors, so a fault in them costs only the images."""
    if not manifest.config.vision:
        return {}
    matcher = _Matcher(manifest.vision_tensors(), manifest.config, files)
    try:
        return {name: matcher.array(entry) for name, entry in vision_schema(manifest.config).items()}
    except _MismatchError:
        return {}


def _check_version(document: dict[str, Any], files: Files) -> None:
    stamp = document.get("ds4mlx", {"format": FORMAT_VERSION})
    if (version := stamp.get("format") if isinstance(stamp, dict) else None) not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"{files.where(CONFIG)} is of a model converted to format {version!r}, and this ds4mlx reads formats "
            f"up to {FORMAT_VERSION}. Upgrade ds4mlx, or convert the model again."
        )


def _check_layout(tensors: dict[str, Tensor], config: Config, files: Files) -> None:
    if not any(name.startswith("layers.") for name in tensors):
        raise CheckpointError(
            f"{files.origin} is in another program's layout, with tensors such as {min(tensors, default='')!r}. "
            f"{_ADVICE}."
        )
    if config.engram and not any(".engram.embed." in name for name in tensors):
        raise CheckpointError(
            f"{files.origin} has no Engram tables, which its {CONFIG} calls for. mlx-lm's converter drops them, and "
            f"the model is not itself without. Finish the download if it has an {ENGRAM_FOLDER} folder, or use another."
        )


def _warn(message: str, *values: object) -> None:
    logging.getLogger("ds4mlx").warning(message, *values)


class _MismatchError(CheckpointError):
    """A tensor that is missing, or is not what the config calls for."""

    def __init__(self, fact: str, remedy: str = "") -> None:
        super().__init__(f"{fact}. {remedy}".rstrip())
        self.fact = fact


class _Matcher:
    """Takes tensors out of the headers as the schema asks for them. Dtypes and shapes alone tell how each is packed."""

    def __init__(self, tensors: dict[str, Tensor], config: Config, files: Files) -> None:
        self._left = tensors
        self._tile = config.scale_tile
        self._files = files

    def array(self, entry: Entry) -> Tensor:
        tensor = self._take(entry.name)
        if tensor.shape != entry.shape or tensor.dtype not in (("I64", "I32") if entry.released == "I64" else _FLOATS):
            raise self._misfit(entry.name, (tensor,), entry.shape)
        return tensor

    def matrix(self, name: str, shape: tuple[int, ...], tiled: bool = False) -> StoredMatrix:
        rows, columns = shape
        parts = [self._take(f"{name}.weight")]
        if parts[0].dtype not in _FLOATS:
            parts.append(self._take(f"{name}.scales" if parts[0].dtype == "U32" else f"{name}.scale"))
            if parts[0].dtype == "U32" and parts[1].dtype in _FLOATS:
                parts.append(self._take(f"{name}.biases"))
        if all(len(part.shape) == 2 for part in parts) and (format := _format(parts, rows, columns)):
            if format == DENSE or all(part.shape == (rows, columns // format.group) for part in parts[1:]):
                return StoredMatrix(format, rows, columns, tuple(parts))
            if tiled and format == FP8 and parts[1].shape == (-(-rows // self._tile), -(-columns // self._tile)):
                return StoredMatrix(format, rows, columns, tuple(parts), (self._tile, self._tile // BLOCK))
        raise self._misfit(name, tuple(parts), shape)

    def experts(self, entry: Entry) -> list[StoredExpert]:
        stacks = []
        for projection, shape in zip(PROJECTIONS, projection_shapes(entry), strict=True):
            names = [f"{entry.name}.{e}.{projection}" for e in range(entry.shape[0])]
            if f"{names[0]}.{PACKED_SCALES}" in self._left:
                exceptions = self._exceptions(f"{entry.name}.{projection}.{SCALE_EXCEPTIONS}")
                stacks.append([self._packed(name, shape, exceptions) for name in names])
            else:
                stacks.append([self.matrix(name, shape) for name in names])
            if len({(matrix.format, matrix.parts[-1].dtype) for matrix in stacks[-1]}) > 1:
                raise _MismatchError(
                    f"{self._files.origin} packs the {projection} of {entry.name} in several ways", f"{_ADVICE}."
                )
        return [StoredExpert(*matrices) for matrices in zip(*stacks, strict=True)]

    def finish(self) -> None:
        # Ignoring a tensor of the backbone would give wrong replies. One of the drafter cannot change a token.
        if surplus := sorted(name for name in self._left if not name.startswith("mtp.")):
            raise CheckpointError(
                f"{self._where(self._left[surplus[0]])} holds {surplus[0]!r}, one of "
                f"{len(surplus):,} tensors for which {CONFIG} has no place. Use the one that came with them."
            )

    def _packed(self, name: str, shape: tuple[int, ...], exceptions: Tensor) -> StoredMatrix:
        rows, columns = shape
        weight = self._take(f"{name}.weight")
        words = self._take(f"{name}.{PACKED_SCALES}")
        is_fp4 = weight.dtype in ("I8", "U32") and weight.shape[:1] == (rows,) and 2 * weight.nbytes == rows * columns
        if not is_fp4 or (words.dtype, words.shape) != ("U32", (rows, packed_scales.blocks_in(columns // FP4.group))):
            raise self._misfit(name, (weight, words), shape)
        return StoredMatrix(FP4, rows, columns, (weight, words), exceptions=exceptions)

    def _exceptions(self, name: str) -> Tensor:
        tensor = self._take(name)
        if tensor.dtype != "U8" or tensor.shape[1:] != (packed_scales.BLOCK,) or not tensor.nbytes:
            raise self._misfit(name, (tensor,), (1, packed_scales.BLOCK))
        return tensor

    def _where(self, tensor: Tensor) -> str:
        return self._files.where(self._files.name_of(tensor.shard))

    def _take(self, name: str) -> Tensor:
        if (tensor := self._left.pop(name, None)) is None:
            raise _MismatchError(
                f"{self._files.origin} lacks the tensor {name}, which its {CONFIG} calls for",
                f"If the files are of one whole download, they are in another program's layout: {_ADVICE}.",
            )
        return tensor

    def _misfit(self, name: str, parts: tuple[Tensor, ...], shape: tuple[int, ...]) -> CheckpointError:
        found = " with ".join(f"{part.dtype!r} {list(part.shape)}" for part in parts)
        return _MismatchError(
            f"{self._where(parts[0])} holds {name} as {found}, which is no packing we know of "
            f"the {list(shape)} that {CONFIG} calls for",
            f"Use the {CONFIG} that came with the weights; {_ADVICE}.",
        )


def _format(parts: list[Tensor], rows: int, columns: int) -> Format | None:
    weight = parts[0]
    scales = parts[-1]
    bits, spare = divmod(8 * weight.nbytes, rows * columns)
    if spare or weight.shape[0] != rows:
        return None
    if len(parts) == 1:
        return DENSE if weight.shape[1] == columns else None
    if len(parts) == 3:
        group = columns // max(1, scales.shape[1])
        known = bits in (2, 3, 4, 5, 6, 8) and group in (32, 64, 128) and columns % group == 0
        return Format("affine", bits, group) if known and scales.dtype == parts[1].dtype else None
    if scales.dtype not in ("F8_E8M0", "U8"):
        return None
    return _MICROSCALED.get((weight.dtype, bits))


_MICROSCALED = {("F8_E4M3", 8): FP8, ("U32", 8): FP8, ("I8", 4): FP4, ("U32", 4): FP4}
