"""The checks of a model: its files, its answers, and the paths through it that must agree.

Drafting and batching must change no token. Other paths round differently, and one last bit can change an expert or a
selected key, so two right paths soon write different replies. They are therefore fed the same tokens, and judged by how
far apart their next-token distributions are at most positions. Rounding moves a few positions, and a fault moves many.
"""

import gc
import io
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.checkpoint.integrity import damaged_files
from ds4mlx.config import Config
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.errors import ContextError
from ds4mlx.metal.errors import to_numpy
from ds4mlx.streams import ReplyStream
from ds4mlx.tools.doctor.checks import (
    ANSWER_TOKENS,
    OPEN_QUESTION,
    Check,
    ask,
    check_self_checks,
    guarded,
    judge,
    ops_of,
    retrieval_question,
)
from ds4mlx.tools.doctor.speed import check_speed, soak
from ds4mlx.units import format_bytes

POSITIONS = 48
"""At the end of the prompt, at which distributions are compared."""

REPLY_TOKENS = 48

KL_LIMIT = 0.05
"""In nats. Published 2-bit conversions of V4.1 lie at 0.11 to 0.17 from the release."""

_JUDGED_SHARE = 0.9  # of the positions: the nearest ones
_CHUNK = 320  # enough tokens for the expert kernels of a long prompt
_LEAST_DRAFTS_KEPT = 0.1  # in a step, on average. Other runners keep about one on prose.
_UNDER_A_LIMIT = 16  # tokens, so that the answer stays under the limit too
_OVER_A_LIMIT = 32  # so that the whole question lies past it
_PICTURED_NUMBER = "4729"

Logits = NDArray[np.float32]


def check_files(folder: Path, progress: ProgressCallback | None = None) -> Check:
    """Read the whole model, and compare each file with the hash that was recorded when it was made."""
    damaged = damaged_files(folder, progress)
    if damaged is None:
        return Check("files", "skipped", "this folder has no recorded hashes")
    if damaged:
        remedy = "Run `ds4mlx pull --verify MODEL`, which replaces it."
        return Check("files", "failed", f"damaged or missing: {', '.join(damaged)}. {remedy}")
    return Check("files", "ok", "each has its recorded hash")


def check_model(load: Callable[..., Engine], soak_minutes: float = 0) -> Iterator[Check]:
    """`load` opens the model with the user's options, and takes load options that override them.

    Only one engine is open at a time, so the checks fit the model's own budget.
    """
    with load() as engine:
        yield Check("load", "ok", _describe(engine.plan))
        yield from guarded("decode", check_speed(engine))
        yield from guarded("drafted = plain", check_drafting(engine))
        yield from guarded("batched = alone", check_batching(engine))
        yield from guarded("retrieval", check_retrieval(engine))
        yield from guarded("image", check_image(engine))
        if soak_minutes:
            yield from guarded("soak", soak(engine, soak_minutes))
        ids = _comparison_ids(engine)
        stepwise = _stepwise_logits(engine, ids)
        yield compare("chunked = stepwise", _chunked_logits(engine, ids), stepwise)
        yield from check_self_checks(engine)
        uses_kernels = ops_of(engine).kernels != "ops"
    gc.collect()
    if not uses_kernels:
        yield Check("kernels = plain ops", "skipped", "no kernel is in use")
        return
    with load(kernels="ops", context=len(ids)) as engine:  # the short context leaves room for plain ops' scratch
        yield compare("kernels = plain ops", stepwise, _stepwise_logits(engine, ids))


def _describe(plan: Plan) -> str:
    """The model goes by its shape and size, because its folder's name may be private."""
    config = plan.footprint.config
    experts = f"streamed through {plan.slots:,} slots" if plan.slots else "resident"
    return (
        f"{config.model_type}, {len(config.layers)} layers, {format_bytes(plan.footprint.files)}; "
        f"{format_bytes(plan.total)} in memory; experts {experts}; drafter {plan.drafter}; "
        f"context {plan.context:,}; prefill chunk {plan.prefill_chunk:,}"
    )


def check_drafting(engine: Engine) -> Iterator[Check]:
    """Drafts must leave a greedy and a sampled reply as they are, and some of them must be kept."""
    name = "drafted = plain"
    if engine.plan.drafter in ("dropped", "none"):
        yield Check(name, "skipped", "no drafter is loaded")
        return
    stats = []
    for temperature in 0, 1:
        options = {"temperature": temperature, "seed": 0, "think": False, "max_tokens": REPLY_TOKENS}
        plain = engine.submit(OPEN_QUESTION, options | {"draft": False}, shared=False).result()
        drafted = engine.submit(OPEN_QUESTION, options | {"draft": True}, shared=False).result()
        stats.append(drafted.stats)
        figures = {"temperature": float(temperature)}
        if drafted.token_ids == plain.token_ids:
            yield Check(name, "ok", f"the same {len(plain.token_ids)} tokens at temperature {temperature}", figures)
        elif ops_of(engine).exact:
            yield Check(name, "failed", f"the replies differ at temperature {temperature}", figures)
        else:
            yield Check(name, "skipped", "--no-exact lets drafts change a reply")

    accepted = sum(each.accepted for each in stats)
    proposed = sum(each.drafted for each in stats)
    is_useful = accepted >= _LEAST_DRAFTS_KEPT * sum(each.steps for each in stats)
    detail = f"{accepted} of {proposed} drafts were kept"
    yield Check("drafter", "ok" if is_useful else "failed", detail, {"drafted": proposed, "accepted": accepted})


def check_batching(engine: Engine) -> Iterator[Check]:
    """Replies that run together must have the tokens and the log probabilities that each has alone."""
    name = "batched = alone"
    sequences = engine.status.max_sequences
    if sequences == 1 or not ops_of(engine).exact:
        yield Check(name, "skipped", "--no-exact is set, or only one reply runs at a time")
        return

    def submit(seed: int) -> ReplyStream:
        options = {"seed": seed, "think": False, "draft": False, "logprobs": 0, "ignore_eos": True}
        return engine.submit(OPEN_QUESTION, options | {"max_tokens": REPLY_TOKENS // 2}, shared=False)

    alone = [submit(seed).result().logprobs for seed in range(sequences)]
    streams = [submit(seed) for seed in range(sequences)]
    differing = sum(stream.result().logprobs != own for stream, own in zip(streams, alone, strict=True))
    if differing:
        yield Check(name, "failed", f"{differing} of {sequences} replies differ in a batch")
    else:
        yield Check(name, "ok", f"{sequences} replies have the same log probabilities in a batch")


def check_retrieval(engine: Engine) -> Iterator[Check]:
    """The model must find a number at the start of a prompt, on each side of each length at which attention changes."""
    context = engine.plan.context
    for length, where in question_lengths(engine.checkpoint.config):
        if length + ANSWER_TOKENS > context:
            yield Check("retrieval", "skipped", f"{length:,} tokens, {where}: the context is {context:,}")
            continue
        question = retrieval_question(engine, length)
        if len(question.ids) > length:
            yield Check("retrieval", "skipped", f"{where}: no question is that short")
            continue
        status, verdict = judge(ask(engine, question).result(), question.answer)
        yield Check("retrieval", status, f"{length:,} tokens, {where}: {verdict}", {"tokens": length})


def question_lengths(config: Config) -> list[tuple[int, str]]:
    """Each retrieval prompt's length in tokens, and where that lies."""
    lengths = []
    for limit, name in _attention_limits(config).items():
        lengths += [(limit - _UNDER_A_LIMIT, f"under the {name}"), (limit + _OVER_A_LIMIT, f"over the {name}")]
    return lengths


def _attention_limits(config: Config) -> dict[int, str]:
    """The lengths past which attention works in another way, shortest first, each with its name."""
    limits = {config.sliding_window: "window"}
    for layer in config.layers:
        if layer.indexes:
            limits.setdefault(config.index_topk * layer.ratio, "top-k limit")
        if config.candidates and layer.candidates == "makes":
            blocks = config.candidates
            limits.setdefault(blocks.topk_blocks * blocks.block_size * layer.ratio, "candidate limit")
    return dict(sorted(limits.items()))


def check_image(engine: Engine) -> Iterator[Check]:
    """The model must read a number in a picture."""
    if not engine.plan.footprint.tower:
        yield Check("image", "skipped", "this model has no vision tower")
        return
    picture = Image.new("RGB", (448, 224), "white")
    ImageDraw.Draw(picture).text((224, 112), _PICTURED_NUMBER, fill="black", anchor="mm", font_size=128)
    file = io.BytesIO()
    picture.save(file, "PNG")
    options = {"images": file.getvalue(), "temperature": 0, "think": False, "max_tokens": ANSWER_TOKENS}
    try:
        reply = engine.submit("What number is in the picture? Give only the number.", options, shared=False).result()
    except ContextError:
        yield Check("image", "skipped", f"the context of {engine.plan.context:,} has no room for an image")
        return
    status, verdict = judge(reply, _PICTURED_NUMBER)
    yield Check("image", status, f"a number in a picture: {verdict}")


def _comparison_ids(engine: Engine) -> list[int]:
    """The prompt on which paths are compared. It passes the top-k limits, so that the indexer has to choose."""
    limits = _attention_limits(engine.checkpoint.config)
    longest = max(limit for limit, name in limits.items() if name != "candidate limit")
    length = min(engine.plan.context, max(_CHUNK, longest + 2 * POSITIONS))
    return retrieval_question(engine, length).ids[:length]


def _stepwise_logits(engine: Engine, ids: list[int]) -> Logits:
    """[POSITIONS, vocab]: the last tokens are decoded one at a time, after a prefill of the others."""
    session = engine.session(shared=False)
    session.prefill(ids[:-POSITIONS])
    return np.concatenate([to_numpy(session.logits([token])) for token in ids[-POSITIONS:]])


def _chunked_logits(engine: Engine, ids: list[int]) -> Logits:
    """[POSITIONS, vocab]: the same tokens, at the end of a prefill chunk."""
    session = engine.session(shared=False)
    if ids[:-_CHUNK]:
        session.prefill(ids[:-_CHUNK])
    return to_numpy(session.logits(ids[-_CHUNK:]))[-POSITIONS:]


def compare(name: str, logits: Logits, reference: Logits) -> Check:
    """Judge the mean KL divergence from `reference` of the positions that are nearest to it."""
    if not (np.isfinite(logits).all() and np.isfinite(reference).all()):
        return Check(name, "failed", "some logits are not finite")
    ours = _log_softmax(logits)
    theirs = _log_softmax(reference)
    divergences = np.sort((np.exp(theirs) * (theirs - ours)).sum(axis=1).clip(0))
    kl = float(divergences[: round(_JUDGED_SHARE * len(divergences))].mean())
    same = int((logits.argmax(axis=1) == reference.argmax(axis=1)).sum())
    return Check(
        name,
        "ok" if kl <= KL_LIMIT else "failed",
        f"KL {kl:.1e} (limit {KL_LIMIT}); the same top token at {same} of {len(logits)} positions",
        {"kl": kl, "largest_kl": float(divergences[-1]), "top_token_agreement": same / len(logits)},
    )


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
