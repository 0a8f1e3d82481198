"""`ds4mlx launch`: a coding agent, set up to use a server that is found or started for it."""

import argparse
import os
import shlex
import shutil
import signal
from dataclasses import replace
from functools import partial

from ds4mlx import processes
from ds4mlx.cli.agents import AGENTS, Agent, Invocation
from ds4mlx.cli.options import (
    DEMO,
    RELEASE,
    add_flags,
    add_model_arguments,
    add_sampling_arguments,
    command_options,
    generate_options,
    named_model,
)
from ds4mlx.errors import InputError
from ds4mlx.processes import Process
from ds4mlx.settings import CommandOptions

_EXAMPLE_CONTEXT = 131_072
_SMALLEST_USEFUL_CONTEXT = 32_768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"ds4mlx launch {{{','.join(AGENTS)}}} [MODEL] [options] [-- ARGS]"
    parser.add_argument("agent", choices=AGENTS, help="the agent to run, which must be installed")
    parser.add_argument("--print", action="store_true", help="show the agent's settings, and start nothing")
    add_flags(parser.add_argument, CommandOptions, ("idle_minutes",))
    add_model_arguments(parser)
    add_sampling_arguments(parser)
    parser.epilog = "Whatever follows -- goes to the agent. The other options are for a server that has to be started."


def run(args: argparse.Namespace) -> int:
    from ds4mlx.background import ServerSpec, is_large, using_server
    from ds4mlx.cli.opening import choose_model, showing_load
    from ds4mlx.cli.ui.display import note

    agent = AGENTS[args.agent]
    model = named_model(args) or RELEASE
    example = _example_server(model, args.context)
    if args.print:
        _print_settings(agent, example, model, args.passed_on)
        return 0
    if not shutil.which(args.agent):
        raise InputError(f"{agent.title} is not installed. Install it with `npm install --global {agent.package}`.")
    agent.invocation(example, args.passed_on)  # refuses arguments before the model loads
    chosen = choose_model(args)
    chosen.announce(quiet=True)
    # A server that is started for a small model ends with its last agent.
    idle_minutes = command_options(args).idle_minutes if is_large(chosen.model) else 0
    spec = ServerSpec(chosen.ref, chosen.load_options, generate_options(args), idle_minutes)
    with using_server(spec, chosen.model, start=True, loading=partial(showing_load, chosen.model.name)) as server:
        assert server
        note(f"Using {server.model} at {server.url}, with a context of {server.context:,} tokens.")
        if unused := [name for name, value in spec.plain()["defaults"].items() if server.defaults.get(name) != value]:
            names = ", ".join(unused).replace("_", "-")
            note(f"That server was running already, so these options have no effect: {names}.")
        if server.context < _SMALLEST_USEFUL_CONTEXT:
            note(f"That is short for {agent.title}, whose first prompt has some 10,000. Give a larger --context.")
        status = _run_agent(agent.invocation(replace(server, api_key=server.secret), args.passed_on))
    if server.idle_minutes == 0:
        processes.stop_if_idle(server)
    return status


def _example_server(model: str, context: int | None) -> Process:
    """A server that is not running, for `--print` and for checking the agent's arguments."""
    from ds4mlx import hub

    if context is None:
        context = hub.catalog(hub.ModelRef(DEMO)).config.max_position_embeddings if model == DEMO else _EXAMPLE_CONTEXT
    return Process(0, "ds4mlx serve", url=f"http://127.0.0.1:{processes.DEFAULT_PORT}", context=context)


def _print_settings(agent: Agent, example: Process, model: str, arguments: list[str]) -> None:
    """Print one shell command, which can be pasted."""
    server = next((server for server in processes.running_servers() if not server.is_loading), example)
    if server is example:
        serve = ["ds4mlx", "serve", model, "--context", str(example.context)]
        print(f"# No server is running. These settings are for: {shlex.join(serve)}")
    elif server.idle_minutes is not None:
        print("# This server exits when it is idle. For an address that lasts, run `ds4mlx serve --detach`.")
    program, flags, arguments, environment = agent.invocation(server, arguments)
    lines = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    lines += [program, *(f"  {shlex.join(flag)}" for flag in flags)]
    if arguments:
        lines.append(f"  {shlex.join(arguments)}")
    print(" \\\n".join(lines))


def _run_agent(invocation: Invocation) -> int:
    """Run the agent in this terminal, and return its exit status."""
    with processes.spawn(invocation.command, env=os.environ | invocation.environment) as agent:
        handlers = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}  # the terminal sends it to the agent
        for number in signal.SIGTERM, signal.SIGHUP:
            handlers[number] = signal.signal(number, lambda number, _: agent.send_signal(number))
        status = agent.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
