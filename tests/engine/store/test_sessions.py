"""Rewound, forked and restored sessions; and what the prefix cache spares a conversation."""

import logging
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.engine.store.prefix_cache import CacheScope
from tests.goldens import DATA, V41, V41_IDS, worst
from tests.support.costs.traced import cache_at
from tests.test_demo import TOOLS

GREEDY = {"temperature": 0}


@pytest.mark.slow
def test_rewound_forked_and_restored_sessions_match_the_goldens(v41_tiny, tmp_path):
    with ds4mlx.load(v41_tiny, dtype="float32", kernels="ops") as engine:
        session = engine.session()
        session.prefill(V41_IDS[:61])
        session.prefill([*V41_IDS[61:75], 9, 9, 9])
        session.rewind(75)
        fork = session.fork()
        fork.save(tmp_path / "saved")
        session.rewind(33)
        for each in session, fork, engine.restore(tmp_path / "saved"):
            start = len(each.tokens)
            assert worst(each.logits(V41_IDS[start : start + 11]), V41["logits"][start : start + 11]) <= 1e-4


@pytest.mark.parametrize("model", ["small", pytest.param("v4_tiny", marks=pytest.mark.slow)])
def test_a_restored_session_goes_on_with_the_same_bits_and_drafts(request, model, tmp_path):
    def onward(engine, session):
        reply = session.generate(session.tokens, seed=1, max_tokens=5, draft=True)
        cache = session._sequence.cache
        return reply.token_ids, reply.stats.cached_tokens, engine._executor.runner.draft(cache).logits.tolist()

    with ds4mlx.load(folder := request.getfixturevalue(model)) as engine:
        (live := engine.session()).generate(list(range(100, 223)), seed=0, max_tokens=3, draft=True)
        live.save(tmp_path / "saved")
        expected = onward(engine, live)
    with ds4mlx.load(folder) as engine:
        assert onward(engine, engine.restore(tmp_path / "saved")) == expected and expected[1] == 122


@pytest.fixture
def demo(tmp_path):
    with ds4mlx.load(cache_dir=tmp_path / "prefixes") as engine:
        yield engine


def user(text):
    return {"role": "user", "content": text}


def first_turn(engine):
    """The conversation so far, without its reasoning, and the length of its prompt."""
    messages = [{"role": "system", "content": "Be brief. " * 20}, user("What is ds4mlx?")]
    reply = ds4mlx.generate(engine, messages, **GREEDY)
    assert reply.reasoning and not reply.stats.cached_tokens
    return [*messages, {"role": "assistant", "content": reply.text}], reply.stats.prompt_tokens


def stats(engine, messages):
    return ds4mlx.generate(engine, messages, max_tokens=2, **GREEDY).stats


def test_only_the_changed_turn_is_prefilled(demo, tmp_path):
    history, asked = first_turn(demo)
    second = stats(demo, [*history, user("How do I get started?")])
    assert second.cached_tokens == asked - 1  # the reasoning is dropped
    stats(demo, [user("Give this chat a title.")])
    assert stats(demo, [*history, user("How do I get started?")]).cached_tokens == second.prompt_tokens - 1
    edited = stats(demo, [*history, user("What is DSpark?")])
    assert edited.prompt_tokens - edited.cached_tokens <= len(demo.tokenizer.encode("What is DSpark?")) + 2
    with ds4mlx.load(cache_dir=tmp_path / "prefixes") as restarted:
        assert stats(restarted, [*history, user("What is DSpark?")]).cached_tokens == edited.prompt_tokens - 1


def test_nothing_is_written_unless_asked(tmp_path, monkeypatch):
    for name in "XDG_CACHE_HOME", "XDG_DATA_HOME", "HOME":
        monkeypatch.setenv(name, str(tmp_path))
    with ds4mlx.load() as engine:
        stats(engine, "Hello")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_store_is_private_capped_and_survives_damage(demo, tmp_path, caplog):
    history, _ = first_turn(demo)
    (file,) = (folder := tmp_path / "prefixes").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[: size // 2])
    with ds4mlx.load(cache_dir=folder, cache_size=2 * size) as engine, caplog.at_level(logging.WARNING):
        assert stats(engine, history[:2]).cached_tokens == 0 and str(file) in caplog.text
        for number in range(6):
            stats(engine, f"{number} is the number of this request")
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 2 * size


@pytest.mark.slow
def test_a_turns_save_writes_little_and_needs_little_memory(deep_narrow, tmp_path, monkeypatch):
    with ds4mlx.load(deep_narrow, kernels="ops") as engine:
        session, written = engine.session(), []
        cache = session._sequence.cache = cache_at(engine._executor.runner, 60_000)
        for seed, table in enumerate(cache.tables):  # no page like another
            table.data = mx.random.randint(96, 120, table.data.shape, key=mx.random.key(seed)).astype(mx.uint8)
        mx.eval(cache.arrays)
        session.save(tmp_path / "saved")
        session.logits([5])
        write = os.pwrite
        monkeypatch.setattr(os, "pwrite", lambda *args: written.append(len(args[1])) or write(*args))
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        session.save(tmp_path / "saved")
        assert mx.get_peak_memory() - before < 1e6 and 0 < sum(written) < 0.1 * 60_000 * 890


def test_with_another_model_the_conversation_opens_and_is_read_again(demo, small, tmp_path, caplog):
    (session := demo.session()).generate("What is ds4mlx?", **GREEDY)
    session.save(tmp_path / "saved")
    with ds4mlx.load(small) as other:
        restored = other.restore(tmp_path / "saved")
        assert restored.messages == session.messages and "another model" in caplog.text
        assert not restored.generate([*restored.messages, user("More")], max_tokens=1).stats.cached_tokens


def test_state_from_another_dtype_is_not_used(small, tmp_path):
    with ds4mlx.load(small) as engine:
        (session := engine.session()).generate("Hello", max_tokens=2)
        session.save(tmp_path / "saved")
    for dtype, is_used in ("bfloat16", True), ("float32", False):
        with ds4mlx.load(small, dtype=dtype) as engine:
            restored = engine.restore(tmp_path / "saved")
            assert bool(restored.generate([*session.tokens, 7], max_tokens=1).stats.cached_tokens) == is_used


@pytest.fixture
def demo_1():
    """The model whose state is in session-1.safetensors."""
    with ds4mlx.load(DATA / "formats" / "demo-1") as engine:
        yield engine


def test_version_1_of_the_session_format_opens(demo_1, tmp_path):
    session = demo_1.restore(shutil.copy(DATA / "formats" / "session-1.safetensors", tmp_path))
    assert session.messages[0] == user("What is ds4mlx?") and session.notes == {"kept": True}
    reply = session.generate([*session.messages, user("What is DSpark?")], think=False, **GREEDY)
    assert reply.stats.cached_tokens == 0 and "draft" in reply.text


def test_version_2_of_the_session_format_opens(v41_tiny):
    with ds4mlx.load(v41_tiny, kernels="ops") as engine:
        session = engine.restore(DATA / "formats" / "session-2.safetensors")
        assert session.messages[0] == user("Café?") and session.notes == {"kept": True}
        assert session.generate([20, 21, 22, 23, 5], max_tokens=1).stats.cached_tokens == 4


def test_damaged_state_costs_a_prefill_and_the_next_save_mends_it(demo_1, tmp_path, caplog):
    path = shutil.copyfile(DATA / "formats" / "session-1.safetensors", tmp_path / "saved")
    whole = demo_1.restore(path)
    whole.generate(whole.messages[:1], think=False, max_tokens=20, **GREEDY)
    whole.save(path := tmp_path / "again")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    restored = demo_1.restore(path, shared=False)
    assert (restored.messages, restored.tokens) == (whole.messages, whole.tokens) and "is damaged" in caplog.text
    assert not restored.generate(restored.tokens, max_tokens=1).stats.cached_tokens
    whole.save(path)
    assert demo_1.restore(path, shared=False).generate(whole.tokens, max_tokens=1).stats.cached_tokens > 20


def test_a_session_of_ids_alone_whose_ids_are_lost_is_an_error(demo, tmp_path):
    (session := demo.session()).prefill([20, 21, 22])
    session.save(path := tmp_path / "saved")
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ds4mlx.SessionFileError, match="damaged or cut off"):
        demo.restore(path)


def test_an_engine_moves_between_threads_and_refuses_work_once_closed(small):
    with ds4mlx.load(small, expert_slots=6) as engine:
        session, expected = engine.session(), engine.session().logits([5, 6])
        for row, token in enumerate([5, 6]):
            with ThreadPoolExecutor(1) as thread:
                assert mx.array_equal(thread.submit(session.logits, [token]).result()[0], expected[row])
    with pytest.raises(ds4mlx.InputError, match="closed"):
        session.logits([5])


def test_a_side_request_or_a_retry_does_not_cost_a_conversation_its_reply(small, tmp_path):
    system, options = list(range(20, 220)), {"seed": 0, "draft": False}
    with ds4mlx.load(small, cache_dir=tmp_path) as engine:
        prompt = [*system, 5, 6]
        whole = prompt + ds4mlx.generate(engine, prompt, max_tokens=24, **options).token_ids
        ds4mlx.generate(engine, [*system, 7, 8], max_tokens=1)
        with ds4mlx.load(small, cache_dir=tmp_path) as restarted:
            on_disk = restarted._executor.prefix_cache.lookup(np.array([*whole, 9]), CacheScope(), False)
            assert on_disk == len(whole) - 1
        ds4mlx.generate(engine, prompt, max_tokens=1, seed=1)
        assert ds4mlx.generate(engine, [*whole, 9], max_tokens=1).stats.cached_tokens == len(whole) - 1


def test_a_tool_calls_sampled_ids_outlive_the_process(tmp_path):
    with ds4mlx.load(cache_dir=tmp_path) as engine:
        (call,) = (
            (session := engine.session()).generate("What is the weather in Paris?", tools=TOOLS, **GREEDY).tool_calls
        )
    del session.messages[-1]["reasoning_content"]
    with ds4mlx.load(cache_dir=tmp_path) as engine:
        messages = [*session.messages, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
        assert (
            ds4mlx.generate(engine, messages, tools=TOOLS, max_tokens=1).stats.cached_tokens == len(session.tokens) - 1
        )


@pytest.mark.parametrize("taken", [0, 1, 6])
@pytest.mark.parametrize("intrusion", ["fork", "close"])
def test_a_stream_that_is_ended_from_outside_does_not_pass_for_finished(intrusion, taken):
    with ds4mlx.load("demo") as engine:
        events = (session := engine.session()).stream_generate("What is ds4mlx?", **GREEDY)
        list(islice(events, taken))
        session.fork() if intrusion == "fork" else engine.close()
        with pytest.raises(ds4mlx.InputError, match="has ended this reply" if intrusion == "fork" else "closed"):
            list(events)
