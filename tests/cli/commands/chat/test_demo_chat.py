"""The chat on the real engine: what it keeps, and what it must not lose."""

import json

import pytest


@pytest.fixture
def exported(run, tmp_path):
    def chat(*lines, flags=()):
        out = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        result = run("chat", "demo", "--temp", "0", *flags, stdin="\n".join([*lines, f"/export {out}", ""]))
        saved = json.loads(out.read_text())
        return [
            m["content"] for m in (saved["messages"] if isinstance(saved, dict) else saved)
        ], result.out + result.err

    return chat


def test_a_resumed_chat_is_not_prefilled_again(exported):
    first, _ = exported("What is ds4mlx?", flags=["--no-think"])
    second, shown = exported("What is DSpark?", "/stats", flags=["--resume"])
    assert second[:2] == first and len(second) == 4 and " 0 cached" not in shown and "cached" in shown


def test_editing_a_message_that_did_not_fit_keeps_the_turn_before_it(exported):
    messages, shown = exported("What is ds4mlx?", "1 " * 300, "/edit What is DSpark?", flags=["--context", "256"])
    assert messages[::2] == ["What is ds4mlx?", "What is DSpark?"] and "was not sent" in shown


def test_a_retry_with_no_answer_keeps_the_earlier_one(exported):
    messages, shown = exported("What is ds4mlx?", "/set max-tokens 3", "/retry")
    assert "DeepSeek" in messages[1] and "the earlier one stays" in shown


def test_files_that_fit_only_apart_are_refused(exported, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("1 " * 70)
    _, shown = exported("Hello", f"/read {tmp_path}/a {tmp_path}/b", flags=["--context", "300", "--max-tokens", "9"])
    assert "b is too large" in shown
