"""`ds4mlx generate`: one prompt and its reply, or a file of them."""

from __future__ import annotations

import argparse
import json
import logging
import os
import re
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from ds4mlx.cli.files import has_unread_input, is_piped, prompt_content, read_text
from ds4mlx.cli.options import (
    DEMO,
    add_flags,
    add_loading_arguments,
    add_sampling_arguments,
    command_options,
    generate_options,
    given_flags,
    model_help,
    model_ref,
    path,
)
from ds4mlx.errors import Error, InputError
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Reply
from ds4mlx.settings import CommandOptions

if TYPE_CHECKING:
    from ds4mlx.chats import Message
    from ds4mlx.cli.opening import AnyEngine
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
    from ds4mlx.cli.ui.status import status_line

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
    content = _content(args)
    if not isinstance(content, str) and args.resume is None:
        _require_vision_tower(args)
    message = {"role": "user", "content": content}
    if args.resume is None:
        reply, reason, context = _answer(args, message, options)
    else:
        reply, reason, context = _continue_chat(args, message, answer_options)
    if has_unread_input():  # asked only now, so that a slow program has had the time to write
        logging.getLogger("ds4mlx").warning("Standard input has text that is not in the prompt. To add it, give -f -.")
    if args.json:
        print_json(reply_document(reply))
    if args.schema is not None and not reply.tool_calls and (reason or reply.stop_string):
        raise Error(f"The answer is not a whole value of the schema. {reason or 'A stop string ended it.'}")
    if reason and not args.json:
        console(stderr=True).print(reason, style="yellow", soft_wrap=True)
    if not (args.quiet or args.json):
        note(status_line(reply.stats, context))
    return None


class _Outcome(NamedTuple):
    """A reply that has been shown."""

    reply: Reply
    early_end: str | None  # why it is not whole
    context: int


def _answer(args: argparse.Namespace, message: Message, options: dict[str, Any]) -> _Outcome:
    from ds4mlx.chats import with_system
    from ds4mlx.cli.opening import choose_model

    settings = command_options(args)
    chosen = choose_model(args)
    chosen.announce(quiet=args.quiet)
    with chosen.engine(settings, quiet=args.quiet) as engine:
        chosen.remember()
        stream = engine.submit(with_system([message], settings.system or ""), options)
        return _show(engine, stream, args, options)


def _continue_chat(args: argparse.Namespace, message: Message, answer_options: dict[str, Any]) -> _Outcome:
    """Add a turn to a saved chat, with that chat's model and settings. If there is no chat yet, this begins one."""
    from ds4mlx import chats
    from ds4mlx.cli.opening import cache_dirs, choose_chat_model

    settings = command_options(args)
    saved = chats.find(args.resume) if args.resume else chats.latest()
    chosen, model_note = choose_chat_model(args, saved)
    chosen.announce(quiet=args.quiet)
    notes = (saved.notes if saved else {}) | {"model": model_note}
    messages = [*saved.messages, message] if saved else [message]
    system = args.system if saved else settings.system
    if system is not None:
        messages = chats.with_system(messages, system)
    flags = given_flags(args, GenerationOptions)
    options = generate_options(args) | notes.get("options", {}) | flags | answer_options
    file = chats.ChatFile(saved, chosen.cache_dir)
    with chosen.engine(settings, quiet=args.quiet, cache_dir=chosen.cache_dir) as engine:
        chosen.remember()
        stream = engine.submit(messages, options | {"cache_tag": file.tag})
        file.cache_dirs |= cache_dirs(engine)
        file.write(messages, notes)
        outcome = _show(engine, stream, args, options)
        file.write([*messages, outcome.reply.message], notes)
    return outcome


def _show(engine: AnyEngine, stream: ReplyStream, args: argparse.Namespace, options: dict[str, Any]) -> _Outcome:
    from ds4mlx.cli.ui.plain import PlainReply
    from ds4mlx.cli.ui.status import early_end
    from ds4mlx.engine.machine import awake

    view = PlainReply(
        reasoning=not (args.quiet or args.json or command_options(args).hide_reasoning),
        answer=not args.json,
        progress=not args.quiet,
        relayed=bool(args.launch),
    )
    with awake(), view, stream:
        for event in stream:
            view.show(event)
    reply = stream.result()
    context = engine.status.context
    return _Outcome(reply, early_end(reply, context, options.get("max_tokens")), context)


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
