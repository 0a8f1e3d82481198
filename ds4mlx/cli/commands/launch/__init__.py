"""`ds4mlx launch`: a coding agent, set up to use a server that is found or started for it."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys

from ds4mlx.cli.commands.launch.agents import AGENTS, Agent, Invocation
from ds4mlx.cli.options import RELEASE, add_model_arguments, add_sampling_arguments, named_model
from ds4mlx.errors import InputError
from ds4mlx.server.discovery import DEFAULT_PORT, ServerRecord, running_servers

_EXAMPLE_CONTEXT = 131_072
_SMALLEST_USEFUL_CONTEXT = 32_768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"ds4mlx launch {{{','.join(AGENTS)}}} [MODEL] [options] [-- ARGS]"
    parser.add_argument("agent", choices=AGENTS, help="the agent to run, which must be installed")
    parser.add_argument("--print", action="store_true", help="show the agent's settings, and start nothing")
    add_model_arguments(parser, default=f"the running server's, the last chat's, or {RELEASE}")
    add_sampling_arguments(parser)
    parser.epilog = "Whatever follows -- goes to the agent. The other options are for a server that has to be started."


def run(args: argparse.Namespace) -> int:
    from ds4mlx.cli.commands.launch.servers import server_for

    agent = AGENTS[args.agent]
    if args.print:
        _print_settings(agent, args)
        return 0
    if not shutil.which(args.agent):
        raise InputError(f"{agent.title} is not installed. Install it with `npm install --global {agent.package}`.")
    with server_for(args) as server:
        if server.context < _SMALLEST_USEFUL_CONTEXT:
            print(
                f"A context of {server.context:,} tokens is short for {agent.title}, whose first prompt has some "
                "10,000. Start the server with a larger --context.",
                file=sys.stderr,
            )
        return _run_agent(agent.invocation(server), args.passed_on)


def _print_settings(agent: Agent, args: argparse.Namespace) -> None:
    """As one shell command, which can be pasted."""
    server = next((server for server in running_servers() if not server.is_loading), None)
    if server is None:
        context = args.context or _EXAMPLE_CONTEXT
        server = ServerRecord(0, f"http://127.0.0.1:{DEFAULT_PORT}", context=context)
        serve = ["ds4mlx", "serve", named_model(args) or RELEASE, "--context", str(context)]
        print(f"# No server is running. These settings are for: {shlex.join(serve)}")
    command, environment = agent.invocation(server)
    lines = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    lines.append(command[0])
    lines += [f"  {shlex.join(command[place : place + 2])}" for place in range(1, len(command), 2)]
    if args.passed_on:
        lines.append(f"  {shlex.join(args.passed_on)}")
    print(" \\\n".join(lines))


def _run_agent(invocation: Invocation, arguments: list[str]) -> int:
    """Run the agent in this terminal, and return its exit status."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if direct != "*":  # which means every host only if it stands alone
        direct = f"{direct},127.0.0.1,::1".lstrip(",")
    environment = os.environ | invocation.environment | {"no_proxy": direct, "NO_PROXY": direct}
    with subprocess.Popen([*invocation.command, *arguments], env=environment) as agent:
        handlers = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # the terminal sends it to the agent too
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda number, _: agent.send_signal(number)),
        }
        status = agent.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
