"""Reading and changing checkpoints without the code under test."""

import json
import struct
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

INDEX = "model.safetensors.index.json"


def read_shard(path):
    """{name: (dtype, shape, bytes)}"""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: (
            entry["dtype"],
            entry["shape"],
            data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]],
        )
        for name, entry in header.items()
    }


def write_shard(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(data for *_, data in tensors.values()))


def read_tensors(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in read_shard(path).items()}


@contextmanager
def edited_json(path):
    yield (document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


@contextmanager
def edited_tensors(folder):
    """All of a checkpoint's tensors, which are then saved as one file with no index."""
    yield (tensors := read_tensors(folder))
    for path in [*folder.glob("*.safetensors"), *folder.glob(INDEX)]:
        path.unlink()
    write_shard(folder / "model.safetensors", tensors)


def released_values(tensors, name, tile=32):
    """A released matrix as float32, from the definitions of its formats."""
    dtype, shape, data = tensors[f"{name}.weight"]
    if dtype == "BF16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
    codes = np.frombuffer(data, np.uint8).reshape(shape)
    if dtype == "I8":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(shape[0], -1)
        values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    else:
        exponent, mantissa = (codes >> 3 & 15).astype(int), (codes & 7) / 8
        values = np.where(exponent, 1 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 7) * np.where(codes & 128, -1, 1)
    _, scale_shape, scale = tensors[f"{name}.scale"]
    tall, wide = (1, 32) if scale_shape[0] == shape[0] else (tile, tile)
    scales = 2.0 ** (np.frombuffer(scale, np.uint8).reshape(scale_shape).astype(int) - 127)
    return (values * scales.repeat(tall, 0).repeat(wide, 1)[: len(values), : values.shape[1]]).astype(np.float32)


def widen(folder):
    """Turns a V4.1 checkpoint into the BF16 one that fine-tuning tools start from."""
    with edited_tensors(folder) as tensors:
        for name in [name.removesuffix(".scale") for name in tensors if name.endswith(".scale")]:
            values = released_values(tensors, name)
            tensors[f"{name}.weight"] = "BF16", values.shape, (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
            del tensors[f"{name}.scale"]
    with edited_json(folder / "config.json") as config:
        del config["quantization_config"]


def all_values(weights):
    """Everything in a checkpoint as ds4mlx loads it, dequantized."""
    values = {}
    for name, entry in weights.checkpoint.schema.items():
        if entry.kind == "array":
            values[name] = np.array(weights.array(name).astype(mx.float32))
        elif entry.kind == "matrix":
            values[name] = np.array(weights.matrix(name).dequantize())
        elif entry.kind == "rows":
            values[name] = weights.rows(name).read(np.arange(entry.shape[0])).result()
        else:
            values |= {f"{name}.{p}": np.array(m.dequantize()) for p, m in weights.experts(name)._asdict().items()}
    return values
