"""Which model a chat opens."""

import json
import shutil

import pytest

from ds4mlx.folders import cache_folder, data_folder
from ds4mlx.preferences import recall, remember


@pytest.mark.parametrize("line", [["chat"], ["generate", "-q", "--json", "-p", "a"]], ids=["chat", "generate"])
def test_the_last_real_model_comes_before_the_demo_which_is_always_announced(
    run, scripted, v41_tiny, monkeypatch, line
):
    assert "a toy" in run(*line).err and scripted.source == "demo"
    monkeypatch.chdir(v41_tiny.parent)
    run(*line, v41_tiny.name)
    monkeypatch.chdir("/")
    run("chat", "demo")
    assert "a toy" not in run(*line).err and scripted.source == str(v41_tiny)


def test_a_resumed_chats_model_that_has_vanished_is_explained(run, v4_tiny, tmp_path, scripted):
    run("chat", shutil.copytree(v4_tiny, tmp_path / "model"), stdin="a")
    shutil.rmtree(tmp_path / "model")
    result = run("chat", "--resume")
    assert result.status == 1 and f"so {tmp_path / 'model'} was chosen" in result.err


def test_only_a_chat_that_saves_has_a_disk_cache_and_a_memory(run, scripted, v41_tiny):
    assert "--no-save" in run("chat", v41_tiny, "--no-save", stdin="/save name").err
    assert scripted.options["cache_dir"] is None
    run("chat")
    assert scripted.source == "demo" and scripted.options["cache_dir"].parent == cache_folder()


@pytest.mark.slow
def test_a_streamed_chat_that_does_not_save_writes_no_file(run, v41_tiny, home):
    line = "chat", v41_tiny, "--expert-slots", 8, "--max-tokens", 2
    assert run(*line, "--no-save", stdin="Hi\n").status == 0
    assert not [path for path in home.rglob("*") if path.is_file()]
    assert run(*line, stdin="Hi\n").status == 0
    assert list((cache_folder() / "experts").iterdir())


@pytest.mark.parametrize("damage", ["", "{", "[1]"])
def test_damaged_preferences_are_named_and_ignored(run, scripted, v41_tiny, damage):
    data_folder().mkdir(parents=True)
    (data_folder() / "preferences.json").write_text(damage)
    result = run("chat", v41_tiny)
    assert result.status == 0 and "preferences.json cannot be read" in result.err
    assert "preferences.json" not in run("chat").err


@pytest.mark.parametrize("model", ["demo", {"source": "demo"}, {"source": "demo", "revision": 3}])
def test_a_hand_written_last_model_is_understood(run, scripted, model):
    data_folder().mkdir(parents=True)
    (data_folder() / "preferences.json").write_text(json.dumps({"model": model}))
    result = run("chat")
    assert (result.status, scripted.source) == (0, "demo") and "preferences.json" not in result.err


@pytest.mark.parametrize("name", ["model", "download_dirs", "models"])
@pytest.mark.parametrize("value", [3, "", [3], {"source": []}])
def test_a_preference_of_the_wrong_shape_is_named_and_ignored(name, value, caplog):
    remember(name, value)
    assert recall(name) is None and f"'{name}' cannot be understood" in caplog.text


def test_a_resumed_chat_is_loaded_as_it_was(run, scripted, v41_tiny):
    run("chat", "--context", "0.5m", "--dtype", "float32", "--hide-reasoning", stdin="a")
    assert "Let me see" not in run("chat", "--resume", stdin="b").err
    assert (scripted.options["context"], scripted.options["dtype"]) == (524_288, "float32")
    run("chat", "--resume", "--context", 900, stdin="c")
    run("chat", "demo", "--resume")
    assert (scripted.options["context"], scripted.options["dtype"]) == (900, "float32")
    for line in ("chat",), ("chat", v41_tiny, "--resume"):
        run(*line)
        assert "context" not in scripted.options


@pytest.mark.parametrize("size", ["0", "0GB"])
def test_a_cache_size_of_zero_keeps_no_prompts(run, size):
    assert run("chat", "--cache-size", size, "--max-tokens", 1, stdin="Hi").status == 0
    assert not (cache_folder() / "prefixes").exists()
