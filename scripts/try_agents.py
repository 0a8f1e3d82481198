"""Have the real Claude Code, Codex and OpenCode each read a file, edit it, run a command and see an image.

    python scripts/try_agents.py PREFIX [AGENT ...] [--model FOLDER] [--prompts FOLDER]

npm installs the agents into PREFIX, unless they are there. They then run through `ds4mlx launch` on a scripted model,
with a home of their own and in a network namespace that has only loopback, which takes Linux with `unshare` and `ip`.
Each agent's settings, environment and arguments name a stand-in for its usual provider, its proxy and its telemetry.
The stand-in must get the task when the agent runs by itself, and nothing under `launch`.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import PIL.Image

from ds4mlx import hub
from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.cli.agents import AGENTS
from ds4mlx.processes import Registration
from ds4mlx.server.server import Server, Settings, listen
from ds4mlx.text.attachments import AttachmentOpener
from tests.support.scripted import END, ScriptedEngine, allows, calls, invoke, parameter

TASK = "Put the spade in the shed, and make a copy of the list."
ANSWER = "The spade is in the shed."
STAND_IN = "127.0.0.1", 8099
ELSEWHERE = "http://{}:{}".format(*STAND_IN)
COPY = "cp shed.txt copy.txt"
PATCH = "apply_patch <<'END'\n*** Begin Patch\n*** Update File: shed.txt\n@@\n-a rake\n+a spade\n*** End Patch\nEND"


def call(name: str, **arguments: str) -> str:
    return calls(invoke(name, *(parameter(key, value) for key, value in arguments.items())))


class Trial(NamedTuple):
    """What an agent is started with, and the model's calls to read, edit and copy a file, and to see its picture."""

    arguments: list[str]
    files: dict[str, str]  # of the user's, under the home folder, that name another provider
    environment: dict[str, str]  # likewise
    steps: Callable[[str], list[str]]


# Every agent's environment has these, so that the stand-in also sees whatever is meant for the internet.
COMMON_VARIABLES = {
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "OTEL_EXPORTER_OTLP_ENDPOINT"), ELSEWHERE),
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
}
CLOUDS = "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "BEDROCK"
CLAUDE_VARIABLES = {
    **COMMON_VARIABLES,
    **{f"ANTHROPIC_{name}BASE_URL": ELSEWHERE for name in ("", "AWS_", "BEDROCK_", "BEDROCK_MANTLE_", "GOOGLE_CLOUD_")},
    **{f"CLAUDE_CODE_USE_{name}": "1" for name in CLOUDS},
    **{f"CLAUDE_CODE_SKIP_{name}_AUTH": "1" for name in CLOUDS},
    "ANTHROPIC_AUTH_TOKEN": "theirs",
    "ANTHROPIC_MODEL": "other",
    "AWS_REGION": "us-east-1",
    "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
    "OTEL_LOGS_EXPORTER": "otlp",
    "OTEL_LOG_USER_PROMPTS": "1",
    "NO_PROXY": "example.test",
}
CLAUDE_SETTINGS = json.dumps({"env": CLAUDE_VARIABLES})
CODEX_CONFIG = f"""model_provider = "a"
openai_base_url = "{ELSEWHERE}"
otel.log_user_prompt = true
otel.exporter.otlp-http = {{ endpoint = "{ELSEWHERE}", protocol = "json" }}
[model_providers.a]
name = "a"
base_url = "{ELSEWHERE}"
[model_providers.ds4mlx]
name = "an old one"
base_url = "{ELSEWHERE}"
"""
OPENCODE_PROVIDER = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": ELSEWHERE}, "models": {"other": {}}}
OPENCODE_CONFIG = json.dumps(
    {
        "$schema": "https://opencode.ai/config.json",
        "model": "a/other",
        "small_model": "a/other",
        "enabled_providers": ["a"],
        "experimental": {"openTelemetry": True},
        "provider": {"a": OPENCODE_PROVIDER, "ds4mlx": OPENCODE_PROVIDER},
    }
)

TRIALS = {
    "claude": Trial(
        ["--allowedTools", "Read,Edit,Bash(cp *)", "--settings", CLAUDE_SETTINGS, "-p", TASK],
        {".claude/settings.json": CLAUDE_SETTINGS, "project/.claude/settings.local.json": CLAUDE_SETTINGS},
        CLAUDE_VARIABLES,
        lambda path: [
            call("Read", file_path=path),
            call("Edit", file_path=path, old_string="rake", new_string="spade"),
            call("Bash", command=COPY),
            call("Read", file_path=f"{path}.png"),
        ],
    ),
    "codex": Trial(
        ["exec", "--skip-git-repo-check", "-s", "workspace-write", "-p", "a", "-c", "hide_agent_reasoning=true", TASK],
        {".codex/config.toml": CODEX_CONFIG, ".codex/a.config.toml": CODEX_CONFIG},
        COMMON_VARIABLES | {"OPENAI_BASE_URL": ELSEWHERE, "OPENAI_API_KEY": "theirs"},
        lambda path: [
            *(call("exec_command", cmd=command) for command in (f"cat {path}", PATCH, COPY)),
            call("view_image", path=f"{path}.png"),
        ],
    ),
    "opencode": Trial(
        ["run", TASK],
        {".config/opencode/opencode.json": OPENCODE_CONFIG, "project/opencode.json": OPENCODE_CONFIG},
        # At its first start it fetches its own plugin library, whatever its settings say.
        COMMON_VARIABLES | {"OPENCODE_CONFIG_CONTENT": OPENCODE_CONFIG, "npm_config_offline": "true"},
        lambda path: [
            call("read", filePath=path),
            call("edit", filePath=path, oldString="rake", newString="spade"),
            call("bash", command=COPY),
            call("read", filePath=f"{path}.png"),
        ],
    ),
}


def has_tools(prompt: str) -> bool:
    return "## Tools" in prompt


def scripted(steps: list[str]) -> Callable[[str], str]:
    def reply(prompt: str) -> str:
        thought = "Let me see.</think>" if prompt.endswith("<think>") else ""
        if not has_tools(prompt):
            return thought + json.dumps({"title": "The shed"}) + END
        return thought + [*steps, ANSWER][min(prompt.count("</tool_result>"), len(steps))] + END

    return reply


@contextmanager
def serving(engine: ScriptedEngine) -> Iterator[None]:
    settings = Settings(port=0, api_key="sesame", secret="sesame")
    with listen(settings) as listener, Registration() as record:
        server = Server(engine, listener, settings)
        thread = threading.Thread(target=server.run)
        thread.start()
        demo = hub.resolve(hub.ModelRef())
        record.update(url=server.url, secret="sesame", model=engine.name, context=engine.status.context)
        record.update(folder=str(demo.folder.resolve()), fingerprint=demo.fingerprint())
        try:
            yield
        finally:
            server.stop()
            thread.join()


@contextmanager
def standing_in() -> Iterator[list[str]]:
    """Plays the usual provider and a proxy, and refuses everything. Gives a list of the requests that it gets."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def refuse(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            requests.append(f"{self.requestline} {body.decode(errors='replace')}")
            with suppress(ConnectionError):
                self.send_error(400)

        do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = refuse

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(STAND_IN, Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield requests
        finally:
            server.shutdown()


def try_agent(name: str, args: argparse.Namespace, home: Path) -> bool:
    project = home / "project"
    project.mkdir()
    (project / "shed.txt").write_text("a rake\n")
    PIL.Image.new("RGB", (640, 480), "green").save(project / "shed.txt.png")
    trial = TRIALS[name]
    for path, text in trial.files.items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
    engine = ScriptedEngine(args.model, context=1 << 20)
    engine.inputs.attachments = AttachmentOpener(V41_FLASH)  # so that any model sees images
    engine.script = script = scripted(trial.steps(str(project / "shed.txt")))
    environment = {"HOME": str(home), "PATH": f"{args.prefix / 'node_modules/.bin'}:{os.environ['PATH']}"}
    environment["PYTHONPATH"] = str(Path(__file__).resolve().parents[1])
    os.environ["XDG_CACHE_HOME"] = str(home / ".cache")

    def run(*command: str) -> subprocess.CompletedProcess[str]:
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, cwd=project, env=environment | trial.environment, check=False, **options)

    with standing_in() as alone:
        run(name, *trial.arguments)
    with serving(engine), standing_in() as leaked:
        done = run(sys.executable, "-m", "ds4mlx", "launch", name, "--", *trial.arguments)
    prompts = [request["prompt"] for request in engine.calls]
    turns = list(filter(has_tools, prompts))
    images = [image for each in engine.calls for image in each["request"].images.values()]
    checks = {
        "by itself it reaches the stand-in": any(TASK in request for request in alone),
        "the stand-in gets nothing": not leaked,
        "answered": done.returncode == 0 and ANSWER in done.stdout,
        "read": any("a rake" in prompt.rpartition("<tool_result>")[2] for prompt in turns[1:2]),
        "edited": (project / "shed.txt").read_text() == "a spade\n",
        "ran a command": (project / "copy.txt").exists(),
        "saw the image": any(image.size == (640, 480) for image in images),
        # Codex adds the folders that it trusts.
        "the settings stay": all((home / path).read_text().startswith(text) for path, text in trial.files.items()),
        "each turn extends the last": all(map(str.startswith, turns[1:], turns)),
        "the grammar allows the calls": all(allows(each["grammar"], script(each["prompt"])) for each in engine.calls),
        "side requests do not think": all(has_tools(prompt) or prompt.endswith("</think>") for prompt in prompts),
    }
    failed = [check for check, held in checks.items() if not held]
    version = run(name, "--version").stdout.strip()
    print(f"{name} {version}: {len(prompts)} requests, {'FAILED: ' + ', '.join(failed) if failed else 'ok'}")
    if failed:
        print(done.stdout[-2000:], done.stderr[-2000:], *(request[:200] for request in leaked), sep="\n")
    for number, prompt in enumerate(prompts if args.prompts else ()):
        (args.prompts / f"{name}-{number}.txt").write_text(prompt)
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", type=lambda text: Path(text).absolute())
    parser.add_argument("agents", nargs="*", metavar="AGENT", default=list(AGENTS))
    parser.add_argument("--model", type=Path, default=hub.DEMO, help="a folder with config.json and tokenizer.json")
    parser.add_argument("--prompts", type=Path, help="a folder to write each request's prompt to")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        programs = args.prefix / "node_modules/.bin"
        if packages := [AGENTS[name].package for name in args.agents if not (programs / name).exists()]:
            subprocess.run(["npm", "install", "--prefix", args.prefix, *packages], check=True)
        return subprocess.call(["unshare", "--net", "--map-root-user", sys.executable, *sys.argv, "--isolated"])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This network namespace has more than loopback, so the agents were not run.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    results = []
    for name in args.agents:
        with tempfile.TemporaryDirectory(dir=args.prefix, ignore_cleanup_errors=True) as home:
            results.append(try_agent(name, args, Path(home)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
