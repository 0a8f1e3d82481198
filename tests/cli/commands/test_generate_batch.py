"""`ds4mlx generate --batch`, on a real engine."""

import json

import pytest

import ds4mlx
from ds4mlx.cli.batch_files import ReplyFile
from ds4mlx.cli.commands import generate_batch

LINES = ['"one"', '{"id": "b", "prompt": "two", "max_tokens": 1}', '[{"role": "user", "content": "three"}]']


@pytest.fixture
def batch(run, small, tmp_path):
    def batch(lines, *flags):
        (prompts := tmp_path / "prompts.jsonl").write_bytes(
            lines if isinstance(lines, bytes) else "\n".join(lines).encode()
        )
        return run("generate", small, "--batch", prompts, "--seed", 1, "--max-tokens", 3, *flags)

    return batch


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_replies_come_in_order_and_are_those_of_generate(batch, small):
    result = batch(b"\xef\xbb\xbf" + "\r\n\r\n".join(LINES).encode())
    replies = records(result.out)
    assert [(reply["line"], reply.get("id")) for reply in replies] == [(1, None), (3, "b"), (5, None)]
    with ds4mlx.load(small) as engine:
        for reply, prompt, length in zip(replies, ["one", "two", "three"], [3, 1, 3], strict=True):
            assert reply["token_ids"] == ds4mlx.generate(engine, prompt, seed=1, max_tokens=length).token_ids


def test_a_bad_line_is_named_and_costs_no_other(batch):
    bad = [b"not JSON", b"7", b'{"prompt": "x", "heat": 1}', b'{"prompt": "x", "top_p": 9}', b'"\xff"', b"[" * 10**5]
    bad += [b'["a", "b"]', *(b'{"prompt": "x", "temperature": %s}' % (b"9" * digits) for digits in (400, 5000))]
    result = batch(b"\n".join([b'"one"', *bad, b'"two"']))
    assert ["error" in reply for reply in records(result.out)] == [False, *[True] * len(bad), False]
    assert result.status == 1 and all(f"line {number}:" in result.err for number in range(2, 2 + len(bad)))


def test_the_same_command_goes_on_where_it_stopped(batch, tmp_path, monkeypatch):
    out = tmp_path / "replies.jsonl"
    assert batch(LINES, "--out", out).status == 0
    whole = out.read_text()
    out.write_text(whole[: whole.index("\n") + 20])
    asked = []
    calls = generate_batch._calls
    monkeypatch.setattr(generate_batch, "_calls", lambda lines, *rest: asked.extend(lines) or calls(lines, *rest))
    assert "has 1 of the replies already" in batch(LINES, "--out", out).err
    assert [line.number for line in asked] == [2, 3]
    assert [reply["token_ids"] for reply in records(out.read_text())] == [r["token_ids"] for r in records(whole)]

    kept = out.read_text()
    assert "other prompts" in batch(['"another"', *LINES[1:]], "--out", out).err
    assert out.read_text() == kept


def test_replies_are_saved_as_they_end_and_lines_may_move(batch, tmp_path, monkeypatch):
    out = tmp_path / "replies.jsonl"
    lines = ["not JSON", '{"prompt": [5], "max_tokens": 3000, "logit_bias": {"30": 100}}', *LINES]
    add = ReplyFile.add

    def interrupted(self, record):
        add(self, record)
        if len(self.records) == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ReplyFile, "add", interrupted)
        assert batch(lines, "--out", out).status == 130
    assert [reply["line"] for reply in records(out.read_text())] == [1, 3, 4, 5]
    assert "has 3 of the replies already" in batch(LINES, "--out", out).err
    assert [reply["line"] for reply in records(out.read_text())] == [1, 2, 3]


def test_files_as_programs_export_them(batch):
    (reply,) = records(batch(['{"prompt": "one", "messages": null, "temperature": null, "max_tokens": 2.0}']).out)
    assert len(reply["token_ids"]) == 2
    assert "not UTF-8" in batch("\n".join(LINES).encode("utf-16")).err
    assert "one JSON document" in batch(json.dumps(["one", "two"], indent=2).encode()).err


def test_a_file_that_is_no_batch_of_replies_is_left_alone(batch, tmp_path):
    for out in tmp_path / "prompts.jsonl", tmp_path:
        assert "something other than a batch's replies" in batch(LINES, "--out", out).err
    assert (tmp_path / "prompts.jsonl").read_text() == "\n".join(LINES)
    assert "holds no prompts" in batch([" ", ""]).err
