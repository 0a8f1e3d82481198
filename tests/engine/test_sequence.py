"""However a session came by its tokens, it computes what one pass over them computes."""

import random
from itertools import islice

import mlx.core as mx
import pytest

import ds4mlx
from tests.checkpoint.small import small_config
from tests.goldens import stop_rounding, worst
from tests.support.make_checkpoint import make_checkpoint
from tests.support.stepping import Stepper


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two layers above the last source and a short window, so that prompts of a few dozen tokens skip the decoder."""
    folder = tmp_path_factory.mktemp("skipping")
    changes = {"num_hidden_layers": 4, "compress_ratios": [2, 1, 1, 0, 0], "sliding_window": 6, "index_topk": 256}
    sources = {"kv_source_layer_ids": [0, 1], "index_source_layer_ids": [0, 1], "candidate_source_layer_id": 1}
    config = small_config(**changes, **sources, candidate_topk_blocks=64, dspark_target_layer_ids=[3])
    make_checkpoint(config, folder)
    return folder


@pytest.fixture
def engine(folder, monkeypatch):
    stop_rounding(monkeypatch)  # or else the last bit of a sum could flip a rounding, and that would spread
    with ds4mlx.load(folder, dtype="float32", kernels="ops") as engine:
        engine._executor.runner.chunk = 11
        yield engine


def check(engine, session):
    """The next logits and the next drafts are those of a session that ran every layer on every token."""
    cold, results = engine.session(), []
    cold.logits([*session.tokens, 7])
    for each in session.fork(), cold:
        if each is not cold:
            each.prefill([7])
        logits, cache = each.logits([8]), each._sequence.cache
        cache.tokens.append(9)
        results.append(mx.concatenate([logits, engine._executor.runner.draft(cache).logits]))
    assert worst(*results) <= 1e-3


class Walk:
    def __init__(self, engine, seed, path):
        self.engine, self.random, self.path = engine, random.Random(seed), path
        self.session = engine.session()
        self.earlier = [[]]

    def ids(self, most):
        vocabulary = [*range(20, 60), self.engine.tokenizer.user_id]
        return self.random.choices(vocabulary, k=self.random.randint(1, self.random.choice([3, most])))

    def shorter(self, tokens):
        back = self.random.choice([0, 1, self.random.randint(0, 20), self.random.randint(0, len(tokens))])
        return tokens[: min(max(len(tokens) - back, 0), 60)]

    def append(self):
        self.random.choice([self.session.logits, self.session.prefill])(self.ids(30))

    def rewind(self):
        kept = self.shorter(self.session.tokens)
        self.session.rewind(len(kept))
        assert self.session.tokens == kept

    def generate(self):
        prompt = self.shorter(self.random.choice([self.session.tokens, *self.earlier[-3:]])) + self.ids(45)
        if self.random.random() < 0.3:
            prompt = self.session.tokens or prompt
        if self.random.random() < 0.5:
            self.session = self.engine.session()
        options = {"max_tokens": self.random.randint(1, 4), "draft": True, "seed": self.random.choice([0, None])}
        with self.session.stream_generate(prompt, **options) as stream:
            list(islice(stream, self.random.choice([None, self.random.randint(1, 12)])))
        assert self.session.tokens == prompt + stream._token_ids
        self.earlier.append(self.session.tokens)

    def fork(self):
        original, self.session = self.session, self.session.fork()
        original.rewind(len(original.tokens) // 2)
        original.prefill(self.ids(3))

    def restore(self):
        self.session.save(self.path)
        self.session = self.engine.restore(self.path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(7))
def test_a_random_walk(engine, monkeypatch, tmp_path, seed):
    engine._executor.runner._layerwise = 11 if seed % 2 else 33
    monkeypatch.setattr("ds4mlx.engine.sequence.SNAPSHOT_BYTES", 6 * engine.session().nbytes)
    walk = Walk(engine, seed, tmp_path / "session")
    for _ in range(10):
        for move in walk.random.choices([walk.append, walk.rewind, walk.fork, walk.restore, *[walk.generate] * 4], k=3):
            move()
        check(engine, walk.session)
        assert len(walk.session._sequence.snapshots) <= 6 + 1  # a fork or a file adds the state as it stands


def test_every_rewind_distance_on_both_sides_of_the_rings_spare_rows(engine):
    ids = list(range(20, 60))
    session = engine.session(shared=False)
    logits = mx.concatenate([session.logits(ids[start : start + 8]) for start in range(0, len(ids), 8)])
    for distance in range(1, 25):
        rewound = session.fork()
        rewound.rewind(len(ids) - distance)
        assert worst(rewound.logits([ids[-distance]])[0], logits[-distance]) <= 1e-3, distance


def layer_rows(engine, monkeypatch):
    """Counts the positions that each layer outputs."""
    rows, advance = [0] * engine._executor.runner.depth, type(engine._executor.runner.model).advance

    def counting(model, layer, flow, cache, keep):
        rows[layer] += keep
        advance(model, layer, flow, cache, keep)

    monkeypatch.setattr(type(engine._executor.runner.model), "advance", counting)
    return rows


def test_snapshots_inside_a_prompt_cost_no_decoder_and_serve_a_rewind(engine, monkeypatch):
    rows, session = layer_rows(engine, monkeypatch), engine.session()
    session.prefill(range(20, 140))
    assert rows == [120, 12, 7, 2]  # the state before the last token, and then its step
    session.rewind(80)
    session.prefill([5])
    assert rows[0] == 120 + 81 - 66  # from the last snapshot that has a decoder's tail ahead of it
    check(engine, session)


@pytest.mark.parametrize("same_session", [True, False])
def test_a_cancelled_prefill_keeps_even_the_layers_of_an_unfinished_sweep(engine, monkeypatch, same_session):
    engine._executor.runner._layerwise = 55
    rows, first, prompt = layer_rows(engine, monkeypatch), engine.session(), list(range(20, 120))
    stepper = Stepper(engine)
    cancelled = stepper.add(prompt, session=first)
    while not (pending := first._sequence.pending_prefill) or pending.covered <= 55:
        stepper.step()
    stepper.close(cancelled)
    second = first if same_session else engine.session()
    stats = stepper.alone(prompt, 1, session=second).stats
    del stepper.scheduler.step
    assert rows[0] == 100 and stats.cached_tokens > 55
    check(engine, first)
    check(engine, second)


def test_an_interrupt_in_any_layer_leaves_the_session_right(engine, monkeypatch):
    advance, left = type(engine._executor.runner.model).advance, [0]

    def interrupted(*arguments):
        advance(*arguments)
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(type(engine._executor.runner.model), "advance", interrupted)
    session = engine.session()
    for calls in 1, 3, 6, 9, 14:
        left[0] = calls
        with pytest.raises(KeyboardInterrupt):
            session.generate([*session.tokens, *range(30, 42)], seed=0, draft=True)
        check(engine, session)


@pytest.mark.parametrize("length", [-1, 4, 1.0, None])
def test_a_rewind_past_either_end_is_refused(engine, length):
    session = engine.session()
    session.prefill([5, 6, 7])
    with pytest.raises(ds4mlx.InputError, match="holds 3 tokens"):
        session.rewind(length)
