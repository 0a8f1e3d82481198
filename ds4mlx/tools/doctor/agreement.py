"""Paths through one model that must agree: drafted with plain, chunked with stepwise, and kernels with plain ops.

Drafting must change no token. The other paths round differently, and the model is chaotic: one last bit can change
an expert or a selected key, so two right paths soon write different replies. They are therefore fed the same tokens,
and judged by how far their next-token distributions lie apart at most positions. Rounding moves a few positions, and
a fault moves many.
"""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import Config
from ds4mlx.engine.engine import Engine
from ds4mlx.metal.errors import to_numpy
from ds4mlx.tools.doctor.check import Check
from ds4mlx.tools.doctor.prompts import OPEN_QUESTION, attention_limits, retrieval_question

POSITIONS = 48
"""At the end of the prompt, at which distributions are compared."""

REPLY_TOKENS = 48

KL_LIMIT = 0.05
"""In nats. Published 2-bit conversions of V4.1 lie at 0.11 to 0.17 from the release."""

_JUDGED_SHARE = 0.9  # of the positions: the nearest ones
_CHUNK = 320  # enough tokens for MLX to multiply experts as matrices, as in a long prompt

Logits = NDArray[np.float32]


def uses_kernels(engine: Engine) -> bool:
    return engine.runner.model.ops.kernels != "ops"


def check_self_checks(engine: Engine) -> Iterator[Check]:
    """Whether any kernel has been dropped from this engine so far."""
    ops = engine.runner.model.ops
    if ops.dropped:
        yield Check("self-checks", "failed", "; ".join(f"{name}: {fault}" for name, fault in ops.dropped.items()))
    elif ops.kernels == "auto":
        yield Check("self-checks", "ok", "no kernel was dropped")


def check_drafting(engine: Engine) -> Iterator[Check]:
    name = "drafted = plain"
    if not engine.can_draft:
        yield Check(name, "skipped", "no drafter is loaded")
        return
    if not engine.runner.model.ops.exact:
        yield Check(name, "skipped", "--no-exact lets drafts change a reply")
        return
    for temperature in 0, 1:
        options: dict[str, Any] = {"temperature": temperature, "seed": 0, "think": False, "max_tokens": REPLY_TOKENS}
        plain = engine.session(shared=False).generate(OPEN_QUESTION, draft=False, **options)
        drafted = engine.session(shared=False).generate(OPEN_QUESTION, draft=True, **options)
        stats = drafted.stats
        figures = {"temperature": temperature, "drafted": stats.drafted, "accepted": stats.accepted}
        detail = f"at temperature {temperature}, with {stats.accepted} of {stats.drafted} drafts kept"
        if drafted.token_ids == plain.token_ids:
            yield Check(name, "ok", f"the same {len(plain.token_ids)} tokens {detail}", dict(figures))
        else:
            yield Check(name, "failed", f"the replies differ {detail}", dict(figures))


def comparison_length(config: Config, context: int) -> int:
    """Of the prompt that paths are compared on: past the top-k limits, so that the indexer chooses."""
    limits = [limit for limit, name in attention_limits(config).items() if name != "candidate limit"]
    return min(context, max(_CHUNK, max(limits) + 2 * POSITIONS))


def comparison_ids(engine: Engine) -> list[int]:
    length = comparison_length(engine.config, engine.context)
    return retrieval_question(engine.tokenizer, length).ids[:length]


def stepwise_logits(engine: Engine, ids: list[int]) -> Logits:
    """[POSITIONS, vocab]: the last tokens are decoded one at a time, after a prefill of the others."""
    session = engine.session(shared=False)
    session.prefill(ids[:-POSITIONS])
    return np.concatenate([to_numpy(session.logits([token])) for token in ids[-POSITIONS:]])


def chunked_logits(engine: Engine, ids: list[int]) -> Logits:
    """[POSITIONS, vocab]: the same tokens, at the end of a prefill chunk."""
    session = engine.session(shared=False)
    if ids[:-_CHUNK]:
        session.prefill(ids[:-_CHUNK])
    logits: mx.array = session.logits(ids[-_CHUNK:])
    return to_numpy(logits[-POSITIONS:])


def compare(name: str, logits: Logits, reference: Logits) -> Check:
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
