"""Each coding agent's settings, which make it talk to our server and to no other provider.

They go into the agent's environment and onto its command line, so that no file of the user's changes.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ds4mlx.errors import InputError
from ds4mlx.files import as_path
from ds4mlx.processes import Process
from ds4mlx.server import AUTO_THINK_SUFFIX, NO_THINK_SUFFIX

_TIMEOUT_MS = 6 * 3600 * 1000  # the longest reply takes two hours with streamed experts
_IDLE_TIMEOUT_MS = 30 * 60 * 1000
_MAX_OUTPUT_TOKENS = 32_000
_CLAUDE_PROVIDERS = (
    *("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE"),
    *("ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY", "GATEWAY_AUTH"),
)


class Invocation(NamedTuple):
    """How to run an agent."""

    program: str
    flags: list[tuple[str, str]]  # ours, each with its value
    arguments: list[str]  # the user's
    environment: dict[str, str]  # the variables to set

    @property
    def command(self) -> list[str]:
        return [self.program, *(word for flag in self.flags for word in flag), *self.arguments]


class Agent(NamedTuple):
    """A coding agent. `invocation` takes a server and the user's arguments, and refuses any that lead elsewhere."""

    title: str
    package: str  # on npm
    invocation: Callable[[Process, Sequence[str]], Invocation]


def _claude(server: Process, arguments: Sequence[str]) -> Invocation:
    _refuse(arguments, "--(cloud|environment|remote|remote-control|rc|teleport|desktop)|ultrareview|remote-control")
    model = _model(server)
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_UNIX_SOCKET": "",
        "ANTHROPIC_MODEL": model,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": model,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": model + NO_THINK_SUFFIX,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_output_tokens(server)),
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_IDLE_TIMEOUT_MS),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_ENABLE_TELEMETRY": "0",  # OpenTelemetry's logs can hold prompts and tools' output
        "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",  # each would be a whole reply, with reasoning
        **{f"CLAUDE_CODE_USE_{provider}": "0" for provider in _CLAUDE_PROVIDERS},
        **_without_proxy(server),
    }
    # The variables are given twice, since the user's settings file outranks the environment. Auto mode and WebSearch
    # need services that only Anthropic has. Only the last --settings counts, so one of the user's is merged into ours.
    given, others = _take_flag(arguments, "--settings")
    own = _read_settings(given[-1]) if given else {}
    settings = _merged(own, {"env": variables, "disableAutoMode": "disable", "permissions": {"deny": ["WebSearch"]}})
    environment = variables | {
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # no settings file may choose a provider, an address or a key
        "ANTHROPIC_AUTH_TOKEN": _key(server),  # not in --settings: other users can read a command line
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_CUSTOM_HEADERS": f"x-api-key: {_key(server)}",
    }
    return Invocation("claude", [("--settings", json.dumps(settings))], others, environment)


def _codex(server: Process, arguments: Sequence[str]) -> Invocation:
    _refuse(arguments, "--(cloud|env|oss|local-provider|remote)|cloud|cloud-tasks|remote-control")
    provider = {
        "name": "ds4mlx",
        "base_url": f"{server.url}/v1",
        "wire_api": "responses",
        "env_key": "DS4MLX_API_KEY",
        "stream_idle_timeout_ms": _IDLE_TIMEOUT_MS,
    }
    settings = {
        "model": _model(server) + AUTO_THINK_SUFFIX,
        "model_provider": "ds4mlx",
        "model_context_window": server.context,
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        **{f"features.{name}": False for name in ("apps", "plugins")},  # both fetch their catalogues at the start
        **{f"otel.{name}": "none" for name in ("exporter", "trace_exporter", "metrics_exporter")},
        **{f"model_providers.ds4mlx.{name}": value for name, value in provider.items()},
    }
    # All overrides go before the subcommand, where the later ones win. Those after it could replace ours.
    own, others = _take_flag(arguments, "--config", "-c")
    _refuse([override.partition("=")[0].strip() for override in own], r"(.*\.)?(model_providers?|otel)(\..*)?")
    overrides = [*(f"{name}={json.dumps(value)}" for name, value in settings.items()), *own]
    environment = {"DS4MLX_API_KEY": _key(server), **_without_proxy(server)}
    return Invocation("codex", [("-c", override) for override in overrides], others, environment)


def _opencode(server: Process, arguments: Sequence[str]) -> Invocation:
    _refuse(arguments, "--(attach|share)|attach")
    model = _model(server)
    traits = {
        "limit": {"context": server.context, "output": _output_tokens(server)},
        # Otherwise it withholds images. Claude Code and Codex send them to any model that they do not know.
        "attachment": True,
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": _key(server), "timeout": False},
        "models": {model: traits | {"reasoning": True}, model + NO_THINK_SUFFIX: traits},
    }
    settings = {
        "model": f"ds4mlx/{model}",
        "small_model": f"ds4mlx/{model}{NO_THINK_SUFFIX}",
        "enabled_providers": ["ds4mlx"],
        "provider": {"ds4mlx": provider},
        "share": "disabled",  # which would upload each session
        "autoupdate": False,
        "experimental": {"openTelemetry": False},
    }
    environment = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "",
        **_without_proxy(server),
    }
    return Invocation("opencode", [], list(arguments), environment)


def _flag_words(arguments: Sequence[str]) -> Sequence[str]:
    """The arguments up to the agent's own `--`, after which all is text."""
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def _refuse(arguments: Sequence[str], pattern: str) -> None:
    """Raise InputError for a flag or a subcommand that matches `pattern`."""
    for word in _flag_words(arguments):
        if re.fullmatch(pattern, name := word.partition("=")[0]):
            raise InputError(
                f"With {name}, the agent would not talk only to the model on this machine. Leave that out, or start "
                "the agent without `ds4mlx launch`."
            )


def _take_flag(arguments: Sequence[str], long: str, short: str | None = None) -> tuple[list[str], list[str]]:
    """The values of a flag that may be repeated, and the other arguments."""
    values = []
    others = []
    flag_words = _flag_words(arguments)
    words = iter(flag_words)
    for word in words:
        if word in (long, short):
            values.append(next(words, ""))
        elif word.startswith(f"{long}="):
            values.append(word.removeprefix(f"{long}="))
        elif short and word.startswith(short):
            values.append(word.removeprefix(short).removeprefix("="))
        else:
            others.append(word)
    return values, [*others, *arguments[len(flag_words) :]]


def _read_settings(value: str) -> dict[str, Any]:
    """The value of Claude Code's --settings, which is JSON or the name of a file of it."""
    try:
        settings = json.loads(value if value.lstrip().startswith("{") else as_path(value).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"--settings takes a JSON object, or a file that holds one: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"--settings takes a JSON object, and {value} holds something else.")
    return settings


def _merged(theirs: Any, ours: Any) -> Any:
    """Both JSON values in one: objects are merged, lists are joined, and otherwise ours wins."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs | {name: _merged(theirs.get(name), value) for name, value in ours.items()}
    if isinstance(theirs, list) and isinstance(ours, list):
        return theirs + ours
    return ours


def _without_proxy(server: Process) -> dict[str, str]:
    """The variables that keep requests to the server from going through the user's proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*":  # which means every host only if it stands alone
        hosts = f"{hosts},{urlsplit(server.url).hostname}".lstrip(",")
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _model(server: Process) -> str:
    """A name that every agent takes as it is. The server answers to any."""
    name = "".join(c if c.isascii() and (c.isalnum() or c in "._") else "-" for c in server.model.lower())
    return name.strip("-") or "ds4mlx"


def _key(server: Process) -> str:
    return server.api_key or "unused"


def _output_tokens(server: Process) -> int:
    """Agents set this much of the context aside, and compact when the rest is full."""
    return min(_MAX_OUTPUT_TOKENS, server.context // 4)


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", _claude),
    "codex": Agent("Codex", "@openai/codex", _codex),
    "opencode": Agent("OpenCode", "opencode-ai", _opencode),
}
