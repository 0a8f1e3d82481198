"""Each agent's settings. They go into its environment and onto its command line, so that no file changes."""

import json
from collections.abc import Callable
from typing import NamedTuple

from ds4mlx.server.discovery import ServerRecord
from ds4mlx.server.model_names import AUTO_THINK_SUFFIX, NO_THINK_SUFFIX

_TIMEOUT_MS = 6 * 3600 * 1000  # the longest reply takes two hours with streamed experts
_IDLE_TIMEOUT_MS = 30 * 60 * 1000
_MAX_OUTPUT_TOKENS = 32_000


class Invocation(NamedTuple):
    """How to run an agent: its program followed by flags that each have one value, and variables to set."""

    command: list[str]
    environment: dict[str, str]


class Agent(NamedTuple):
    """A coding agent."""

    title: str
    package: str  # on npm
    invocation: Callable[[ServerRecord], Invocation]


def _claude(server: ServerRecord) -> Invocation:
    model = _model(server)
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": model,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": model,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": model + NO_THINK_SUFFIX,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_output_tokens(server)),
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_IDLE_TIMEOUT_MS),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",  # each would be a whole reply, with reasoning
        **{f"CLAUDE_CODE_USE_{cloud}": "0" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
    }
    # Auto mode and WebSearch need services that only Anthropic has. The variables are given twice: the user's
    # settings file outranks the environment, and a --settings of theirs replaces ours. The key stays off the command
    # line, which other users can read.
    settings = {"env": variables, "disableAutoMode": "disable", "permissions": {"deny": ["WebSearch"]}}
    environment = variables | {"ANTHROPIC_AUTH_TOKEN": _key(server), "ANTHROPIC_API_KEY": ""}
    if server.api_key:  # a token in the user's settings file would replace ours
        environment["ANTHROPIC_CUSTOM_HEADERS"] = f"x-api-key: {server.api_key}"
    return Invocation(["claude", "--settings", json.dumps(settings)], environment)


def _codex(server: ServerRecord) -> Invocation:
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
        **{f"model_providers.ds4mlx.{name}": value for name, value in provider.items()},
    }
    flags = [word for name, value in settings.items() for word in ("-c", f"{name}={json.dumps(value)}")]
    return Invocation(["codex", *flags], {"DS4MLX_API_KEY": _key(server)})


def _opencode(server: ServerRecord) -> Invocation:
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
    }
    return Invocation(["opencode"], {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


def _model(server: ServerRecord) -> str:
    """A name that every agent takes as it is. The server answers to any."""
    name = "".join(c if c.isascii() and (c.isalnum() or c in "._") else "-" for c in server.name.lower())
    return name.strip("-") or "ds4mlx"


def _key(server: ServerRecord) -> str:
    return server.api_key or "unused"


def _output_tokens(server: ServerRecord) -> int:
    """Agents set this much of the context aside, and compact when the rest is full."""
    return min(_MAX_OUTPUT_TOKENS, server.context // 4)


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", _claude),
    "codex": Agent("Codex", "@openai/codex", _codex),
    "opencode": Agent("OpenCode", "opencode-ai", _opencode),
}
