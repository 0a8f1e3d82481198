"""Who may use a cached prefix, and which files stay. The model is a script."""

import fcntl
import os
import shutil
import threading
from itertools import repeat

import pytest

import ds4mlx
from ds4mlx.engine.store import disk_prefix_cache, prefix_folder
from tests.support.scripted import ScriptedEngine
from tests.support.stepping import Stepper


def prompt(name, length=40):
    return [name] * length


def cached(engine, ids, **options):
    return ds4mlx.generate(engine, ids, max_tokens=1, **options).stats.cached_tokens


def on_disk(folder, model, name, length=40, **options):
    """How much of a prompt a new process would find, which itself writes nothing."""
    with ScriptedEngine(model, cache_dir=folder, cache_size=1) as engine:
        return cached(engine, prompt(name, length), **options)


def files(folder):
    return list(prefix_folder.listing(folder))


def test_requests_with_another_salt_learn_nothing_from_memory_or_from_disk(small, tmp_path):
    with ScriptedEngine(small, cache_dir=tmp_path) as engine:
        cached(engine, prompt(20, 200))
        assert [on_disk(tmp_path, small, 20, 200, cache_salt=salt) for salt in ("guest", "", None)] == [0, 0, 199]
        guess = [*prompt(20, 150), *prompt(21, 50)]
        assert cached(engine, guess, cache_salt="guest") == 0
        # A snapshot where the guess parts from the owner's prompt would show how much of it was right.
        assert cached(engine, [*prompt(20, 150), 22, 22], cache_salt="guest") == 0
        assert cached(engine, guess, cache_salt="guest") == cached(engine, prompt(20, 200)) == 199


def test_nor_from_a_reply_that_is_still_running(small):
    with ScriptedEngine(small) as engine:
        engine.script = lambda _: repeat(30)
        stepper = Stepper(engine)
        stepper.add(prompt(20), 100, shared=True)
        stepper.step(10)
        callers = [stepper.add(prompt(20), shared=True, cache_salt=salt) for salt in ("guest", None)]
        stepper.run()
    assert [caller.stats.cached_tokens for caller in callers] == [0, 39]


def test_nor_from_the_cache_of_images(v41_vision):
    from tests.images.pictures import A

    with ds4mlx.load(v41_vision) as engine:
        counts = []
        for number, salt in enumerate([None, None, "guest"]):
            ds4mlx.generate(engine, "Hi", system=str(number), images=[A], max_tokens=1, cache_salt=salt)
            counts.append(engine._executor.runner.image_encoder.encoded)
    assert counts == [1, 1, 2]


def test_forgetting_a_tag_deletes_its_files_alone_even_one_that_is_about_to_be_written(small, tmp_path, monkeypatch):
    with ScriptedEngine(small, cache_dir=tmp_path) as engine:
        cached(engine, prompt(20), cache_tag="chat")
        cached(engine, prompt(20, 50), cache_tag="other")
        kept = files(tmp_path)[:1]
        disk_ready = threading.Event()
        write = engine._files.write
        monkeypatch.setattr(engine._files, "write", lambda *given, wait: disk_ready.wait(20) and write(*given))
        Stepper(engine).alone(prompt(21), shared=True, cache_tag="chat")
        prefix_folder.forget(tmp_path, "chat")
        disk_ready.set()
    assert files(tmp_path) == kept
    with ScriptedEngine(small, cache_dir=tmp_path) as engine:
        cached(engine, prompt(22), cache_tag="chat")
    assert len(files(tmp_path)) == 2


def test_a_file_that_another_process_has_locked_is_a_miss_and_is_kept(small, tmp_path):
    with ScriptedEngine(small, cache_dir=tmp_path) as engine:
        cached(engine, prompt(20))
        engine.reset()
        with files(tmp_path)[0].open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            assert cached(engine, prompt(20)) == on_disk(tmp_path, small, 20) == 0
    assert on_disk(tmp_path, small, 20) == 39


def test_state_does_not_outlive_the_weight_files_that_made_it(small, tmp_path):
    model = shutil.copytree(small, tmp_path / "model")
    with ScriptedEngine(model, cache_dir=tmp_path / "cache") as engine:
        cached(engine, prompt(20))
    assert on_disk(tmp_path / "cache", model, 20) == 39
    os.utime(max(model.glob("*.safetensors")), (1, 1))
    assert on_disk(tmp_path / "cache", model, 20) == 0


def test_past_its_size_the_least_recently_used_files_go(small, tmp_path):
    with ScriptedEngine(small, cache_dir=tmp_path) as engine:
        cached(engine, prompt(20))
    (first,) = files(tmp_path)
    with ScriptedEngine(small, cache_dir=tmp_path, cache_size=first.stat().st_size * 5 // 2) as engine:
        cached(engine, prompt(21))
        for age, path in enumerate(files(tmp_path)):
            os.utime(path, (100 - age, 100 - age))
        cached(engine, prompt(22))
        assert len(files(tmp_path)) == 2 and first not in files(tmp_path)
        engine.reset()
        assert [cached(engine, prompt(name)) for name in (22, 21, 20)] == [39, 39, 0]


def test_short_prompts_cannot_evict_a_long_one_and_files_are_bounded(small, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_prefix_cache, "MAX_SHORT_FILES", 3)
    monkeypatch.setattr(disk_prefix_cache, "MAX_FILES", 5)
    with ScriptedEngine(small, cache_dir=tmp_path) as engine:
        cached(engine, prompt(20, 3000))
        (long,) = files(tmp_path)
        for name in range(21, 30):
            cached(engine, prompt(name))
        assert len(files(tmp_path)) == 4 and long.exists()
        for name in range(30, 36):
            cached(engine, prompt(name, 3000))
        assert len(files(tmp_path)) == 5


@pytest.mark.parametrize("count", [1, 12])
def test_a_request_lists_the_folder_only_if_another_process_has_changed_it(small, tmp_path, monkeypatch, count):
    with ScriptedEngine(small, cache_dir=tmp_path) as engine:
        for name in range(20, 20 + count):
            cached(engine, prompt(name))
        listers = []
        listing = prefix_folder.listing
        monkeypatch.setattr(
            prefix_folder, "listing", lambda *given: listers.append(threading.current_thread().name) or listing(*given)
        )
        cached(engine, prompt(50))
        assert "ds4mlx-engine" not in listers
        with ScriptedEngine(small, cache_dir=tmp_path) as other:
            cached(other, prompt(51))
        assert cached(engine, prompt(51)) == 39
