"""The layouts of V4.1 that mlx-vlm writes and reads, under DeepSeek's names. Only descriptions change; no byte moves.

Its converter adds a prefix, renames the projections and stacks each layer's experts. The conversions that mlx-community
publishes for it have some of those changes, or none.
"""

from __future__ import annotations

import re

from ds4mlx.checkpoint.stored import Tensor

_WORDS = {"embed_tokens": "embed", "switch_mlp": "experts", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_STACK = re.compile(r"(.*\.experts)\.(w[123]\.\w+)")


def from_mlx_vlm(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors that have DeepSeek's names and shapes already pass through."""
    renamed = {}
    for name, tensor in tensors.items():
        name = ".".join(_WORDS.get(word, word) for word in name.removeprefix("language_model.").split("."))
        if len(tensor.shape) != 3:
            renamed[name] = tensor
        elif stack := _STACK.fullmatch(name):
            for expert in range(tensor.shape[0] if tensor.nbytes else 0):
                one = tensor.band(expert, expert + 1)._replace(shape=tensor.shape[1:])
                renamed[f"{stack[1]}.{expert}.{stack[2]}"] = one
        else:  # wo_a, with an axis for its groups
            groups, rows, columns = tensor.shape
            renamed[name] = tensor._replace(shape=(groups * rows, columns))
    return renamed
