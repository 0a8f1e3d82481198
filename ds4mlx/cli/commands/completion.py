"""`ds4mlx completion`: a script with which a shell completes commands and flags."""

import argparse

from ds4mlx.cli import COMMANDS, build_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'For zsh, put this into ~/.zshrc, after compinit: eval "$(ds4mlx completion zsh)"'
    parser.add_argument("shell", choices=("zsh", "bash", "tcsh"), help="the shell to write the script for")


def run(args: argparse.Namespace) -> None:
    import shtab

    parser = build_parser(COMMANDS)
    _mark_paths(parser, {"FILE": shtab.FILE, "FOLDER": shtab.DIRECTORY, "MODEL": shtab.DIRECTORY})
    print(shtab.complete(parser, args.shell))


def _mark_paths(parser: argparse.ArgumentParser, completers: dict[str, object]) -> None:
    """Tell shtab which arguments are paths, by their metavars. argparse has no public way to list its actions."""
    for action in parser._actions:
        if action.metavar in completers:
            action.complete = completers[action.metavar]  # type: ignore[attr-defined]
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _mark_paths(command, completers)
