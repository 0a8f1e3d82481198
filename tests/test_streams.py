"""A reply's stream, read with `for` and `async for`, alone and in batches. The model is a script."""

import asyncio
import threading
from itertools import chain, cycle, repeat

import pytest

import ds4mlx
from ds4mlx.text.loops import LOOP_TOKENS
from tests.support.scripted import END, ScriptedEngine, sampled


@pytest.fixture
def engine(small):
    with ScriptedEngine(small) as engine:
        yield engine


def is_idle(engine):
    return engine.apply(lambda _: (engine.status.running, engine.status.waiting)) == (0, 0)


def test_async_for_gives_the_events_of_for_with_no_thread_for_a_reply(engine):
    threads = set()

    async def read(prompt):
        events = []
        async for event in ds4mlx.stream_generate(engine, prompt):
            events.append(event)
            threads.update(threading.enumerate())
        return events

    async def read_all():
        return await asyncio.gather(*(read(f"Hi {n}") for n in range(12)))

    def pieces(events):
        return [event for event in events if not isinstance(event, ds4mlx.Progress)]

    expected = pieces(ds4mlx.stream_generate(engine, "Hi"))
    before = set(threading.enumerate())
    assert [pieces(events) for events in asyncio.run(read_all())] == [expected] * 12
    assert threads <= before and expected[-1].reply.model == "scripted"


def test_starting_a_reply_does_not_wait_for_the_step_under_way(engine):
    """Or one slow layer would hold up a whole event loop."""
    in_step = threading.Event()
    submitted = threading.Event()
    waits = []
    engine.executor.fail = lambda *_: in_step.set() or waits.append(submitted.wait(1))
    first = ds4mlx.stream_generate(engine, "Hi")
    in_step.wait()
    second = engine.session().stream_generate("Hello")
    third = ds4mlx.stream_generate(engine, "Hey")
    submitted.set()
    assert {stream.result().text for stream in (first, second, third)} == {"Hello."} and all(waits)


def test_a_request_that_races_with_close_is_told_so(engine, monkeypatch):
    add = engine._thread.add
    monkeypatch.setattr(engine._thread, "add", lambda request: engine.close() or add(request))
    with pytest.raises(ds4mlx.InputError, match="closed"):
        ds4mlx.generate(engine, "Hi")


def test_a_wait_that_times_out_loses_nothing(engine):
    async def read():
        stream = ds4mlx.stream_generate(engine, "Hi")
        with pytest.raises(TimeoutError):
            while True:
                await asyncio.wait_for(anext(stream), 0.05)
        engine.executor.hold_prefill = False
        return [event async for event in stream][-1].reply.text

    engine.executor.hold_prefill = True
    assert asyncio.run(read()) == "Hello."


def test_another_thread_cancels_a_reader_that_waits(engine):
    engine.executor.hold_prefill = True
    stream = ds4mlx.stream_generate(engine, "Hi")
    threading.Timer(0.1, stream.cancel).start()
    assert all(isinstance(event, ds4mlx.Progress) for event in stream)
    assert is_idle(engine)
    with pytest.raises(ds4mlx.InputError, match="cancelled"):
        stream.result()


def test_a_stream_keeps_its_engine_alive(small):
    assert ds4mlx.stream_generate(ScriptedEngine(small), "Hi").result().text == "Hello."


def test_pieces_carry_their_tokens_log_probabilities(engine):
    engine.script = f"\nHm 🙂</think>\n\nYes 中{END}"
    pieces = [event for event in ds4mlx.stream_generate(engine, "Hi", logprobs=0) if hasattr(event, "text")]
    assert "".join(piece.text for piece in pieces) == "Hm 🙂Yes 中"
    assert all(b"".join(token.bytes for token in piece.logprobs).decode() == piece.text for piece in pieces)


def test_a_stop_string_waits_for_min_tokens(engine):
    engine.script = f"a.b.c.d{END}"
    assert ds4mlx.generate(engine, "Hi", think=False, stop=".", min_tokens=3).text == "a.b"


def test_prefill_only_fills_the_cache_and_generates_nothing(engine):
    assert engine.submit("Hello there", {}, prefill_only=True).result().token_ids == []
    stats = ds4mlx.generate(engine, "Hello there").stats
    assert stats.cached_tokens == stats.prompt_tokens - 1


def test_end_thinking_closes_the_thought_and_an_answer_follows(engine):
    engine.executor.samples = True
    engine.script = lambda _: cycle(sampled(engine.tokenizer, "so "))
    stream = ds4mlx.stream_generate(engine, "Hi", max_tokens=100)
    next(event for event in stream if isinstance(event, ds4mlx.Reasoning))
    stream.end_thinking()
    reply = stream.result()
    assert reply.stats.reasoning_tokens < 20 and "so so" in reply.text


@pytest.mark.parametrize("think", [True, False])
def test_a_loop_closes_the_thought_and_ends_an_answer(engine, monkeypatch, think):
    monkeypatch.setitem(LOOP_TOKENS, "prose", 8)
    engine.executor.samples = True
    looping = sampled(engine.tokenizer, "wait " * 64)[:64]
    engine.script = lambda _: chain(looping, sampled(engine.tokenizer, f"xYes.{END}"))
    reply = ds4mlx.generate(engine, "Hi", think=think)
    if think:
        assert (reply.text, reply.finish_reason, reply.stats.reasoning_tokens) == ("Yes.", "stop", 64)
    else:
        assert (reply.finish_reason, reply.finish_detail) == ("length", "loop")


def test_an_answer_that_breaks_a_keyword_which_the_grammar_cannot_enforce_is_not_parsed(engine):
    engine.script = f"[1, 1]{END}"
    reply = ds4mlx.generate(engine, "Hi", think=False, schema={"type": "array", "uniqueItems": True})
    assert (reply.parsed, reply.finish_detail) == (None, "invalid_answer") and "uniqueItems" in reply.answer_error


def test_a_batch_checks_every_prompt_before_it_runs_any(engine):
    with pytest.raises(ds4mlx.ContextError, match=r"prompts\[2\]") as refusal:
        ds4mlx.generate_batch(engine, ["a", "b", "word " * 5000])
    assert not engine.calls and refusal.value.replies == [None] * 3


@pytest.mark.parametrize(
    ("error", "answered"), [(ds4mlx.InputError, 19), (ds4mlx.ResourceError, 19), (ds4mlx.CheckpointError, 1)]
)
def test_a_batch_keeps_its_finished_replies_when_a_prompt_fails_in_mid_reply(small, error, answered):
    def script(prompt):
        if "bad" in prompt:
            raise error("planted")
        yield from sampled(engine.tokenizer, f"Yes{END}")

    with ScriptedEngine(small, max_sequences=1) as engine:
        engine.script = script
        with pytest.raises(error, match="planted") as failure:
            ds4mlx.generate_batch(engine, ["good", "bad", *repeat("good", 18)], think=False)
        assert is_idle(engine)
    replies = failure.value.replies
    assert replies[1] is None and [reply.text for reply in replies if reply] == ["Yes"] * answered
