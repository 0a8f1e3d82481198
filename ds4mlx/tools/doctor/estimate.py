"""How long the checks of a model will take, projected from its plan before any weight is read."""

import math

from ds4mlx.engine.memory.plan import LAYERWISE_TOKENS, Plan
from ds4mlx.engine.memory.roofline import Ceiling
from ds4mlx.offload.timing import SAMPLE_BYTES
from ds4mlx.tools.doctor.agreement import POSITIONS, REPLY_TOKENS, comparison_length
from ds4mlx.tools.doctor.retrieval import ANSWER_TOKENS, question_lengths
from ds4mlx.tools.doctor.soak import LEAST_ROUNDS
from ds4mlx.tools.doctor.speed import DECODED_TOKENS, IDLE_SECONDS

_DISK = 4e9  # bytes a second
_PLAIN_OPS_SLOWDOWN = 4
_WARM_UP_SECONDS = 60
# The weights that a token uses, in bytes, that are multiplied in a second: about 450 tokens of the release on a GPU.
_GPU_PREFILL = 6e12
_CPU_PREFILL = 4e8
_CPU_LAYER_SECONDS = 0.004  # of a step, however small the layer
_SOAK_LENGTHS = [1 << bits for bits in range(18, 8, -1)]


def checkup_seconds(plan: Plan, soak_minutes: float = 0) -> float:
    config = plan.footprint.config
    items = plan.items
    load = (items["dense"] + items["experts"] + items["drafter"]) / _DISK
    compared = _prompt_seconds(plan, comparison_length(config, plan.context))
    stepwise = compared + POSITIONS * _step_seconds(plan)
    lengths = [length for length, _ in question_lengths(config) if length < plan.context]
    steps = 4 * REPLY_TOKENS + 3 * DECODED_TOKENS + len(lengths) * ANSWER_TOKENS // 2
    short_prompts = 5 * _prompt_seconds(plan, 16)

    seconds = load + min(SAMPLE_BYTES, plan.footprint.files) / _DISK + compared + stepwise + short_prompts
    seconds += steps * _step_seconds(plan)
    seconds += sum(_prompt_seconds(plan, length) for length in [*lengths, min(plan.prefill_chunk, plan.context)])
    if plan.budget.gpu:
        seconds += IDLE_SECONDS
    if not plan.compute.plain_ops:
        seconds += _WARM_UP_SECONDS + load + _PLAIN_OPS_SLOWDOWN * stepwise
    if soak_minutes:
        seconds += max(60 * soak_minutes, LEAST_ROUNDS * _prompt_seconds(plan, soak_length(plan, soak_minutes)))
    return seconds


def soak_length(plan: Plan, minutes: float) -> int:
    """The longest prompt, up to 256K tokens, that a soak has time to run several times."""
    lengths = [min(length, plan.context) for length in _SOAK_LENGTHS]
    return next((n for n in lengths if 2 * LEAST_ROUNDS * _prompt_seconds(plan, n) <= 60 * minutes), lengths[-1])


def _prompt_seconds(plan: Plan, tokens: int) -> float:
    seconds = tokens * Ceiling.of(plan).bytes_per_token / (_GPU_PREFILL if plan.budget.gpu else _CPU_PREFILL)
    if plan.slots:  # then each pass through the layers reads the experts that it needs and that are not in memory
        layer = plan.footprint.config.layers[0]
        needed = 1 - math.exp(-tokens * layer.experts_per_token / layer.experts)
        absent = plan.experts[1] - plan.items["experts"]
        seconds += math.ceil(tokens / LAYERWISE_TOKENS) * needed * absent / _DISK
    return seconds


def _step_seconds(plan: Plan) -> float:
    ceiling = Ceiling.of(plan)
    if plan.budget.gpu:
        return 2 / ceiling.tokens_per_second
    return ceiling.bytes_per_token / _CPU_PREFILL + _CPU_LAYER_SECONDS * len(plan.footprint.config.layers)
