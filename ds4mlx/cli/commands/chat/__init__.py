"""`ds4mlx chat`: a conversation in the terminal or in a browser."""

import argparse

from ds4mlx.cli.options import add_flags, add_model_arguments, add_sampling_arguments
from ds4mlx.settings import CommandOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "In the chat, /help lists the commands. When input is piped, each line is a message or a command."
    add = parser.add_argument
    add("-r", "--resume", nargs="?", const="", metavar="NAME", help="continue the last chat, or one by name or number")
    add("--web", action="store_true", help="hold the chat in a browser")
    add("--no-save", action="store_true", help="keep nothing: no chat, input history, prompt cache or last model")
    add_flags(add, CommandOptions, ("system", "hide_reasoning", "local", "idle_minutes"))
    add_sampling_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ds4mlx.cli.commands.chat.start import start

    return start(args)
