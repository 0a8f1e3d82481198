"""`ds4mlx generate --batch`, on a real engine."""

import hashlib
import json

import pytest

import ds4mlx
from ds4mlx.cli.batch_replies import ReplyFile, ReplyPrinter
from ds4mlx.cli.commands import generate_batch
from ds4mlx.files import exclusive
from ds4mlx.hub import ModelRef, remember_model
from tests.goldens import DATA

LINES = ['"one"', '{"id": "b", "prompt": "two", "max_tokens": 1}', '[{"role": "user", "content": "three"}]']


@pytest.fixture
def batch(run, small, tmp_path):
    def batch(lines, *flags, model=small, name="prompts.jsonl"):
        (prompts := tmp_path / name).write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        return run("generate", model, "--batch", prompts, "--seed", 1, "--max-tokens", 3, *flags)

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
    bad = [
        b"not JSON",
        b"7",
        b'{"prompt": "x", "top_pp": 1}',
        b'{"prompt": "x", "top_p": 9}',
        b'{"prompt": 1}',
        b"[" * 10**5,
    ]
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
    submit = generate_batch._submit
    monkeypatch.setattr(generate_batch, "_submit", lambda *call: asked.append(call[1].line) or submit(*call))
    assert "has 1 of the replies already" in batch(LINES, "--out", out).err
    assert asked == [2, 3]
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


def test_an_interruption_prints_the_replies_that_waited_for_an_earlier_line(batch, monkeypatch):
    add = ReplyPrinter.add

    def interrupted(self, record):
        add(self, record)
        raise KeyboardInterrupt

    monkeypatch.setattr(ReplyPrinter, "add", interrupted)
    result = batch(['{"prompt": [5], "max_tokens": 3000, "ignore_eos": true}', '"two"'])
    assert result.status == 130 and [reply["line"] for reply in records(result.out)] == [2]


def test_files_as_programs_export_them(batch):
    (reply,) = records(batch(['{"prompt": "one", "messages": null, "temperature": NaN, "max_tokens": 2.0}']).out)
    assert len(reply["token_ids"]) == 2
    assert "one JSON document" in batch(json.dumps(["one", "two"], indent=2).encode()).err
    assert "read as Windows-1252" in batch("Where is the café?".encode("cp1252"), name="prompts.txt").err


def test_a_file_that_is_no_batch_of_replies_is_left_alone(batch, tmp_path):
    (own := tmp_path / "own.json").write_text('{"line": 7, "of": "my poem"}')
    for out in tmp_path / "prompts.jsonl", tmp_path, own:
        assert "something other than a batch's replies" in batch(LINES, "--out", out).err
    assert (tmp_path / "prompts.jsonl").read_text() == "\n".join(LINES)
    assert "holds no prompts" in batch([" ", ""]).err


def test_a_grammar_that_fails_in_mid_reply_costs_only_its_line(batch, monkeypatch):
    monkeypatch.setattr("ds4mlx.grammar.schemas.check_pattern", lambda pattern: None)
    text = {"type": "string", "pattern": r"^(.{1,80}\n?){1,20}$"}  # it compiles, and then passes a limit of llguidance
    schema = {"type": "object", "properties": {"a": text}, "required": ["a"]}
    result = batch(
        [json.dumps({"prompt": "hi", "schema": schema, "max_tokens": 30}), *LINES], "--no-think", model="demo"
    )
    assert ["error" in record for record in records(result.out)] == [True, False, False, False]


def test_a_table_fills_a_template_and_its_columns_are_carried_through(batch, small):
    table = ["text,input_text,answer,think", "one,a,yes,off"]
    (reply,) = records(batch(table, "-p", "Is {text} good?", "--system", "Be brief.", name="a.csv").out)
    assert (reply["input_input_text"], reply["input_text"], reply["answer"]) == ("one", "a", "yes")
    with ds4mlx.load(small) as engine:
        alone = ds4mlx.generate(engine, "Is one good?", system="Be brief.", think=False, seed=1, max_tokens=3)
    assert (reply["text"], reply["token_ids"]) == (alone.text, alone.token_ids)


def test_openais_format_is_answered_under_its_schema(batch):
    answer = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": {"const": 7}}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "response_format": answer, "reasoning_effort": "none"}
    (reply,) = records(batch([json.dumps({"custom_id": "r1", "body": body | {"max_tokens": 30}})], model="demo").out)
    assert (reply["custom_id"], reply["parsed"]) == ("r1", 7)


def test_a_file_with_no_usable_line_loads_no_model(batch):
    result = batch(['{"question": "one"}'], model="no/such/folder")
    assert result.status == 1 and "Line 1: It needs either" in result.err


def test_the_file_keeps_its_mode_and_takes_one_run_at_a_time(batch, tmp_path):
    (out := tmp_path / "replies.jsonl").touch(mode=0o600)
    with exclusive(out):
        assert "Another batch is writing" in batch(LINES, "--out", out).err
    assert batch(LINES[:1], "--out", out).status == 0
    assert out.stat().st_mode & 0o777 == 0o600


def test_a_copy_of_the_model_continues_the_file_and_other_weights_do_not(batch, scratch_copy, tmp_path):
    out = tmp_path / "replies.jsonl"
    batch(LINES[:1], "--out", out)
    assert batch(LINES[:2], "--out", out, model=scratch_copy).status == 0
    kept = out.read_text()
    assert "other options" in batch(LINES, "--out", out, "--dtype", "float32").err
    shard = scratch_copy / "model-00005-of-00008.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    assert "by other weights" in batch(LINES, "--out", out, model=scratch_copy).err
    assert out.read_text() == kept


@pytest.mark.parametrize(("version", "model"), [(1, "demo"), (2, DATA / "formats" / "demo-1")])
def test_a_file_of_each_format_is_continued(run, tmp_path, version, model):
    stored = (DATA / "formats" / f"batch-{version}.jsonl").read_text()
    out = tmp_path / "replies.jsonl"
    out.write_text(stored + stored.splitlines(keepends=True)[0])  # as two runs at once could leave it
    flags = ["--max-tokens", 3, "--temperature", 1, "--seed", 1, "--effort", "low", "--stop", "END", "--no-draft"]
    prompts = DATA / "formats" / "batch-prompts.jsonl"
    for _ in range(2):
        assert run("generate", model, "--batch", prompts, "--out", out, "--system", "Be brief.", *flags).status == 0
    *old, new = records(out.read_text())
    assert old == records(stored) and (new["line"], new["format"], len(new["weights"])) == (3, 2, 16)


def test_the_default_model_does_not_continue_a_file_of_format_1_that_the_demo_began(run, small, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('"one"')
    digest = hashlib.sha256(b'{"model": null, "system": null, "tools": null}"one"').hexdigest()[:16]
    (out := tmp_path / "replies.jsonl").write_text(json.dumps({"line": 1, "digest": digest, "text": "A toy's."}) + "\n")
    assert "1 of the replies already" in run("generate", "--batch", prompts, "--out", out).err
    remember_model(ModelRef(small))
    assert "another model" in run("generate", "--batch", prompts, "--out", out).err


def test_a_file_of_a_later_format_is_left_alone(batch, tmp_path):
    (out := tmp_path / "replies.jsonl").write_text('{"line": 1, "digest": "", "format": 3}\n')
    assert "a later ds4mlx" in batch(LINES, "--out", out).err and '"format": 3' in out.read_text()
