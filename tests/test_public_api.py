"""What version 0.1.0 offered. A program written against it must keep working, so these tables may only grow.

Nothing here imports a module that the docs do not name.
"""

import dataclasses
import http.client
import inspect
import json
import re
import subprocess
import sys
import typing
from pathlib import Path

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.cli import main

ERRORS = {
    "Error": [],
    "InputError": ["Error"],
    "ContextError": ["InputError"],
    "CheckpointError": ["Error"],
    "DownloadError": ["Error"],
    "ResourceError": ["Error"],
    "KernelError": ["Error"],
    "SessionFileError": ["Error"],
    "RankError": ["Error"],
}

GENERATE_OPTIONS = """max_tokens=None, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, seed=None,
    repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0, stop=(), think=True, tools=None,
    draft='auto'"""

SIGNATURES = {
    "load": """source=None, *, revision=None, dtype='bfloat16', kernels='auto', exact=True, memory=None, context=None,
        expert_slots=None, group=None, cache_dir=None, cache_size=10_000_000_000, page_cache=True,
        remember_experts=True, download_dir=None, progress=None""",
    "convert": """source, out, recipe='native', *, fit=None, engram_bits=8, calibration_text=None, memory=None,
        expert_slots=None, dry_run=False, revision=None, download_dir=None, progress=None""",
    "generate": "engine, prompt",
    "stream_generate": "engine, prompt",
    "Engine.session": "self, *, shared=True",
    "Engine.restore": "self, path, *, shared=True",
    "Engine.close": "self",
    "Session.generate": "self, prompt",
    "Session.stream_generate": f"self, prompt, *, {GENERATE_OPTIONS}",
    "Session.logits": "self, ids",
    "Session.prefill": "self, ids",
    "Session.rewind": "self, length",
    "Session.fork": "self",
    "Session.save": "self, path",
    "Reply": "text, reasoning, tool_calls, finish_reason, token_ids, stats",
    "Stats": """prompt_tokens=0, cached_tokens=0, generated_tokens=0, steps=0, drafted=0, accepted=0,
        prefill_seconds=0.0, decode_seconds=0.0, peak_memory=0, expert_hits=0, expert_misses=0, bytes_read=0""",
    "Progress": "done, total",
    "Reasoning": "text",
    "Text": "text",
    "ToolCall": "id, name, arguments",
    "Done": "reply",
}

MEMORY_FLAGS = "--model --memory --context --expert-slots"
HUB_FLAGS = "--revision --download-dir -y --yes"
MODEL_FLAGS = f"""{MEMORY_FLAGS} {HUB_FLAGS} --page-cache --no-page-cache --dtype --kernels --exact --no-exact
    --cache-dir --cache-size bfloat16 float32 auto metal ops"""
SAMPLING_FLAGS = """--max-tokens --temperature --top-p --top-k --min-p --seed --repetition-penalty --presence-penalty
    --frequency-penalty --stop --think --no-think --effort --draft --no-draft"""
FLAGS = {  # with their choices
    "chat": f"{MODEL_FLAGS} {SAMPLING_FLAGS} -r --resume --no-save --system --hide-reasoning",
    "generate": f"{MODEL_FLAGS} {SAMPLING_FLAGS} -p --prompt -f --prompt-file --system --tools --json -q --quiet",
    "serve": f"{MODEL_FLAGS} {SAMPLING_FLAGS} --host --port --api-key --api-key-file --allow-host --no-disk-cache",
    "plan": f"{MEMORY_FLAGS} --mac --ranks --revision --download-dir --json",
    "convert": f"""{HUB_FLAGS} --recipe native q8 q3 q2 --fit --engram-bits 8 6 4 --calibrate --memory --expert-slots
        --dry-run --json""",
    "eval": f"{MODEL_FLAGS} --text --against --max-tokens --json",
    "bench": f"{MODEL_FLAGS} --contexts --tokens --text --json",
    "doctor": "--sizes v4.1 v4 demo --json",
}

STATS = """prompt_tokens cached_tokens generated_tokens steps drafted accepted prefill_seconds decode_seconds
    peak_memory expert_hits expert_misses bytes_read tokens_per_second prefill_tokens_per_second"""
MACHINE = "ds4mlx mlx python system chip memory"
CONVERSION = "out recipe sizes errors shards shards_to_write needed_bytes free_bytes"
REPORTS = {  # a command line, and the fields of its report by the object that holds them
    "generate -p hi --max-tokens 2": {"": "text reasoning tool_calls finish_reason token_ids stats", "stats": STATS},
    "plan demo": {
        "": "model mode drafter expert_slots ranks context budget total memory on_disk disk projected_ceiling advice",
        "memory": "dense experts drafter cache prefixes scratch runtime",
        "on_disk": "engram experts",
        "projected_ceiling": "chip bandwidth ssd hit_rate bytes_per_token tokens_per_second",
    },
    "convert demo out --recipe q2 --dry-run": {
        "": CONVERSION,
        "recipe": "name expert_bits engram_bits",
        "sizes": "dense experts drafter engram",
    },
    "eval --text text.txt --against demo": {
        "": "tokens context perplexity perplexity_error against",
        "against": "perplexity kl kl_p99 top_token_agreement",
    },
    "bench demo --contexts 12 --tokens 2": {
        "": f"{MACHINE} model ranks bytes_per_token bandwidth bandwidth_is results",
        "results": "context prefill decode ceiling_share hit_rate peak_memory drafted drafts_kept drafted_step_cost",
    },
}
DOCTOR_REPORT = {
    "": f"{MACHINE} healthy kernels",
    "kernels": "kernel fault independent seconds twin_seconds tuned_seconds",
}

MESSAGES = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
ROUTES = {  # the body of a POST, or None for a GET; and fields of the answer
    "/health": (None, "status"),
    "/v1/models": (None, "object data"),
    "/v1/models/any/name": (None, "id object created owned_by type display_name context_length"),
    "/v1/chat/completions": (MESSAGES, "id object model choices usage"),
    "/v1/completions": ({"prompt": "hi", "max_tokens": 1}, "id object model choices usage"),
    "/v1/responses": ({"model": "any", "input": "hi", "max_output_tokens": 1}, "id object model status output usage"),
    "/v1/messages": (MESSAGES, "id type role model content stop_reason usage"),
    "/v1/messages/count_tokens": (MESSAGES, "input_tokens"),
}


@pytest.fixture(scope="module")
def engine():
    with ds4mlx.load(kernels="ops") as engine:
        yield engine


def missing_attributes(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


def missing_fields(report, fields):
    missing = []
    for holder, names in fields.items():
        found = report[holder] if holder else report
        found = found[0] if isinstance(found, list) else found
        missing += [f"{holder}.{name}" for name in names.split() if name not in found]
    return missing


def test_exports():
    names = {*ERRORS, "Event", *(name.partition(".")[0] for name in SIGNATURES)}
    assert names <= set(ds4mlx.__all__)
    assert not missing_attributes(ds4mlx, " ".join([*ds4mlx.__all__, "__version__"]))
    events = ds4mlx.Progress, ds4mlx.Reasoning, ds4mlx.Text, ds4mlx.ToolCall, ds4mlx.Done
    assert set(events) <= set(typing.get_args(ds4mlx.Event))


def test_errors_keep_their_bases():
    assert issubclass(ds4mlx.Error, Exception)
    assert issubclass(ds4mlx.InputError, ValueError)
    for name, bases in ERRORS.items():
        assert all(issubclass(getattr(ds4mlx, name), getattr(ds4mlx, base)) for base in bases), name


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_keep_their_names_order_and_defaults(name):
    function = ds4mlx
    for part in name.split("."):
        function = getattr(function, part)
    today = inspect.signature(function).parameters
    released = inspect.signature(eval(f"lambda {' '.join(SIGNATURES[name].split())}: None")).parameters
    for position, old in enumerate(released.values()):
        new = today[old.name]
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD), old.name
        assert old.default is old.empty or new.default == old.default, old.name
        assert old.kind is old.KEYWORD_ONLY or list(today).index(old.name) == position, old.name
    for added in (parameter for parameter in today.values() if parameter.name not in released):
        assert added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD), added.name


def test_every_way_to_generate_takes_every_option(engine):
    options = eval(f"dict({GENERATE_OPTIONS})") | {"max_tokens": 2, "seed": 0}
    *_, done = ds4mlx.stream_generate(engine, "hi", **options)
    assert isinstance(done, ds4mlx.Done)
    assert ds4mlx.generate(engine, "hi", **options) == done.reply
    assert engine.session().generate("hi", **options) == done.reply


def test_attributes_of_engines_sessions_and_replies(engine):
    session = engine.session()
    reply = session.generate("hi", max_tokens=1)
    assert isinstance(engine, ds4mlx.Engine)
    assert isinstance(session, ds4mlx.Session)
    assert not missing_attributes(engine, "name context plan __enter__ __exit__")
    assert not missing_attributes(engine.plan, "mode drafter context slots items total budget")
    assert not missing_attributes(session, "tokens messages notes stats nbytes")
    assert not missing_attributes(reply.stats, f"{STATS} hit_rate")
    assert str(reply) == reply.text
    assert all(map(dataclasses.is_dataclass, (ds4mlx.Reply, ds4mlx.Stats, ds4mlx.ToolCall)))


def test_attributes_of_a_conversion(v41_tiny, tmp_path):
    conversion = ds4mlx.convert(v41_tiny, tmp_path / "out", dry_run=True)
    assert not missing_attributes(conversion, CONVERSION)
    assert not missing_attributes(conversion.recipe, "name expert_bits engram_bits")


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"[\w.-]+", capsys.readouterr().out))


def test_the_version_flag(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"ds4mlx {ds4mlx.__version__}\n"


@pytest.mark.parametrize("line", REPORTS)
def test_reports_keep_their_fields(line, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("A few words to score.")
    assert main([*line.split(), "--json"]) == 0
    assert not missing_fields(json.loads(capsys.readouterr().out), REPORTS[line])


def test_the_doctors_report_keeps_its_fields(capsys, monkeypatch):
    """On a GPU that runs only the doctor's trial kernel, each of the others is reported at once."""

    def metal_kernel(name, *_, **__):
        if name != "probe":
            raise RuntimeError("does not compile")
        return lambda **_: [mx.ones(1)]

    monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
    main(["doctor", "--sizes", "demo", "--json"])
    assert not missing_fields(json.loads(capsys.readouterr().out), DOCTOR_REPORT)


def test_routes():
    command = [sys.executable, "-m", "ds4mlx", "serve", "--port", "0", "--no-disk-cache"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://(127\.0\.0\.1:\d+)", line) for line in server.stderr)
            address = next(filter(None, addresses))[1]
            for route, (body, fields) in ROUTES.items():
                connection = http.client.HTTPConnection(address, timeout=120)
                connection.request("POST" if body else "GET", route, body and json.dumps(body))
                response = connection.getresponse()
                assert response.status == 200, route
                assert not missing_fields(json.load(response), {"": fields}), route
                connection.close()
        finally:
            server.kill()


def test_what_converted_folders_import(v41_tiny):
    from ds4mlx.tools import mlx_lm as adapter

    class ModelArgs(adapter.ModelArgs):
        model_file = str(v41_tiny / "ds4mlx_model.py")

    options = {"dtype": "float32", "kernels": "ops", "exact": True, "memory": None, "context": 64, "expert_slots": None}
    model = adapter.Model(ModelArgs.from_dict({f"ds4mlx_{name}": value for name, value in options.items()}))
    with model.engine as engine:
        assert engine.context == 64
        assert model.sanitize({"embed.weight": mx.zeros(1)}) == {}
        assert model(mx.array([[1, 2]]), cache=model.make_cache()).shape[:2] == (1, 2)
