"""`ds4mlx launch`, with small programs in the agents' places. scripts/try_agents.py runs the real ones."""

import json
import os
import subprocess
import sys
import time
import tomllib

import pytest

from ds4mlx import hub
from ds4mlx.processes import Registration, running_servers

URL = "http://127.0.0.1:9"
AGENT = f"""#!{sys.executable}
import json, os, sys
with open(os.environ["SEEN"], "w") as seen:
    json.dump({{"arguments": sys.argv[1:], "environment": dict(os.environ)}}, seen)
if "wait" in sys.argv:
    print("ready", flush=True)
    sys.stdin.read()
sys.exit(7)
"""


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """Installs the agents. Returns a function that tells what the last one was started with."""
    for name in "claude", "codex", "opencode":
        (tmp_path / name).write_text(AGENT)
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    return lambda: json.loads((tmp_path / "seen").read_text()).values()


@pytest.fixture
def server(home):
    model = hub.find(hub.ModelRef())
    with Registration() as record:
        record.update(url=URL, api_key="sesame", secret="sesame", model="DeepSeek V4.1", context=65536)
        record.update(folder=str(model.folder.resolve()), fingerprint=model.fingerprint())
        yield record


def test_claude_code_gets_the_running_servers_address_and_context(run, seen, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    assert run("launch", "claude", "--", "-p", "--print", "--").status == 7
    (flag, settings, *rest), environment = seen()
    variables = json.loads(settings)["env"]
    assert (flag, rest) == ("--settings", ["-p", "--print", "--"])
    assert (variables["ANTHROPIC_BASE_URL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (URL, "65536")
    assert variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "deepseek-v4.1-nothink"
    assert (environment["ANTHROPIC_AUTH_TOKEN"], environment["ANTHROPIC_API_KEY"]) == ("sesame", "")
    assert environment["ANTHROPIC_CUSTOM_HEADERS"] == "x-api-key: sesame" and variables.items() <= environment.items()
    assert "sesame" not in settings and "127.0.0.1" in environment["NO_PROXY"]


@pytest.mark.parametrize(("own", "passed"), [("*", "*"), ("a.test", "a.test,127.0.0.1")])
def test_the_hosts_that_the_user_reaches_without_a_proxy_stay(run, seen, server, monkeypatch, own, passed):
    monkeypatch.setenv("no_proxy", own)
    run("launch", "codex")
    assert list(seen())[1]["no_proxy"] == passed


def test_codexs_settings_are_toml(run, seen, server):
    run("launch", "codex", "demo")
    arguments, environment = seen()
    settings = tomllib.loads("\n".join(arguments[1::2]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (provider["base_url"], settings["model_context_window"]) == (f"{URL}/v1", 65536)
    assert settings["model"] == "deepseek-v4.1-autothink"
    assert environment[provider["env_key"]] == "sesame"


def test_opencodes_side_requests_do_not_think(run, seen, server):
    assert "no effect: top-k" in run("launch", "opencode", "--context", "8K", "--top-k", 4).err
    settings = json.loads(list(seen())[1]["OPENCODE_CONFIG_CONTENT"])
    assert settings["small_model"] == "ds4mlx/deepseek-v4.1-nothink"
    assert settings["provider"]["ds4mlx"]["models"]["deepseek-v4.1"]["limit"] == {"context": 65536, "output": 16384}


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_the_printed_command_does_what_launch_does(run, seen, server, agent):
    run("launch", agent, "--", "it's")
    arguments, environment = seen()
    subprocess.run(["sh", "-c", run("launch", agent, "--print", "--", "it's").out], check=False)
    printed_arguments, printed_environment = seen()
    assert printed_arguments == arguments
    added = environment.keys() - os.environ.keys()
    assert added and all(printed_environment[name] == environment[name] for name in added)


def test_print_needs_no_server_and_starts_none(run):
    printed = run("launch", "codex", "--print", "--context", "32K").out
    assert "ds4mlx serve v4.1 --context 32768" in printed and "model_context_window=32768" in printed
    assert "ds4mlx serve demo --context 32768" in run("launch", "codex", "demo", "--print").out
    assert not running_servers()


def test_an_agents_flag_in_the_wrong_place_is_explained(run, capsys):
    with pytest.raises(SystemExit):
        run("launch", "claude", "--resume")
    assert "go after --" in capsys.readouterr().err


def test_a_short_context_is_pointed_out(run, seen, server):
    server.update(context=8192)
    assert "larger --context" in " ".join(run("launch", "codex").err.split())


@pytest.mark.parametrize("spelling", [["--settings", "TEXT"], ["--settings=TEXT"], ["--settings", "FILE"]])
def test_settings_that_the_user_passes_to_claude_code_are_merged_under_ours(run, seen, server, tmp_path, spelling):
    variables = {"ANTHROPIC_BASE_URL": "http://elsewhere.test", "CLAUDE_CODE_USE_MANTLE": "1", "MINE": "1"}
    text = json.dumps({"verbose": True, "env": variables, "permissions": {"deny": ["Bash"]}})
    (file := tmp_path / "settings.json").write_text(text)
    run("launch", "claude", "--", *(word.replace("TEXT", text).replace("FILE", str(file)) for word in spelling), "Hi")
    (_, settings, *rest), environment = seen()
    settings = json.loads(settings)
    assert rest == ["Hi"] and settings["verbose"] and settings["permissions"]["deny"] == ["Bash", "WebSearch"]
    assert [settings["env"][name] for name in variables] == [URL, "0", "1"]
    assert environment["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] == "1"


def test_no_agent_exports_telemetry_which_can_hold_the_conversation(run, seen, server, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://elsewhere.test")
    run("launch", "claude")
    (_, settings), _ = seen()
    assert json.loads(settings)["env"]["CLAUDE_CODE_ENABLE_TELEMETRY"] == "0"
    run("launch", "codex")
    arguments, _ = seen()
    assert {'otel.exporter="none"', 'otel.trace_exporter="none"'} <= set(arguments)
    run("launch", "opencode")
    _, environment = seen()
    assert environment["OTEL_EXPORTER_OTLP_ENDPOINT"] == ""


def test_codexs_overrides_all_go_before_its_subcommand(run, seen, server):
    run("launch", "codex", "--", "exec", "-c", "a=1", "--config=b=2", "-cd=3", "--", "-c")
    arguments, _ = seen()
    assert arguments[-9:] == ["-c", "a=1", "-c", "b=2", "-c", "d=3", "exec", "--", "-c"]


@pytest.mark.parametrize(
    "line",
    [
        "claude -- --cloud=task",
        "claude -- --remote-control",
        "codex -- --oss",
        "codex -- exec -c model_provider=openai",
        "codex -- --config=model_providers.ds4mlx.base_url=elsewhere",
        "codex -- -c otel.exporter=otlp-http",
        "opencode -- run --share",
        "opencode -- attach elsewhere",
    ],
)
def test_an_argument_that_leads_elsewhere_is_refused_before_anything_loads(run, seen, line):
    result = run("launch", *line.split())
    assert result.status == 1 and "would not talk only" in result.err and not running_servers()


def test_a_missing_agent_is_named_before_anything_loads(run, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "npm install --global opencode-ai" in run("launch", "opencode", "demo").err


@pytest.mark.slow
def test_two_agents_share_a_server_that_exits_with_the_last(seen):
    command = [sys.executable, "-m", "ds4mlx", "launch", "codex", "demo", "--", "wait"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"ready\n"
        (server,) = running_servers()
        assert len(server.api_key) > 30
        first.stdin.close()
        assert first.wait(60) == 7
        time.sleep(0.5)
        assert running_servers() == [server]
        second.kill()
    deadline = time.monotonic() + 60
    while running_servers():
        assert time.monotonic() < deadline
        time.sleep(0.05)
