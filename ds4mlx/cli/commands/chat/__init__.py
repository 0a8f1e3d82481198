"""`ds4mlx chat`: a conversation in the terminal."""

import argparse

from ds4mlx.cli.options import add_model_arguments, add_sampling_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "In the chat, /help lists the commands. When input is piped, each line is a message or a command."
    add = parser.add_argument
    add("-r", "--resume", action="store_true", help="continue the last chat")
    add("--no-save", action="store_true", help="keep nothing: no chat, input history, prompt cache or last model")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--hide-reasoning", action="store_true", help="let the model think, but show only its answers")
    add_sampling_arguments(parser)
    add_model_arguments(parser, default="the last one used, or else the demo")


def run(args: argparse.Namespace) -> int:
    from ds4mlx.cli.commands.chat.start import start

    return start(args)
