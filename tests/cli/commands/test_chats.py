"""`ds4mlx chats`, `--resume NAME` and `generate --continue`, and what leaves the disk with a message."""

import json
import shutil

import pytest
from prompt_toolkit.history import FileHistory

from ds4mlx import chats
from ds4mlx.engine.store import prefix_folder
from ds4mlx.errors import SessionFileError
from tests.conftest import DATA


@pytest.fixture
def saved(run, scripted):
    run("chat", "--temp", 0.5, stdin='say "See a\\ndoctor."\n/save health')
    run("chat", stdin="Hello\n/save greeting")


def contents(name):
    return [message["content"] for message in chats.find(name).messages]


def test_chats_are_listed_and_searched_by_their_answers(run, saved):
    listed = json.loads(run("chats", "--json").out)
    assert [(chat["number"], chat["name"], chat["turns"]) for chat in listed] == [(1, "greeting", 1), (2, "health", 1)]
    (found,) = json.loads(run("chats", "search", "A", "DOCTOR", "--json").out)
    assert (found["number"], found["passage"]) == (2, "See a doctor.")
    assert "health" in run("chat", stdin="/sessions doctor.").err and "No saved chat" in run("chats", "search", "(").out


def test_a_chat_is_exported_to_standard_output_or_a_new_file(run, saved, tmp_path):
    assert run("chats", "export", "health").out.endswith("See a\ndoctor.\n")
    assert run("chats", "export", 2, tmp_path / "a.json").status == 0
    assert json.loads((tmp_path / "a.json").read_text()) == json.loads(run("chats", "export", 2, "--json").out)
    assert "File exists" in run("chats", "export", 1, tmp_path / "a.json").err


@pytest.mark.parametrize(("other", "complaint"), [("1", "by its name"), ("gone", "no saved chat"), ("../a", "slash")])
def test_one_wrong_name_deletes_nothing(run, saved, other, complaint):
    assert complaint in run("chats", "rm", "health", other).err and len(chats.paths()) == 2


def test_a_damaged_chat_can_be_deleted(run, saved):
    chats.path_of("health").write_text("?")
    assert run("chats", "rm", "health").status == 0 and chats.paths() == [chats.path_of("greeting")]


def test_a_chat_is_resumed_by_name_or_number_and_a_model_may_still_follow_the_flag(run, saved, scripted, v41_tiny):
    for key in "health", "1", v41_tiny:
        assert run("chat", "--resume", key, stdin="more").status == 0
    assert contents("health")[2::2] == ["more"] * 3 and scripted.source == str(v41_tiny)
    assert "no saved chat helth" in run("chat", "--resume", "helth").err


def test_generate_continues_a_chat_with_its_settings(run, saved, scripted):
    assert run("generate", "--resume", "health", "-p", "Which?").out.startswith("messages=3")
    assert run("generate", "-c", "-p", "Why?", "--top-k", 2).out.startswith("messages=5")
    assert scripted.requests[-1][1] == {"temperature": 0.5, "top_k": 2} and len(contents("health")) == 6
    assert run("generate", "-c", "-p", "1 " * 99, "--context", 50).status == 1 and len(contents("health")) == 6


def test_generate_begins_a_chat_if_there_is_none(run, scripted):
    assert [run("generate", "-c", "-p", "a").out[:10] for _ in range(2)] == ["messages=1", "messages=3"]


@pytest.mark.parametrize("removal", ["/undo", "rm"])
def test_the_untagged_prompts_of_an_earlier_release_go_with_its_chat(run, scripted, removal):
    chats.folder().mkdir(parents=True)
    shutil.copy(DATA / "formats" / "session-2.safetensors", chats.path_of("old"))
    (folder := prefix_folder.default_folder()).mkdir(parents=True)
    kept = {"mine.safetensors", prefix_folder.new_name(prefix_folder.tagged_prefix("a" * 32, None, "another chat"))}
    for name in *kept, f"{'a' * 32}-{'b' * 12}.prefix.safetensors":
        (folder / name).touch()
    result = run("chats", "rm", "old") if removal == "rm" else run("chat", "demo", "--resume", stdin=removal)
    assert result.status == 0 and {path.name for path in folder.glob("*.safetensors")} == kept


def test_the_history_loses_a_replaced_message_and_one_with_a_dragged_path(run, scripted):
    refused = "1 " * 999
    chats.folder().mkdir(parents=True)
    history = FileHistory(chats.history_path())
    for line in refused, r"Is the key in /Users/me/My\ keys.txt safe?", "Is the sky blue in 1/2 of it?":
        history.store_string(line)
    run("chat", "--context", 500, stdin=f"{refused}\nIs the key in My keys.txt safe?\n/undo")
    assert list(history.load_history_strings()) == ["Is the sky blue in 1/2 of it?"]


@pytest.mark.slow
@pytest.mark.parametrize("removal", ["/undo", "/edit Thanks", "rm"])
def test_a_message_that_is_taken_back_or_deleted_leaves_the_disk(run, home, removal):
    import ds4mlx

    secret = "My password is hunter2-XYZZY. " * 12  # long enough for the prefix cache on disk

    def holders():
        found = {path.parent.name for path in home.rglob("*") if path.is_file() and b"XYZZY" in path.read_bytes()}
        with ds4mlx.load() as engine:
            for path in prefix_folder.default_folder().glob("*.safetensors"):
                try:
                    text = engine.tokenizer.decode(engine.restore(path).tokens)
                except SessionFileError:
                    continue
                found |= {"prefixes"} if "XYZZY" in text else set()
        return found

    run("chat", "demo", "--max-tokens", 2, stdin=f"Hello\n{secret}\n/save mine")
    history = FileHistory(chats.history_path())
    for line in "unrelated", f"/some/file.png {secret}", "/stats":
        history.store_string(line)
    assert holders() == {"chats", "prefixes", "ds4mlx"}
    result = run("chats", "rm", "mine") if removal == "rm" else run("chat", "--resume", stdin=removal)
    assert result.status == 0 and not holders()
    assert list(history.load_history_strings()) == ["/stats", "unrelated"]
