"""Float32 parameters to and from the released formats: FP8 in tiles or rows, FP4 experts, BF16 and F32."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np

from ds4mlx.config import BLOCK
from tests.support.synthetic.tensors import safetensors_header
from tests.support.synthetic.weights import Weights

Parameters = dict[str, mx.array]


class Storage:
    """The tensors of the checkpoint in `folder`, which make_checkpoint laid out. Parameters go by the same names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards = Weights(json.loads((folder / "config.json").read_bytes()), 0).shards()
        self.tensors = {tensor.name: tensor for shard in self.shards.values() for tensor in shard}

    def read(self) -> Parameters:
        return self.decode(
            {name: array for shard in self.shards for name, array in mx.load(self.folder / shard).items()}
        )

    def write(self, parameters: Parameters) -> None:
        stored = self.encode(parameters)
        for shard, tensors in self.shards.items():
            data = b"".join(np.array(stored[tensor.name].view(mx.uint8)).tobytes() for tensor in tensors)
            (self.folder / shard).write_bytes(safetensors_header(tensors) + data)

    def rounded(self, parameters: Parameters) -> Parameters:
        """The values that a reader of the checkpoint would get."""
        return self.decode(self.encode(parameters))

    def encode(self, parameters: Parameters) -> Parameters:
        stored = {}
        for name, value in parameters.items():
            dtype = self.tensors[name].dtype
            scale = scale_name(name)
            if dtype == "I8":
                stored[name], stored[scale] = mx.quantize(value, mode="mxfp4")
            elif dtype == "F8_E4M3":
                tiles = tiled(value, self.tensors[scale].shape[0])
                exponents = mx.ceil(mx.log2(mx.maximum(tiles.abs().max((1, 3), keepdims=True), 1e-4) / 448))
                stored[name] = mx.to_fp8(tiles / 2**exponents).reshape(value.shape)
                stored[scale] = (exponents.squeeze((1, 3)) + 127).astype(mx.uint8)
            else:
                stored[name] = value.astype(mx.bfloat16 if dtype == "BF16" else mx.float32)
        return stored

    def decode(self, stored: Parameters) -> Parameters:
        parameters = {}
        for name, tensor in self.tensors.items():
            value = stored[name]
            if tensor.dtype == "I8":
                value = mx.dequantize(value.view(mx.uint32), stored[scale_name(name)], mode="mxfp4")
            elif tensor.dtype == "F8_E4M3":
                scales = 2 ** (stored[scale_name(name)].astype(mx.float32) - 127)
                tiles = tiled(mx.from_fp8(value, mx.float32), len(scales))
                value = (tiles * scales[:, None, :, None]).reshape(value.shape)
            if tensor.dtype != "F8_E8M0":
                parameters[name] = value.astype(mx.float32)
        return parameters


def scale_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def tiled(matrix: mx.array, bands: int) -> mx.array:
    """[bands, rows of a band, tiles across, BLOCK]: the second and last axes share a scale."""
    return matrix.reshape(bands, -1, matrix.shape[1] // BLOCK, BLOCK)
