"""`ds4mlx generate`: one prompt and its reply, or a file of them."""

from __future__ import annotations

import argparse
import json
import logging
import os
import re
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.files import has_unread_input, is_piped, read_text
from ds4mlx.cli.options import (
    DEMO,
    RELEASE,
    add_loading_arguments,
    add_local_argument,
    add_sampling_arguments,
    generate_options,
    named_model,
    path,
)
from ds4mlx.errors import ContextError, InputError

if TYPE_CHECKING:
    from ds4mlx import Reply

log = logging.getLogger("ds4mlx")

SENTENCE = re.compile(r"(?![~.])[^\s/]+\s+\S.*|[^/]+[?!\uff1f\uff01\u3002]", re.DOTALL)
"""What cannot be a model's name or a mistyped path: words of which the first has no slash, or a question."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [PROMPT] [options]"
    parser.epilog = "With no PROMPT, -p or -f, the prompt is standard input."
    add = parser.add_argument
    # With nargs="?", argparse would refuse a PROMPT that comes after a flag.
    add(
        "model", metavar="MODEL", help=f"a folder, {RELEASE}, v4, a Hub id or '{DEMO}'; default: the demo"
    ).required = False
    add("bare_prompt", metavar="PROMPT", help="the same as -p").required = False
    add("-p", "--prompt", metavar="TEXT", help="the message to answer")
    add(
        "-f",
        "--prompt-file",
        action="append",
        default=[],
        metavar="FILE",
        help="a text file, or - for standard input, to put before the -p text; may be repeated",
    )
    add("--image", action="append", default=[], metavar="FILE", help="a PNG, JPEG, WebP or GIF file; may be repeated")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--tools", metavar="FILE", help="a JSON list of OpenAI-style tools; each call is printed as a line of JSON")
    add("--tool-choice", metavar="CHOICE", help="auto (default), none, required or a tool's name")
    add("--parallel-tool-calls", action=argparse.BooleanOptionalAction, help="allow several calls; default: on")
    add("--schema", metavar="FILE", help="a JSON schema that the answer must fit")
    add("--logprobs", type=int, metavar="N", help="with --json: each token's log probability, and N alternatives")
    add("--json", action="store_true", help="print the reply, its reasoning and its stats as one JSON object")
    add("-q", "--quiet", action="store_true", help="no reasoning, prefill bar or stats on standard error")
    add("--batch", metavar="FILE", help="answer each of this file's JSON lines, and write the replies as JSON lines")
    add("--out", type=path, metavar="FILE", help="with --batch: write here, and go on from what the file holds")
    add_local_argument(parser)
    add_sampling_arguments(parser)
    add_loading_arguments(parser)


def run(args: argparse.Namespace) -> int | None:
    from ds4mlx.cli.options import checked
    from ds4mlx.cli.ui.display import console, note, print_json, reply_document
    from ds4mlx.cli.ui.status import early_end, status_line

    # Loading can take minutes, so all that can be refused is refused first.
    _place_prompt(args)
    tools = _read_json(args.tools, "a list of tools")
    options = checked(generate_options(args) | _answer_options(args)) | {"tools": tools}
    if args.batch is not None:
        from ds4mlx.cli.commands import generate_batch

        if args.prompt is not None or args.prompt_file or args.image:
            raise InputError("--batch takes its prompts from its file. Leave out -p and -f, and any --image.")
        return generate_batch.run(args, options)
    if args.out:
        raise InputError("--out goes with --batch. To keep one reply, redirect standard output.")
    messages = _messages(args)
    mentioned = _mention_unread_input()
    reply, context = _answer(args, messages, options)
    if not mentioned:  # the pipe's writer may have been slower than we were
        _mention_unread_input()
    if args.json:
        print_json(reply_document(reply))
        return None
    if reason := early_end(reply, context, args.max_tokens):
        console(stderr=True).print(reason, style="yellow", soft_wrap=True)
    if not args.quiet:
        note(status_line(reply.stats, context))
        if not named_model(args):
            note(f"That was the toy demo. For the real model: ds4mlx generate {RELEASE} ...")
    return None


def _answer(args: argparse.Namespace, messages: list[dict[str, Any]], options: dict[str, Any]) -> tuple[Reply, int]:
    """Show the reply as it comes. Returns it, and the length of the context that it ran in."""
    from ds4mlx.cli.opening import shared_engine
    from ds4mlx.cli.remote import RemoteEngine
    from ds4mlx.cli.ui.plain import PlainReply
    from ds4mlx.engine.machine import awake
    from ds4mlx.outputs import Done

    view = PlainReply(
        reasoning=not (args.quiet or args.json),
        answer=not args.json,
        progress=not args.quiet,
        relayed=bool(args.launch),
    )
    with shared_engine(args, quiet=args.quiet, has_images=bool(args.image)) as engine:
        try:
            with awake(), view, closing(engine.session().stream_generate(messages, **options)) as events:
                for event in events:
                    view.show(event)
            assert isinstance(event, Done)
            return event.reply, engine.context
        except ContextError:
            if not isinstance(engine, RemoteEngine):
                raise
            log.warning(f"The prompt is over the server's context of {engine.context:,}, so the model is loaded here.")
    args.local = True
    return _answer(args, messages, options)


def _place_prompt(args: argparse.Namespace) -> None:
    """Make a PROMPT the value of -p. A lone argument is one if it can be no model, or if --model has named that."""
    lone = args.model if args.bare_prompt is None and args.prompt is None and args.batch is None else None
    if lone and lone != args.model_flag and (args.model_flag or _is_prompt(lone, has_files=bool(args.prompt_file))):
        args.model = None
        args.prompt = lone
    elif args.bare_prompt is not None:
        if args.prompt is not None:
            raise InputError("There are two prompts, one of them with -p. Give one.")
        args.prompt = args.bare_prompt


def _is_prompt(argument: str, *, has_files: bool) -> bool:
    if argument == DEMO or os.path.lexists(path(argument)):
        return False
    # A single word is more likely a mistyped folder, if the prompt can come from somewhere else.
    return bool(SENTENCE.fullmatch(argument.strip())) or (argument.isalpha() and not has_files and not is_piped())


def _mention_unread_input() -> bool:
    """Standard input is left alone unless it is asked for, since it may be a shell loop's."""
    if unread := has_unread_input():
        log.warning("Standard input has text that is not in the prompt. To add it, give -f -.")
    return unread


def _messages(args: argparse.Namespace) -> list[dict[str, Any]]:
    from ds4mlx.images.sources import image_parts
    from ds4mlx.text.content import user_content

    images = image_parts(args.image)
    files = args.prompt_file
    typed = args.prompt
    if typed == "-":  # mlx-lm's way to name standard input
        files = [*files, "-"]
        typed = None
    elif typed is None and not files:
        if sys.stdin.isatty():
            raise InputError("There is no prompt. Give one with -p TEXT or -f FILE, or pipe it in.")
        files = ["-"]
    if args.launch and "-" in files:
        raise InputError("mlx.launch never ends standard input. Give the prompt with -p TEXT or -f FILE.")
    # Editors and `echo` add line ends that the writer did not mean as part of the prompt.
    parts = [read_text(name if name == "-" else path(name)).strip("\n") for name in files]
    prompt = "\n\n".join(part for part in [*parts, typed] if part)
    if not prompt.strip():
        raise InputError("The prompt is empty. Give one with -p TEXT or -f FILE, or pipe it in.")
    system = [{"role": "system", "content": args.system}] if args.system else []
    return [*system, {"role": "user", "content": user_content(prompt, images)}]


def _answer_options(args: argparse.Namespace) -> dict[str, Any]:
    schema = _read_json(args.schema, "a JSON schema")
    if args.schema is not None and not isinstance(schema, dict):
        raise InputError(f'{args.schema} is not a JSON schema. That is an object, such as {{"type": "integer"}}.')
    if args.logprobs is not None and not (args.json or args.batch):
        raise InputError("--logprobs goes with --json or --batch, which have a place for them.")
    options = {name: getattr(args, name) for name in ("tool_choice", "parallel_tool_calls", "logprobs")}
    return {name: value for name, value in (options | {"schema": schema}).items() if value is not None}


def _read_json(name: str | None, expected: str) -> Any:
    if name is None:
        return None
    try:
        return json.loads(read_text(path(name)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}. It should hold {expected}.") from error
