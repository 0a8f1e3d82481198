"""`ds4mlx generate`: one prompt and its reply, or a file of them."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.files import is_piped, prompt_content, read_text
from ds4mlx.cli.options import (
    DEMO,
    add_flags,
    add_loading_arguments,
    add_sampling_arguments,
    command_options,
    generate_options,
    model_help,
    model_ref,
    path,
)
from ds4mlx.errors import Error, InputError
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Reply
from ds4mlx.settings import CommandOptions

if TYPE_CHECKING:
    from ds4mlx.streams import ReplyStream

SENTENCE = re.compile(r"(?![~.])[^\s/]+\s+\S.*|[^/]+[?!\uff1f\uff01\u3002]", re.DOTALL)
"""What cannot be a model's name or a mistyped path: words of which the first has no slash, or a question."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [PROMPT] [options]"
    parser.epilog = "With no PROMPT, -p or -f, the prompt is standard input."
    add = parser.add_argument
    # With nargs="?", argparse would refuse a PROMPT that comes after a flag.
    add("model", metavar="MODEL", help=model_help()).required = False
    add("bare_prompt", metavar="PROMPT", help="the same as -p").required = False
    add("-p", "--prompt", metavar="TEXT", help="the message; with --batch, a template with a {COLUMN} for each value")
    add(
        "-f",
        "--prompt-file",
        action="append",
        default=[],
        metavar="FILE",
        help="a text file, PDF, image or folder, or - for standard input, to put before the -p text; may be repeated",
    )
    add("--image", action="append", default=[], metavar="FILE", help="an image; may be repeated")
    add("-c", "--continue", dest="resume", action="store_const", const="", help="add this turn to the last saved chat")
    add("--resume", metavar="NAME", help="add this turn to the saved chat with this name or number")
    add("--tools", metavar="FILE", help="a JSON list of OpenAI-style tools; each call is printed as a line of JSON")
    add("--tool-choice", metavar="CHOICE", help="auto (default), none, required or a tool's name")
    add("--parallel-tool-calls", action=argparse.BooleanOptionalAction, help="allow several calls; default: on")
    add("--schema", metavar="FILE", help="a JSON schema that the answer must fit")
    add("--logprobs", type=int, metavar="N", help="with --json: each token's log probability, and N alternatives")
    add("--json", action="store_true", help="print the reply, its reasoning and its stats as one JSON object")
    add("-q", "--quiet", action="store_true", help="no reasoning, prefill bar or stats on standard error")
    add("--batch", metavar="FILE", help="answer a file of prompts: lines, JSON lines, CSV or OpenAI's batch format")
    add("--out", type=path, metavar="FILE", help="with --batch: write here, and go on from what the file holds")
    add_flags(add, CommandOptions, ("system", "hide_reasoning", "local", "idle_minutes"))
    add_sampling_arguments(parser)
    add_loading_arguments(parser)


def run(parsed: argparse.Namespace) -> int | None:
    from ds4mlx.cli.ui.display import console, note, print_json, reply_document
    from ds4mlx.cli.ui.status import early_end, status_line

    # Loading can take minutes, so all that can be refused is refused first.
    args = _with_prompt_placed(parsed)
    answer_options = _answer_options(args)
    options = generate_options(args) | answer_options
    GenerationOptions.of(options)
    if args.batch is not None:
        from ds4mlx.cli.commands import generate_batch

        if args.prompt_file or args.image or args.resume is not None:
            raise InputError("--batch takes its prompts from its file. Leave out -f, --image and --continue.")
        return generate_batch.run(args, options)
    if args.out:
        raise InputError("--out goes with --batch. To keep one reply, redirect standard output.")
    reply, context = _answer(args, _content(args), options)
    if args.json:
        print_json(reply_document(reply))
    reason = early_end(reply, context, options.get("max_tokens"))
    if args.schema is not None and not reply.tool_calls and (reason or reply.stop_string):
        raise Error(f"The answer is not a whole value of the schema. {reason or 'A stop string ended it.'}")
    if reason and not args.json:
        console(stderr=True).print(reason, style="yellow", soft_wrap=True)
    if not (args.quiet or args.json):
        note(status_line(reply.stats, context))
    return None


def _answer(args: argparse.Namespace, content: Any, options: dict[str, Any]) -> tuple[Reply, int]:
    """Show the reply as it comes. Returns it, and the length of the context that it ran in."""
    from ds4mlx.cli.opening import choose_model, keeping_awake

    settings = command_options(args)
    if not isinstance(content, str):
        _require_vision_tower(args)
    chosen = choose_model(args)
    chosen.announce(quiet=args.quiet)
    system = [{"role": "system", "content": settings.system}] if settings.system else []
    with chosen.engine(settings, quiet=args.quiet) as engine, keeping_awake(engine):
        chosen.remember()
        stream = engine.submit([*system, {"role": "user", "content": content}], options)
        return _show(stream, args, settings), engine.status.context


def _show(stream: ReplyStream, args: argparse.Namespace, settings: CommandOptions) -> Reply:
    from ds4mlx.cli.ui.plain import PlainReply

    view = PlainReply(
        reasoning=not (args.quiet or args.json or settings.hide_reasoning),
        answer=not args.json,
        progress=not args.quiet,
        relayed=bool(args.launch),
    )
    with view, stream:
        for event in stream:
            view.show(event)
    return stream.result()


def _require_vision_tower(args: argparse.Namespace) -> None:
    """Refuse an image before a model that cannot see it is downloaded or loaded."""
    from ds4mlx import hub
    from ds4mlx.text.attachments import no_vision_tower

    config = hub.catalog(model_ref(args)).config
    if not config.vision:
        raise no_vision_tower(config)


def _with_prompt_placed(args: argparse.Namespace) -> argparse.Namespace:
    """The arguments with a PROMPT as the value of -p.

    A lone argument is the prompt if it can be no model, or if --model has named the model.
    """
    if args.bare_prompt is not None:
        if args.prompt is not None:
            raise InputError("There are two prompts, one of them with -p. Give one.")
        return argparse.Namespace(**vars(args) | {"prompt": args.bare_prompt})
    is_alone = args.model not in (None, args.model_flag) and args.prompt is None and args.batch is None
    if is_alone and (args.model_flag or _is_prompt(args.model, has_files=bool(args.prompt_file))):
        return argparse.Namespace(**vars(args) | {"model": None, "prompt": args.model})
    return args


def _is_prompt(argument: str, *, has_files: bool) -> bool:
    if argument == DEMO or os.path.lexists(path(argument)):
        return False
    # A single word is more likely a mistyped folder, if the prompt can come from somewhere else.
    return bool(SENTENCE.fullmatch(argument.strip())) or (argument.isalpha() and not has_files and not is_piped())


def _content(args: argparse.Namespace) -> Any:
    """The user's message. Standard input is left alone unless it is asked for, since it may be a shell loop's."""
    files = args.prompt_file
    if args.prompt is None and not files:
        if sys.stdin.isatty():
            raise InputError("There is no prompt. Give one with -p TEXT or -f FILE, or pipe it in.")
        files = ["-"]
    if args.launch and "-" in files:
        raise InputError("mlx.launch never ends standard input. Give the prompt with -p TEXT or -f FILE.")
    return prompt_content(args.prompt, files, args.image)


def _answer_options(args: argparse.Namespace) -> dict[str, Any]:
    """The generation options that only this command has flags for."""
    from ds4mlx.text.answers import schema_format

    schema = _read_json(args.schema, "a JSON schema")
    if args.schema is not None:
        schema_format(schema)  # refuses what is no schema
    if args.logprobs is not None and not (args.json or args.batch):
        raise InputError("--logprobs goes with --json or --batch, which have a place for them.")
    options = {name: getattr(args, name) for name in ("tool_choice", "parallel_tool_calls", "logprobs")}
    options |= {"schema": schema, "tools": _read_json(args.tools, "a list of tools")}
    return {name: value for name, value in options.items() if value is not None}


def _read_json(name: str | None, expected: str) -> Any:
    if name is None:
        return None
    try:
        return json.loads(read_text(path(name)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}. It should hold {expected}.") from error
