"""Small checkpoints in the layouts that other converters publish, each beside the same values in DeepSeek's layout."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from ds4mlx.checkpoint.checkpoint import Checkpoint
from tests.checkpoint.editing import INDEX, read_tensors, released_values, write_shard

DTYPES = {mx.uint32: "U32", mx.uint8: "U8", mx.bfloat16: "BF16"}
PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def affine(bits):
    return {"bits": bits, "group_size": 32}


RELEASED = "released"
BF16 = "bf16"
MXFP4 = {"mode": "mxfp4"}
MXFP8 = {"mode": "mxfp8"}


def hugging_face_projections(name):
    return re.sub(r"(?<=experts\.)w\d", lambda match: PROJECTIONS[match[0]], name)


def mlx_lm_v4_name(name):
    name = hugging_face_projections(name).replace(".experts.", ".switch_mlp.")
    name = re.sub(r"hc_(attn|ffn)_", r"\1_hc.", name).replace("hc_head_", "hc_head.")
    name = re.sub(r"gate\.bias$", "gate.e_score_correction_bias", name)
    if name.startswith("head."):
        return f"lm_{name}"
    return "model." + re.sub(r"^embed\.", "embed_tokens.", name)


@dataclass(frozen=True)
class Layout:
    """How a converter packs each kind of matrix, and how it names, stacks and places the tensors."""

    dense: object
    experts: object
    tables: object = RELEASED
    head: object = RELEASED  # and the embedding
    down_projections: object = None  # of the experts, where they differ
    rename: Callable[[str], str] = str
    stacked: bool = False
    grouped_wo_a: bool = False
    drafter: str | None = ""  # its folder, or None to leave it out
    tables_folder: str = ""
    flat_config: bool = False

    def packing(self, name, entry):
        if entry.kind == "experts":
            return (name.endswith("w2") and self.down_projections) or self.experts
        if entry.kind == "rows":
            return self.tables
        if name in ("embed", "head"):
            return self.head
        return self.dense if entry.released == "FP8" else RELEASED


OMLX = {"rename": lambda name: f"language_model.{name}", "stacked": True}
V41_LAYOUTS = {
    "mlx-community 2-bit": Layout(affine(2), affine(2), affine(2), affine(2)),
    "mlx-community 4-bit": Layout(affine(4), affine(4), affine(4), affine(4), flat_config=True),
    "oMLX oQ4e": Layout(MXFP8, MXFP4, affine(4), **OMLX),
    "oMLX oQ2.5e": Layout(MXFP8, affine(2), affine(3), down_projections=affine(3), **OMLX),
    "Engram in a subfolder": Layout(BF16, affine(2), tables_folder="engram", **OMLX),
    "the drafter in a subfolder": Layout(
        affine(8), affine(2), affine(4), affine(8), rename=hugging_face_projections, stacked=True, drafter="dspark"
    ),
}
V4_LAYOUTS = {
    "mlx-community V4": Layout(
        affine(4), MXFP4, head=affine(4), rename=mlx_lm_v4_name, stacked=True, grouped_wo_a=True, drafter=None
    ),
}


def write_both(source, layout, ours, theirs):
    """Packs the checkpoint `source` as `layout` says, and writes it in DeepSeek's layout and in that one."""
    with Checkpoint(source) as checkpoint:
        tensors = _packed(checkpoint, layout)
    if layout.drafter is None:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    for folder in ours, theirs:
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    write_shard(ours / "model.safetensors", tensors)

    if layout.stacked:
        tensors = _stacked(tensors)
    folders = defaultdict(dict)
    for name, (dtype, shape, data) in tensors.items():
        if layout.grouped_wo_a and ".wo_a." in name:
            shape = checkpoint.config.o_groups, checkpoint.config.o_lora_rank, shape[1]
        folder = layout.drafter if name.startswith("mtp.") else layout.tables_folder * (".engram.embed." in name)
        folders[folder][layout.rename(name)] = dtype, shape, data
    for folder, held in folders.items():
        (theirs / folder).mkdir(exist_ok=True)
        write_shard(theirs / folder / "model-00001.safetensors", held)
    (theirs / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(folders[""], "model-00001.safetensors")}))
    _write_configs(theirs, layout)


def _packed(checkpoint, layout):
    released = read_tensors(checkpoint.folder)
    tensors = {name: released[name] for name in checkpoint.arrays}
    for entry in checkpoint.schema.values():
        names = [] if entry.kind == "array" else [entry.name]
        if entry.kind == "experts":
            names = [f"{entry.name}.{index}.{matrix}" for index in range(entry.shape[0]) for matrix in PROJECTIONS]
        for name in names:
            packing = layout.packing(name, entry)
            if packing == RELEASED:
                tensors |= {key: released[key] for key in (f"{name}.weight", f"{name}.scale") if key in released}
                continue
            values = mx.array(released_values(released, name, checkpoint.config.scale_tile)).astype(mx.bfloat16)
            parts = [values] if packing == BF16 else mx.quantize(values, **packing)
            for suffix, part in zip(("weight", "scales", "biases"), parts, strict=False):
                tensors[f"{name}.{suffix}"] = DTYPES[part.dtype], part.shape, bytes(part)
    return tensors


def _stacked(tensors):
    stacks = defaultdict(list)
    for name, tensor in tensors.items():
        stacks[re.sub(r"\.experts\.\d+", ".experts", name)].append(tensor)
    result = {}
    for name, parts in stacks.items():
        dtype, shape, _ = parts[0]
        shape = (len(parts), *shape) if ".experts." in name else shape
        result[name] = dtype, shape, b"".join(data for *_, data in parts)
    return result


def _write_configs(folder, layout):
    config = json.loads((folder / "config.json").read_text())
    if layout.drafter:
        (folder / layout.drafter / "config.json").write_text(json.dumps(config))
        config["text_config"] = {key: value for key, value in config["text_config"].items() if "dspark" not in key}
    if layout.flat_config:
        config = config["text_config"] | {"model_type": config["model_type"]}
    config["quantization"] = config["quantization_config"] = {"group_size": 32, "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
