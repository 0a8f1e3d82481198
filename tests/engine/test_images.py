"""Prompts with images: the equalities that hold for text, and what is reused."""

import logging

import mlx.core as mx
import PIL.Image
import pytest

import ds4mlx
from ds4mlx.dspark.lookup import Lookup
from ds4mlx.kv_cache.container import read_conversation
from tests.goldens import DATA
from tests.images.pictures import CHAT, GOLDEN, GREEDY, SPEC, A, B, upside_down, user
from tests.support.scripted import encode_prompt
from tests.support.stepping import Stepper

OPTIONS = {"think": False, "temperature": 0, "max_tokens": 2}
TOKENS = GREEDY[:2]


@pytest.fixture
def engine(v41_vision):
    with ds4mlx.load(v41_vision, dtype="float32") as engine:
        yield engine


@pytest.mark.slow
def test_drafted_equals_plain_and_streamed_equals_resident(engine, v41_vision):
    options = OPTIONS | {"temperature": 1, "seed": 3, "max_tokens": 8, "repetition_penalty": 1.2}
    plain = engine.session(shared=False)
    tokens = plain.generate(CHAT, draft=False, **options).token_ids
    drafted = engine.session(shared=False).generate(CHAT, draft=True, **options)
    assert drafted.token_ids == tokens and drafted.stats.drafted
    with ds4mlx.load(v41_vision, dtype="float32", expert_slots=6) as other:
        streamed = other.session()
        assert streamed.generate(CHAT, **options).token_ids == tokens
        assert mx.array_equal(streamed.logits([5]), plain.logits([5]))


@pytest.mark.slow
def test_other_replies_go_on_between_the_towers_blocks_and_no_token_changes(engine):
    stepper = Stepper(engine)
    alone = stepper.alone([5, 6, 7], 8).tokens
    text = stepper.add([5, 6, 7], 8)
    while not text.tokens:
        stepper.step()
    seeing = stepper.add(CHAT, 2, think=False, temperature=0)
    parts = engine._executor.runner.image_encoder.model.parts
    loaded = set()
    while not engine._executor.runner.image_encoder.encoded:
        loaded.add(len(parts))
        stepper.step()
    assert loaded == {0, *range(2, SPEC.num_hidden_layers + 2)}  # the scheduler chose again after each block
    stepper.run()
    assert (seeing.tokens, text.tokens) == (TOKENS, alone)


@pytest.mark.slow
def test_a_prompt_that_is_cancelled_inside_the_tower_resumes(engine):
    stepper = Stepper(engine)
    cancelled = stepper.add(CHAT, think=False, shared=True)
    while not engine._executor.runner.image_encoder.encoded:
        stepper.step()
    stepper.close(cancelled)
    assert stepper.alone(CHAT, 2, think=False, shared=True, temperature=0).tokens == TOKENS
    assert engine._executor.runner.image_encoder.encoded == 2


def test_two_pictures_of_one_size_share_no_state(engine):
    session = engine.session()
    session.generate([user("Look", B)], **OPTIONS)
    other = [user("Look", upside_down(B))]
    (start,) = encode_prompt(engine.tokenizer, other, think=False).images
    cold = engine.session(shared=False)
    cold.generate(other, **OPTIONS)
    for warm in engine.session(), session:
        reused = warm.generate(other, **OPTIONS).stats.cached_tokens
        assert warm.tokens == cold.tokens and reused <= start
        engine._thread.call(engine._executor.prefix_cache.clear)


def test_a_second_turn_prefills_only_what_is_new_and_no_image_is_encoded_twice(engine):
    first = engine.session()
    asked = first.generate("What is this?", images=[B], **OPTIONS).stats.prompt_tokens
    for question in user("And its colour?"), user("And this?", A):
        assert ds4mlx.generate(engine, [*first.messages, question], **OPTIONS).stats.cached_tokens >= asked - 1
    ds4mlx.generate(engine, [user("Another opening", B, A)], **OPTIONS)
    assert engine._executor.runner.image_encoder.encoded == 2


@pytest.mark.slow
def test_the_encoder_keeps_to_its_budget(engine):
    encoder = engine._executor.runner.image_encoder
    encoder.budget = 0
    assert ds4mlx.generate(engine, CHAT, **OPTIONS).token_ids == TOKENS
    assert encoder.nbytes == 18 * engine.checkpoint.config.hidden_size * 4


@pytest.mark.slow
def test_forks_and_files_can_run_their_images_again(engine, tmp_path):
    live = engine.session(shared=False)
    live.generate(CHAT, **OPTIONS)
    live.save(tmp_path / "chat")
    sessions = live.fork(), engine.restore(tmp_path / "chat"), live
    assert read_conversation(tmp_path / "chat").messages[0] == CHAT[0]
    logits = [session.logits([5]) for session in sessions]
    assert all(mx.array_equal(each, logits[0]) for each in logits)
    engine._thread.call(engine._executor.runner.image_encoder.clear)
    for session in sessions:
        session.rewind(30)  # inside the second image
        engine._thread.call(session._sequence.discard_state)
    logits = [session.logits([5]) for session in sessions]
    assert all(mx.array_equal(each, logits[0]) for each in logits)


def test_a_stored_session_with_images_opens(engine):
    session = engine.restore(DATA / "formats" / "session-2-images.safetensors")
    assert session.messages[0] == CHAT[0] and session.tokens[45:] == TOKENS
    assert [image.data for image in session._sequence.images.values()] == [A, B]
    # Its rows do not count as prefilled, so only a request with no seed uses them.
    reply = session.generate(CHAT, **OPTIONS | {"temperature": 1e-6})
    assert (
        reply.token_ids == TOKENS
        and reply.stats.cached_tokens == 44
        and not engine._executor.runner.image_encoder.encoded
    )


@pytest.mark.slow
def test_the_disk_cache_reuses_images_without_keeping_their_files(v41_vision, tmp_path):
    for cached in 0, 44:
        with ds4mlx.load(v41_vision, dtype="float32", cache_dir=tmp_path) as engine:
            reply = ds4mlx.generate(engine, CHAT, **OPTIONS)
        assert (reply.token_ids, reply.stats.cached_tokens) == (TOKENS, cached)
    assert not any(B in path.read_bytes() for path in tmp_path.glob("*.safetensors"))


def test_a_folder_without_a_tower_says_how_to_get_it_and_opens_old_chats(v41_blind, caplog):
    with ds4mlx.load(v41_blind, dtype="float32") as engine, caplog.at_level(logging.WARNING):
        with pytest.raises(ds4mlx.InputError, match=r"no vision tower.*ds4mlx pull"):
            ds4mlx.generate(engine, "What is this?", images=[A])
        session = engine.restore(DATA / "formats" / "session-2-images.safetensors")
        assert "another vision tower" in caplog.text and not session.tokens
        session.generate([*session.messages, user("Go on")], **OPTIONS)
        assert engine.tokenizer.decode(session.tokens).count("left out here: this model has no vision tower") == 2


def test_paths_bytes_and_pillow_images_are_one_prompt(engine):
    path = GOLDEN / "a.png"
    ways = [path], str(path), [A], PIL.Image.open(path)
    prompts = [encode_prompt(engine.tokenizer, "Hi", images=way).ids for way in ways]
    assert prompts == [encode_prompt(engine.tokenizer, [user(ds4mlx.image_part(path), "Hi")]).ids] * 4
    with pytest.raises(ds4mlx.InputError, match="file_parts"):
        ds4mlx.generate(engine, CHAT, images=[A])


def test_every_prompt_of_a_batch_gets_the_images_of_a_glob(engine):
    replies = ds4mlx.generate_batch(engine, ["Hi", "Hi"], images=GOLDEN.glob("a.png"), **OPTIONS)
    expected = len(encode_prompt(engine.tokenizer, "Hi", images=A, think=False).ids)
    assert [reply.stats.prompt_tokens for reply in replies] == [expected] * 2


def test_text_reads_nothing_of_the_tower_and_an_image_reports_no_loading(v41_vision):
    stages = []
    with ds4mlx.load(v41_vision, progress=lambda stage, *_: stages.append(stage)) as engine:
        ds4mlx.generate(engine, "Hi", **OPTIONS)
        assert not engine._executor.runner.image_encoder.model.parts
        stages.clear()
        ds4mlx.generate(engine, "Hi", images=[A], max_tokens=1)
        assert engine._executor.runner.image_encoder.model.parts and not stages


def test_look_up_drafts_stop_before_an_image():
    tokens, confidences = Lookup([1, 2, 3, 4, 5, -7, -8, 9, 1, 2, 3, 4]).propose(4)
    assert tokens == [5] and len(confidences) == 1
