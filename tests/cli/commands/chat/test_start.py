"""Which model a chat opens."""

import shutil

import pytest

from ds4mlx.folders import cache_folder, data_folder


def test_the_last_model_is_remembered_from_any_folder_until_the_demo_is_named(run, scripted, v41_tiny, monkeypatch):
    assert "a toy" in run("chat").err and scripted.source is None
    monkeypatch.chdir(v41_tiny.parent)
    run("chat", v41_tiny.name)
    monkeypatch.chdir("/")
    assert "a toy" not in run("chat").err and scripted.source == str(v41_tiny)
    for line in ("generate", "-p", "a"), ("chat", "demo"), ("chat",):
        run(*line)
        assert scripted.source is None


def test_only_a_chat_that_saves_has_a_disk_cache_and_a_memory(run, scripted, v41_tiny):
    assert "--no-save" in run("chat", v41_tiny, "--no-save", stdin="/save name").err
    assert scripted.options["cache_dir"] is None
    run("chat")
    assert scripted.source is None and scripted.options["cache_dir"].parent == cache_folder()


def test_a_streamed_chat_that_does_not_save_writes_no_file(run, v41_tiny, home):
    line = "chat", v41_tiny, "--expert-slots", 8, "--max-tokens", 2
    assert run(*line, "--no-save", stdin="Hi\n").status == 0
    assert not [path for path in home.rglob("*") if path.is_file()]
    assert run(*line, stdin="Hi\n").status == 0
    assert list((cache_folder() / "experts").iterdir())


def test_a_model_that_has_vanished_is_explained(run, v4_tiny, tmp_path, monkeypatch, scripted):
    run("chat", shutil.copytree(v4_tiny, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    monkeypatch.delattr("ds4mlx.load")  # the real one takes its place
    result = run("chat")
    assert result.status == 1
    assert f"used last, {tmp_path / 'model'}, cannot be opened" in result.err and "ds4mlx chat demo" in result.err


@pytest.mark.parametrize("damage", ["", "{", "[1]"])
def test_damaged_preferences_are_named_and_ignored(run, scripted, damage):
    data_folder().mkdir(parents=True)
    (data_folder() / "preferences.json").write_text(damage)
    result = run("chat")
    assert result.status == 0 and "preferences.json cannot be read" in result.err
    assert "preferences.json" not in run("chat").err
