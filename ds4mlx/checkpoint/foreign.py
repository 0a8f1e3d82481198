"""mlx-vlm's conversions of V4.1, described under DeepSeek's names. Only the descriptions change; no byte moves."""

from __future__ import annotations

import re

from ds4mlx.checkpoint.stored import Tensor

_PREFIX = "language_model."
_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def from_mlx_vlm(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors without mlx-vlm's prefix pass through."""
    renamed = {}
    for name, tensor in tensors.items():
        if not name.startswith(_PREFIX):
            renamed[name] = tensor
            continue
        name = name.removeprefix(_PREFIX).replace("embed_tokens.", "embed.")
        name = re.sub("|".join(rf"\b{old}\b" for old in _PROJECTIONS), lambda match: _PROJECTIONS[match[0]], name)
        if len(tensor.shape) != 3:
            renamed[name] = tensor
        elif ".switch_mlp." in name:  # a layer's experts in one stack
            for expert in range(tensor.shape[0] if tensor.nbytes else 0):
                one = tensor.band(expert, expert + 1)._replace(shape=tensor.shape[1:])
                renamed[name.replace(".switch_mlp.", f".experts.{expert}.")] = one
        else:  # wo_a, with an axis for its groups
            groups, rows, columns = tensor.shape
            renamed[name] = tensor._replace(shape=(groups * rows, columns))
    return renamed
