"""`convert`: work out every shard from the source's headers, then write those that the output lacks."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ds4mlx import hub
from ds4mlx.checkpoint.catalog import FORMAT_VERSION, Catalog
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.disk import ProgressCallback, free_bytes
from ds4mlx.checkpoint.files import COMPANIONS, CONFIG, INDEX, TOKENIZER
from ds4mlx.engine import machine
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.errors import InputError
from ds4mlx.files import PathLike, as_path
from ds4mlx.hub.stores import origin_of
from ds4mlx.tools.convert import card
from ds4mlx.tools.convert.calibration import Calibration, importance
from ds4mlx.tools.convert.fit import best_fit, weights_fit
from ds4mlx.tools.convert.job import ConversionJob, measured_errors
from ds4mlx.tools.convert.layout import OutputShard, lay_out, sizes
from ds4mlx.tools.convert.output import Output, json_bytes
from ds4mlx.tools.convert.recipe import RELEASED_BITS, Recipe, check_choices, fewest_expert_bits
from ds4mlx.tools.passages import check_text


@dataclass(frozen=True)
class Conversion:
    """What `convert` made, or in a dry run would make.

    Parts are "dense", "experts", "drafter", "engram" and "vision".
    """

    out: Path
    recipe: Recipe
    sizes: dict[str, tuple[int, int]]  # each part's bytes in the source and in the output
    errors: dict[str, float]  # the relative squared error of each part that changed; none in a dry run
    shards: int
    shards_to_write: int  # when the run began
    needed_bytes: int  # the most that writing those adds to the disk at any moment
    free_bytes: int


def convert(
    source: PathLike,
    out: PathLike,
    recipe: str = "native",
    *,
    fit: int | str | None = None,
    engram_bits: int = 8,
    dense_bits: int | None = None,
    calibration_text: str | None = None,
    memory: int | str | None = None,
    expert_slots: int | None = None,
    dry_run: bool = False,
    revision: str | None = None,
    download_dir: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Conversion:
    """Convert a folder or a Hub id into the folder `out`, or finish or repair the conversion that is there.

    `recipe` is "native", "q8", "q3" or "q2". `fit`, a Mac's memory such as "256GB", instead picks the best mix that
    stays resident on it. `calibration_text` weights the errors of 2- and 3-bit experts by their inputs on that text,
    which the source reads under `memory` and `expert_slots`, as in `load`.
    `dense_bits`, 6, 5 or 4, also quantizes the dense weights and the head, which makes decoding faster and less exact.
    A Hub id is read from `download_dir` if it is already there, and otherwise fetched a shard at a time.
    """
    machine.configure_mlx()
    check_choices(recipe, engram_bits, dense_bits, fitting=fit is not None, calibrating=calibration_text is not None)
    ref = hub.ModelRef(source, revision, download_dir)
    found = hub.find(ref)
    folder = found.folder if found else None
    if calibration_text is not None:
        _check_calibration(calibration_text, source, folder)
    output = Output(as_path(out), folder)
    catalog, identity, origin = _open_folder(folder, output) if folder else _open_hub(ref.hub_model(), output)
    catalog.files.require([TOKENIZER])
    catalog.files.document(TOKENIZER)
    if (bits := fewest_expert_bits(catalog)) < RELEASED_BITS:
        raise InputError(
            f"{source} has {bits}-bit experts already, whose loss no card would show. Convert the release."
        )
    if "vision_config" in catalog.document and not catalog.vision:
        logging.getLogger("ds4mlx").warning(
            "%s lacks its vision tower, so this conversion reads only text. If it is a download, `ds4mlx pull` fetches "
            "the tower, and the same conversion then adds it.",
            source,
        )
    if fit is None:
        chosen = Recipe.named(recipe, catalog.config, engram_bits, dense_bits)
    else:
        chosen = _fitted(catalog, fit, engram_bits, dense_bits, output.stamp)
    text = calibration_text if min(chosen.expert_bits) < RELEASED_BITS else None
    if output.stamp and output.stamp.get("format") == 1:  # it ends in the format in which it was begun
        _check_unpacked(catalog, source, output)
        chosen = replace(chosen, packs_scales=False)
    stamp = _stamp(identity, chosen, text)
    output.check(stamp)
    fitted = None if fit is None else Budget.of_mac(fit).physical
    stamp = output.stamp or stamp | {"fit": fitted, "origin": origin and str(origin)}

    shards = lay_out(catalog, chosen)
    output.find_damage(progress)
    job = ConversionJob(catalog, output, [shard for shard in shards if not output.has(shard)], progress)
    needed = job.needed_bytes()
    free = free_bytes(output.path)
    finished = output.is_finished(CONFIG, INDEX, TOKENIZER, "README.md", *card.mlx_lm_files(catalog))
    if not dry_run and (job.shards or not finished):
        job.require_space()
        job.require_intact_source()
        with machine.awake(), output.filling(card.model_config(catalog, stamp)):
            calibration = None
            if folder and text and job.shards:
                measure = partial(importance, folder, text, progress, memory=memory, expert_slots=expert_slots)
                calibration = Calibration(output.scratch, measure)
            job.run(calibration)
            _describe(output, catalog, stamp, [output.as_written(shard) for shard in shards])
    errors = {} if dry_run else measured_errors(output, shards)
    parts = sizes([output.as_written(shard) for shard in shards])
    return Conversion(output.path, chosen, parts, errors, len(shards), len(job.shards), needed, free)


def _check_calibration(text: str, source: PathLike, folder: Path | None) -> None:
    check_text(text, "calibration text")
    if folder is None:
        raise InputError(f"Calibration runs the whole model, so download it first: `ds4mlx pull {source}`.")


def _check_unpacked(catalog: Catalog, source: PathLike, output: Output) -> None:
    if any(matrix.form.packed for layer in catalog.experts.values() for matrix in layer[0]):
        raise InputError(
            f"{output.path} holds a conversion that was not begun from {source}. "
            "Repeat the command that began it, delete it, or name another folder."
        )


def _describe(output: Output, catalog: Catalog, stamp: dict[str, Any], shards: list[OutputShard]) -> None:
    """Adds every small file but the config."""
    files = {name: catalog.files.read(name) for name in COMPANIONS if name in catalog.files.names}
    files |= {name: text.encode() for name, text in card.mlx_lm_files(catalog).items()}
    files[INDEX] = json_bytes(card.model_index(shards))
    files["README.md"] = card.model_card(catalog, stamp, sizes(shards), measured_errors(output, shards)).encode()
    output.put(files)


def _fitted(
    catalog: Catalog, mac: int | str, engram_bits: int, dense_bits: int | None, begun: dict[str, Any] | None
) -> Recipe:
    """The best recipe for a Mac, or the one that an earlier run chose for it: plans change between releases."""
    if begun and begun["engram_bits"] == engram_bits and begun.get("dense_bits") == dense_bits:
        recorded = Recipe(begun["recipe"], tuple(begun["expert_bits"]), engram_bits, dense_bits)
        if "fit" in begun:
            if begun["fit"] == Budget.of_mac(mac).physical:
                return recorded
        elif len(recorded.expert_bits) == len(catalog.config.layers) and weights_fit(catalog, mac, recorded):
            return recorded  # ds4mlx 0.1 did not record the size
    return best_fit(catalog, mac, engram_bits, dense_bits)


class _Source(NamedTuple):
    """A model to convert. Its `identity` is the one that the output has for it, if the output is of this model."""

    catalog: Catalog
    identity: str
    origin: hub.HubModel | None  # with its commit


def _open_folder(folder: Path, output: Output) -> _Source:
    origin = origin_of(folder)
    with Checkpoint(folder) as checkpoint:
        if output.stamp and output.stamp.get("source") in (str(origin), checkpoint.identity_v1):
            return _Source(checkpoint, output.stamp["source"], origin)
        return _Source(checkpoint, checkpoint.identity, origin)


def _open_hub(model: hub.HubModel, output: Output) -> _Source:
    if output.origin and output.origin.id == model.id and model.revision is None:
        model = output.origin  # the same commit, wherever main has moved
    repository = hub.Repository(model, output.downloads)
    origin = hub.HubModel(model.id, repository.commit)
    identity = output.stamp["source"] if output.stamp and output.origin == origin else str(origin)
    return _Source(Catalog(repository), identity, origin)


def _stamp(source: str, recipe: Recipe, text: str | None) -> dict[str, Any]:
    """All that the output's bytes depend on."""
    return {
        "format": FORMAT_VERSION if recipe.packs_scales else 1,
        "source": source,
        "recipe": recipe.name,
        "expert_bits": list(recipe.expert_bits),
        "engram_bits": recipe.engram_bits,
        "dense_bits": recipe.dense_bits,
        "calibration": text and hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32],
    }
