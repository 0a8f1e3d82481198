"""The memory that a forward pass needs for its temporaries.

MLX allocates an operation's output when it queues the operation, and frees the inputs only when the GPU has finished
with them. The host runs far ahead of the GPU, so everything between two waits counts as alive at once: one layer of one
chunk in prefill, and every layer in a decode step. Tests hold these sums to traced peaks.
"""

from typing import NamedTuple

from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.layers.vision import QUERY_BAND
from ds4mlx.metal.tiles import TILE_BYTES

_TILES = 3  # temporaries of a tile's size that are alive together
_SAMPLING_COPIES = 16  # of a step's logits, with every filter and penalty on


class Compute(NamedTuple):
    """How a model is computed, as far as that decides the size of its temporaries."""

    plain_ops: bool = False  # in place of the kernels
    float32: bool = False  # activations, in place of bfloat16

    @property
    def itemsize(self) -> int:
        """The bytes of one activation."""
        return 4 if self.float32 else 2


def scratch_bytes(config: Config, context: int, chunk: int, layerwise: int, compute: Compute) -> int:
    """The most that a prefill, a decode step or an image needs. `layerwise` tokens pass each layer together."""
    per_token = _layer_bytes(config, compute)
    chunk = min(context, chunk)
    carried = min(context, layerwise) * _carried_bytes(config, compute)
    prefill = chunk * per_token + carried
    decode = MAX_DECODE_TOKENS * (len(config.layers) * per_token + _SAMPLING_COPIES * 4 * config.vocab_size)
    text = max(prefill, decode) + _tile_bytes(config, context, max(chunk, MAX_DECODE_TOKENS), compute)
    return max(text, tower_bytes(config, context, compute) + carried)


def tower_bytes(config: Config, context: int, compute: Compute) -> int:
    """What the largest image makes in one block of the vision tower, with the largest weights that are read at once."""
    if not (spec := config.vision):
        return 0
    width = spec.hidden_size
    group = spec.downsample_ratio**2
    patches = group * min(context, spec.max_image_tokens)
    itemsize = compute.itemsize
    activations = itemsize * (16 * width + 4 * spec.intermediate_size)
    rotations = 2 * 4 * 5 * width  # of queries and keys, in float32
    weights = itemsize * config.hidden_size * (config.hidden_size + group * width)  # the aligner's
    scores = 2 * itemsize * spec.num_attention_heads * min(patches, QUERY_BAND) * patches if compute.plain_ops else 0
    return patches * (activations + rotations) + weights + scores


def _layer_bytes(config: Config, compute: Compute) -> int:
    """What one token makes in one layer."""
    hidden = config.hidden_size
    inner = config.moe_intermediate_size
    experts = config.layers[0].experts_per_token
    streams = hidden * config.hc_mult
    activations = experts * (3 * hidden + 4 * inner) + 2 * config.num_attention_heads * config.head_dim + 4 * streams
    sums = experts * (2 * hidden + 3 * inner)  # in float32, whatever the activations are
    if compute.plain_ops:
        sums += 6 * streams  # the hyper-connections, a term at a time
    return compute.itemsize * activations + 4 * sums


def _carried_bytes(config: Config, compute: Compute) -> int:
    """What one token takes from a layer to the next: its streams, a sublayer's output and the indexer's choices."""
    candidates = config.candidates.topk_blocks if config.candidates else 0
    streams = compute.itemsize * config.hidden_size * config.hc_mult
    return streams + 4 * (config.hidden_size + config.index_topk + candidates)


def _tile_bytes(config: Config, context: int, tokens: int, compute: Compute) -> int:
    """The temporaries that grow with the context, which are made for a few of the tokens at a time."""
    per_token = 4 * context * config.index_n_heads  # the indexer's scores
    if not compute.plain_ops:
        return min(_TILES * TILE_BYTES, tokens * per_token)
    per_token = max(per_token, 4 * (config.sliding_window + config.index_topk) * config.head_dim)  # or unpacked keys
    tile = min(TILE_BYTES, tokens * per_token)
    held = min(2 * TILE_BYTES, tokens * 8 * context)  # the scores themselves, in pieces and joined
    return held + max(_TILES * tile, 2 * MAX_DECODE_TOKENS * per_token)  # a tile is never smaller than a step
