"""The format that each matrix takes in a conversion."""

from __future__ import annotations

from dataclasses import dataclass

import mlx.core as mx

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.schema import Entry
from ds4mlx.checkpoint.stored import StoredMatrix
from ds4mlx.config import Config
from ds4mlx.errors import InputError
from ds4mlx.quant.matrix import FP4, FP8, Form, Format
from ds4mlx.quant.packed_scales import MAX_EXCEPTIONS

RELEASED_BITS = 4
EXPERT_BITS = {"native": RELEASED_BITS, "q8": RELEASED_BITS, "q3": 3, "q2": 2}
ENGRAM_BITS = (8, 6, 4)
DENSE_BITS = (6, 5, 4)


@dataclass(frozen=True)
class Recipe:
    """The bits that a conversion gives to each kind of weight."""

    name: str  # a key of EXPERT_BITS, or "mixed"
    expert_bits: tuple[int, ...]  # for each layer of the backbone
    engram_bits: int
    dense_bits: int | None = None  # of the backbone's FP8 matrices and the head, if they are to be smaller
    packs_scales: bool = True  # of FP4 experts, without loss; False only to finish a conversion of format 1

    @classmethod
    def named(cls, name: str, config: Config, engram_bits: int = 8, dense_bits: int | None = None) -> Recipe:
        return cls(name, (EXPERT_BITS[name],) * len(config.layers), engram_bits, dense_bits)

    def form(self, entry: Entry, stored: StoredMatrix) -> Form:
        """What `stored` becomes. Nothing is ever widened, so a source that is small enough is copied."""
        wanted = self._wanted(entry, stored.columns)
        if wanted is None or wanted.bits >= (stored.format.bits or 16):
            return self._kept(entry, stored.form)
        return Form(wanted, stored.rows, stored.columns, mx.bfloat16 if wanted.mode == "affine" else mx.uint8)

    def _kept(self, entry: Entry, form: Form) -> Form:
        """The form of a matrix whose values stay as they are."""
        if not (self.packs_scales and entry.kind == "experts" and form.format == FP4):
            return form
        fits_a_table = entry.shape[0] * form.rows * form.blocks <= MAX_EXCEPTIONS
        return form._replace(dtype=mx.uint32) if fits_a_table else form

    def _wanted(self, entry: Entry, columns: int) -> Format | None:
        group = 32 if columns % 64 else 64
        if entry.kind == "rows" and self.engram_bits < 8:
            return Format("affine", self.engram_bits, group)
        if self.dense_bits and _takes_dense_bits(entry):
            return Format("affine", self.dense_bits, group)
        if self.name == "native":
            return None
        if entry.kind == "experts" and entry.name.startswith("layers."):
            bits = self.expert_bits[int(entry.name.split(".")[1])]
            return FP4 if bits == RELEASED_BITS else Format("affine", bits, group)
        if entry.name in ("embed", "head"):  # the other BF16 matrices are small, and most of them pick experts or keys
            return Format("affine", 8, group)
        # For a BF16 source. If it was made by widening the release, this gives the released values back exactly.
        return {"FP8": FP8, "FP4": FP4}.get(entry.released)


def _takes_dense_bits(entry: Entry) -> bool:
    """The large matrices that every token reads. Those that choose experts or keys are small, and stay as they are."""
    if entry.name == "head":
        return True
    in_backbone = entry.name.startswith("layers.") and ".indexer." not in entry.name
    return in_backbone and entry.kind == "matrix" and entry.released == "FP8"


def fewest_expert_bits(catalog: Catalog) -> int:
    return min(layer[0].w1.format.bits or 16 for layer in catalog.experts.values())


def check_choices(recipe: str, engram_bits: int, dense_bits: int | None, fitting: bool, calibrating: bool) -> None:
    if recipe in ("q4", "fp4", "mxfp4", "4bit", "4"):
        raise InputError(
            f"There is no recipe {recipe!r}, as the released experts have 4 bits already. Run the release as it is, "
            "or choose q3 or q2 for smaller experts, or --dense-bits 4 for smaller dense weights."
        )
    if recipe not in EXPERT_BITS:
        raise InputError(f"There is no recipe {recipe!r}. Choose one of {', '.join(EXPERT_BITS)}.")
    if type(engram_bits) is not int or engram_bits not in ENGRAM_BITS:
        raise InputError(f"Engram tables can have 8, 6 or 4 bits, not {engram_bits!r}.")
    if dense_bits is not None and (type(dense_bits) is not int or dense_bits not in DENSE_BITS):
        raise InputError(f"Dense weights can have 6, 5 or 4 bits, not {dense_bits!r}. Leave it out to keep their 8.")
    if fitting and recipe != "native":
        raise InputError(f"A size to fit chooses the recipe itself. Leave out either it or {recipe}.")
    if calibrating and not fitting and EXPERT_BITS[recipe] == RELEASED_BITS:
        raise InputError(f"Calibration guides 2- and 3-bit experts, and {recipe} has none. Choose q3 or q2.")
