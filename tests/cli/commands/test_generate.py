import io
import json
import os
import signal
import subprocess
import sys

import pytest

from ds4mlx.cli import main
from ds4mlx.cli.ui.plain import PlainReply
from tests.cli.scripted import command
from tests.support.pseudo_terminal import PseudoTerminal
from tests.support.scripted import calls, invoke, parameter
from tests.text.scripted import TOOLS


def test_only_the_answer_goes_to_standard_output(run, scripted):
    result = run("generate", "demo", "-p", 'say "**Yes** [bold] \\u001b[2J"')
    assert (result.status, result.out) == (0, "**Yes** [bold] ␛[2J\n")
    assert result.err.startswith("Let me see.\n\n") and "tok/s" in result.err and "\x1b" not in result.err
    assert run("generate", "demo", "-q", "-p", "hello").err == ""


def test_a_character_that_the_locale_lacks_is_escaped(run, scripted, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert run("generate", "demo", "-p", 'say "é"').status == 0 and written.getvalue() == b"\\xe9\n"


def test_json_is_exact(run, scripted):
    result = run("generate", "demo", "--json", "-p", 'say "a\\u001b\\r"')
    reply = json.loads(result.out)
    assert (reply["text"], reply["reasoning"], reply["finish_reason"]) == ("a\x1b\r", "Let me see.", "stop")
    assert reply["stats"]["generated_tokens"] == len(reply["token_ids"]) and result.err == ""
    assert reply["model"] == "scripted"


def test_where_a_prompt_comes_from(run, scripted, tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeff  file\r\n".encode())
    for flags, prompt in [
        ((), "piped"),
        (("-p", "typed"), "typed"),
        (("-f", tmp_path / "a.txt"), "  file"),
        (("-p", "typed", "-f", tmp_path / "a.txt", "-f", "-"), "File: a.txt\n```\n  file\n```\n\npiped\n\ntyped"),
    ]:
        run("generate", *flags, stdin="piped\n")
        assert scripted.requests[-1][0] == [{"role": "user", "content": prompt}]


@pytest.mark.parametrize(("flags", "is_left"), [((), True), (("-f", "-"), False)])
def test_piped_text_that_is_not_in_the_prompt_is_mentioned_and_left(scripted, monkeypatch, capsys, flags, is_left):
    reader, writer = os.pipe()
    os.write(writer, b"a diff")
    os.close(writer)
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert main(["generate", "demo", "-q", "-p", "Review this.", *flags]) == 0
        assert ("not in the prompt" in capsys.readouterr().err) == bool(pipe.read()) == is_left


def test_flags_reach_the_library_under_their_own_names(run, scripted, v41_tiny):
    loading = "--dtype float32 --kernels ops --no-exact --memory 96GB --context 32K --expert-slots 9"
    sampling = "--temp 0 --top-p .9 --top-k 5 --min-p .1 --seed 0 --stop a --stop b --effort 30 --no-draft"
    penalties = "--repetition-penalty 1.1 --presence-penalty .2 --frequency-penalty .3"
    run("generate", "--model", v41_tiny, "--system", "S", "-p", "P", *f"{loading} {sampling} {penalties}".split())
    assert scripted.source == str(v41_tiny)
    loaded = dict(dtype="float32", kernels="ops", exact=False, memory="96GB", context=32768, expert_slots=9)  # noqa: C408
    assert scripted.options.items() >= loaded.items() and "cache_dir" not in scripted.options
    ((messages, options),) = scripted.requests
    assert [message["content"] for message in messages] == ["S", "P"]
    assert options == {
        **{"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 0, "stop": ("a", "b"), "think": 30},
        **{"draft": False, "repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3},
    }


def test_a_tool_call_is_a_line_of_json(run, scripted, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    script = json.dumps(calls(invoke("read", parameter("path", "a.txt"))))
    call = json.loads(run("generate", "--tools", tmp_path / "tools.json", "-p", f"say {script}").out)
    assert (call["name"], json.loads(call["arguments"])) == ("read", {"path": "a.txt"})


def test_a_schema_a_budget_and_log_probabilities(run, small, tmp_path):
    (tmp_path / "schema.json").write_text('\ufeff{"const": "é"}\r\n')
    flags = "--schema", tmp_path / "schema.json", "--think-budget", 0, "--logprobs", 2, "--json", "--seed", 0
    reply = json.loads(run("generate", small, "-p", "Hi", *flags).out)
    assert (reply["parsed"], reply["reasoning"], reply["logprobs"][0]["token"]) == ("é", "", "</think>")
    assert [entry["id"] for entry in reply["logprobs"]] == reply["token_ids"]
    assert bytes(byte for entry in reply["logprobs"][1:-1] for byte in entry["bytes"]).decode().strip() == reply["text"]
    assert all(len(entry["top"]) == 2 for entry in reply["logprobs"])


@pytest.mark.parametrize("flags", [["--max-tokens", 3], ["--max-tokens", 3, "--json"], ["--stop", "2"]])
def test_an_answer_to_a_schema_that_is_cut_short_is_an_error(run, scripted, tmp_path, flags):
    (tmp_path / "schema.json").write_text('{"type": "array"}')
    line = "generate", "--schema", tmp_path / "schema.json", "--no-think", "-p", 'say "[1, 2, 3]"'
    result = run(*line, *flags)
    assert result.status == 1 and "not a whole value" in result.err and run(*line).status == 0


@pytest.mark.parametrize("name", ["./my modl", "models/my modl"])
def test_a_mistyped_folder_is_not_taken_for_the_prompt(run, scripted, name):
    assert "my modl" in run("generate", name, stdin="piped").err and not scripted.requests


def test_a_cut_reply_says_why(run, scripted):
    assert "max-tokens limit of 30" in run("generate", "-q", "-p", "ramble", "--max-tokens", 30).err
    assert "context of 300 tokens is full" in run("generate", "-q", "-p", "ramble", "--context", 300).err


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ((), "The prompt is empty"),
        (("-f", "/no/such/file"), "No such file"),
        (("-p", "a", "--tools", __file__), "is not JSON"),
        (("-p", "a", "--schema", __file__), "should hold a JSON schema"),
        (("-p", "a", "--logprobs", "1"), "goes with --json"),
        (("demo", "a", "-p", "b"), "two prompts"),
        (("-p", "a", "one", "--model", "other"), "Two models"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(run, scripted, flags, complaint):
    result = run("generate", *flags)
    assert (result.status, result.out) == (1, "") and not hasattr(scripted, "source")
    assert result.err.startswith("ds4mlx: error: ") and complaint in result.err


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGPIPE, signal.SIGINT])
def test_a_closed_pipe_and_ctrl_c_are_quiet(v41_tiny, ending):
    line = command(v41_tiny, "generate", "demo", "-p", "ramble", "--no-think")
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ramble 0\n"
        process.stdout.close() if ending == signal.SIGPIPE else process.send_signal(ending)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + ending)


def test_a_terminal_shows_the_prefill_and_then_takes_the_bar_away(v41_tiny):
    with PseudoTerminal(command(v41_tiny, "generate", "-p", "stall")) as window:
        window.wait_for("Reading ━━━━━━━━━")
        window.type("\x03")
        assert window.exit_status() == 130 and "Reading" not in window.text()


@pytest.mark.parametrize(
    ("line", "model", "prompt"),
    [
        (["Why is the sky blue?"], "demo", "Why is the sky blue?"),
        (["What is 1/2 of it"], "demo", "What is 1/2 of it"),
        (["天空为什么是蓝的\uff1f"], "demo", "天空为什么是蓝的\uff1f"),
        (["Hello"], "demo", "Hello"),
        (["my model", "--no-think", "Hello"], "my model", "Hello"),
        (["--model", "my model", "a/b"], "my model", "a/b"),
        (["my model"], "my model", "piped"),
    ],
)
def test_a_bare_argument_is_the_prompt_unless_it_may_be_a_model(
    run, scripted, tmp_path, monkeypatch, line, model, prompt
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model").symlink_to(scripted.folder)
    assert run("generate", *line, stdin="piped").status == 0
    assert (scripted.source, scripted.requests[0][0]) == (model, [{"role": "user", "content": prompt}])


@pytest.mark.slow
def test_under_mlx_launch_the_answer_comes_after_the_reasonings_end(tmp_path):
    script = tmp_path / "reply.py"
    script.write_text(
        f"from {PlainReply.__module__} import *\n"
        "with PlainReply(relayed=True) as view:\n"
        "    for event in Reasoning('Hm.'), Text('Yes'), Text(', it is.'): view.show(event)\n"
    )
    launcher = [sys.executable, "-c", "from mlx._distributed_utils.launch import main; main()"]
    with PseudoTerminal([*launcher, "-n", "1", "--backend", "ring", "--", sys.executable, str(script)]) as window:
        window.wait_for("it is.")
        window.wait_for("Hm.")
        assert "Hm.\n\nYes, it is." in window.text()
