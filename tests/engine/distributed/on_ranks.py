"""What each rank of test_ranks.py runs: `python -m tests.engine.distributed.on_ranks CASE FOLDER...`."""

import json
import os
import sys
import time
from contextlib import closing, nullcontext
from itertools import islice

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.grammar.matcher import Matcher
from ds4mlx.outputs import Text
from tests.goldens import V4_IDS, V41, V41_IDS, feed, worst
from tests.images.pictures import CHAT, VISION
from tests.models.test_v4_goldens import check_logits
from tests.support.mslsim import Order, Simulator

GROUP = mx.distributed.init(strict=True)


def drafted_equals_plain(engine, ids):
    """Only rank 0's settings count."""
    seed = GROUP.rank()
    replies = [ds4mlx.generate(engine, ids, seed=seed, max_tokens=10, draft=way) for way in (False, True, "auto")]
    assert replies[0].token_ids == replies[1].token_ids == replies[2].token_ids and replies[1].stats.drafted
    return replies[0].token_ids


def v41(folder):
    with ds4mlx.load(folder, dtype="float32", kernels="ops", group=GROUP) as engine:
        assert worst(feed(engine.session(), V41_IDS, [131, 1, 6, 62]), V41["logits"]) <= 1e-4
        greedy = ds4mlx.generate(engine, V41_IDS, temperature=0, max_tokens=12, draft=True)
        assert greedy.token_ids == V41["greedy.tokens"].tolist()[:12] and greedy.stats.accepted
        return drafted_equals_plain(engine, V41_IDS[:12])


def images(folder, other):
    """Only rank 0 runs the tower. If a rank's folder has none, text still runs."""
    with ds4mlx.load(folder, dtype="float32", kernels="ops", group=GROUP, prefill_chunk=12) as engine:
        session = engine.session()
        tokens = session.generate(CHAT, think=False, temperature=0, max_tokens=8, draft=True).token_ids
        session.rewind(45)
        engine._thread.call(session._sequence.discard_state)
        assert worst(session.logits(VISION["input_ids"][45:]), VISION["logits"][45:]) <= 1e-4
        assert engine._executor.runner.image_encoder.encoded == (0 if GROUP.rank() else 2)
    with ds4mlx.load(other if GROUP.rank() else folder, group=GROUP) as engine:
        with pytest.raises(ds4mlx.InputError, match="no vision tower"):
            ds4mlx.generate(engine, CHAT)
        assert ds4mlx.generate(engine, [5, 6], max_tokens=1).token_ids
    return tokens


def v4(folder):
    with ds4mlx.load(folder, dtype="float32", kernels="ops", group=GROUP) as engine:
        check_logits(feed(engine.session(), V4_IDS, [126, 5, 169]))
        return drafted_equals_plain(engine, V4_IDS[:12])


def shares(folder):
    """The routed bytes that a rank holds, its collectives in a step, and that it may stream its share."""
    stacks, sums, logits, replies = [], [], [], []
    experts = ds4mlx.checkpoint.weights.Weights.experts
    ds4mlx.checkpoint.weights.Weights.experts = lambda *args: stacks.append(experts(*args)) or stacks[-1]
    total = Ranks.sum
    Ranks.sum = lambda ranks, x: sums.append(1) or total(ranks, x)
    for slots in None, 5:
        with ds4mlx.load(folder, group=GROUP, expert_slots=slots) as engine:
            logits.append(feed(session := engine.session(), V41_IDS, [11, 1, 6]))
            sums.clear()
            session.logits([5])
            whole = sum(expert.nbytes for layer in engine.checkpoint.experts.values() for expert in layer)
            assert len(sums) == 2 * len(engine.checkpoint.config.layers)
            replies.append(ds4mlx.generate(engine, V41_IDS[:3], seed=0, max_tokens=3, draft=True).token_ids)
    assert mx.array_equal(*logits) and replies[0] == replies[1]
    return sum(matrix.nbytes for stack in stacks for matrix in stack) / whole


def conversation(cache):
    """Rank 0 cancels, and alone has prefixes on disk. The others consume whatever they are given."""
    texts = []
    for _ in "first run", "after a restart":
        with ds4mlx.load(group=GROUP, cache_dir=f"{cache}/{GROUP.rank()}") as engine:
            reply = ds4mlx.generate(engine, "What is ds4mlx?", temperature=0, think=False, max_tokens=12)
            with closing(ds4mlx.stream_generate(engine, "How do I get started?", temperature=0, think=False)) as events:
                words = (event.text for event in events if isinstance(event, Text))
                texts.append(
                    [reply.text, reply.stats.cached_tokens, "".join(islice(words, None if GROUP.rank() else 3))]
                )
    return texts


def structured():
    """A schema, and the log probabilities of a prompt, of its reply, and of ids that follow cached ones."""
    with ds4mlx.load(group=GROUP, dtype="float32") as engine:
        schema = {"type": "array", "items": {"enum": ["é", 7]}, "minItems": 2, "maxItems": 2}
        options = {"schema": schema, "think_budget": 2, "logprobs": 1, "seed": GROUP.rank(), "max_tokens": 200}
        session = engine.session()
        reply = session.generate("Hi", draft=True, **options)
        assert reply.token_ids == ds4mlx.generate(engine, "Hi", draft=False, **options).token_ids
        ids = session.tokens[:20]
        (echoed,) = (o for o in session.stream_generate(ids, prompt_logprobs=1, max_tokens=1) if hasattr(o, "entries"))
        session.rewind(12)
        appended = session.logprobs(ids[12:]).tolist()
        return reply.parsed, [[e.logprob for e in entries] for entries in (reply.logprobs, echoed.entries)], appended


def mistakes():
    """A prompt that only rank 0 finds too long, one that all do, and then a good one."""
    with ds4mlx.load(group=GROUP, context=64) as engine:
        for prompt in "x" if GROUP.rank() else "word " * 99, "word " * 99:
            with pytest.raises(ds4mlx.InputError, match="no room"):
                ds4mlx.generate(engine, prompt)
        return ds4mlx.generate(engine, "What is ds4mlx?", temperature=0, think=False, max_tokens=5).text


def grammar_limit():
    """A reply that passes one of llguidance's limits fails alone."""

    def accept(*_):
        raise ds4mlx.InputError("planted")

    Matcher.accept = accept
    with ds4mlx.load(group=GROUP) as engine:
        with pytest.raises(ds4mlx.InputError, match="planted"):
            ds4mlx.generate(engine, "Hi", think=False, schema={"type": "string"})
        return ds4mlx.generate(engine, [5], temperature=0, max_tokens=2).token_ids


def seeded_turns():
    """No work is done between two calls, so a seeded turn prefills the earlier reply itself."""
    options = {"seed": 1, "max_tokens": 4, "ignore_eos": True, "logprobs": 0}
    with ds4mlx.load(group=GROUP) as engine:
        session = engine.session()
        session.generate(range(20, 30), **options)
        prompt = [*session.tokens, 5, 6]
        warm, cold = (each.generate(prompt, **options) for each in (session, engine.session(shared=False)))
        assert warm == cold and warm.stats.cached_tokens == 9
        return warm.token_ids


def slow_disk():
    ds4mlx.engine.distributed.watchdog.IDLE_SECONDS = 1
    with ds4mlx.load(group=GROUP, expert_slots=4) as engine:
        preadv, delays = os.preadv, iter([4])
        os.preadv = lambda *args: time.sleep(next(delays, 0)) or preadv(*args)
        return ds4mlx.generate(engine, [5], temperature=0, max_tokens=2).token_ids


def self_checks(folder):
    """Rank 0 meets kernel variants that the others never do, as only it samples."""
    with nullcontext() if mx.metal.is_available() else Simulator(orders=[Order.SHUFFLED]).installed():
        ds4mlx.metal.launch.available = lambda: True
        with ds4mlx.load(folder, group=GROUP) as engine:
            heats = [0, 0 if GROUP.rank() else 1]
            return [
                ds4mlx.generate(engine, [5], temperature=t, seed=0, max_tokens=3, draft=True).token_ids for t in heats
            ]


def refusal(*folders):
    try:
        ds4mlx.load(folders[GROUP.rank() % len(folders)], group=GROUP)
    except ds4mlx.Error as error:
        return str(error)


def death(folder):
    ds4mlx.engine.distributed.watchdog.IDLE_SECONDS = 2
    with ds4mlx.load(folder, group=GROUP) as engine:
        advance, calls = type(engine._executor.runner.model).advance, iter(range(40))

        def dying(*args):
            if next(calls, None) is None and GROUP.rank():
                os._exit(9)
            advance(*args)

        type(engine._executor.runner.model).advance = dying
        return ds4mlx.generate(engine, [5, 6], seed=0, max_tokens=30).token_ids


if __name__ == "__main__":
    assert ds4mlx.load
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
