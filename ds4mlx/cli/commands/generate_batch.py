"""`ds4mlx generate --batch`: many prompts, answered together and written in order."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ds4mlx.cli.batch_prompts import BatchItem, Template, read_items
from ds4mlx.cli.batch_replies import BatchSettings, ReplyFile, ReplyPrinter, reply_file
from ds4mlx.cli.files import read_text
from ds4mlx.cli.opening import choose_model
from ds4mlx.cli.options import command_options, named_model, path
from ds4mlx.cli.ui.display import console, note, progress_bars
from ds4mlx.cli.ui.wording import printable
from ds4mlx.engine.machine import awake
from ds4mlx.errors import Error, InputError
from ds4mlx.options import GenerationOptions
from ds4mlx.streams import EngineClient, ReplyStream, as_completed
from ds4mlx.units import counted

_FILE_LIMIT = 4_000_000_000  # bytes; all prompts are held in memory


def run(args: argparse.Namespace, options: dict[str, Any]) -> int:
    """`options` are those that the command sets, which a line's own override. Returns the exit status."""
    if args.launch and args.batch == "-":
        raise InputError("mlx.launch never ends standard input. Give --batch a file.")
    items = _read(args.batch, Template(args.prompt))
    if args.out and args.out.suffix.lower() in (".csv", ".tsv"):
        note(f"{args.out} will hold JSON lines, whatever its name.")
    chosen = choose_model(args)
    chosen.announce(quiet=args.quiet)
    if not args.quiet:
        _describe_columns(items)
    with awake(), ExitStack() as held:
        with progress_bars() as progress:
            weights = chosen.model.content_hash(progress) if args.out else None
        options = options | {"system": command_options(args).system}
        typed_model = named_model(args) or (None if chosen.model.is_demo else chosen.model.name)
        settings = BatchSettings(options, chosen.load_options.get("dtype"), weights, typed_model)
        replies: ReplyFile | ReplyPrinter
        if args.out:
            replies = held.enter_context(reply_file(args.out, items, settings))
        else:
            replies = held.enter_context(closing(ReplyPrinter(items)))
        left = [item for item in items if item.line not in replies.records]
        if len(left) < len(items) and not args.quiet:
            note(f"{args.out} has {len(items) - len(left):,} of the replies already.")
        if not left:
            return 0
        engine = chosen.engine(command_options(args), quiet=args.quiet)
        held.callback(engine.close)
        chosen.remember()
        bar = held.enter_context(_progress_bar(hidden=args.quiet or (not args.out and sys.stdout.isatty())))
        bar.add_task("", total=len(items), completed=len(items) - len(left))
        failed = _answer(engine, left, settings, replies, bar)
    if failed:
        _complain(f"{counted(failed, 'line')} of {len(items):,} could not be answered.")
    return 1 if failed else 0


def _read(source: str, template: Template) -> list[BatchItem]:
    """The batch's items. A file without one usable line is refused, as the model may take minutes to load."""
    name = "Standard input" if source == "-" else source
    items = read_items(read_text(source if source == "-" else path(source), _FILE_LIMIT), name, template)
    for item in items:
        try:
            GenerationOptions.of(item.options)
        except InputError as error:
            item.error = item.error or error
    if all(item.error for item in items):
        raise InputError(f"No line of {name} can be answered. Line {items[0].line}: {items[0].error}")
    return items


def _describe_columns(items: list[BatchItem]) -> None:
    """Says how the columns are understood, since a column of data may have an option's name."""
    options = dict.fromkeys(name for item in items for name in item.options)
    copied = dict.fromkeys(name for item in items for name in item.columns)
    if options:
        note(f"Taken as options: {', '.join(options):.200}.")
    if copied:
        note(f"Copied to the replies: {', '.join(copied):.200}.")


def _answer(
    engine: EngineClient,
    items: list[BatchItem],
    settings: BatchSettings,
    replies: ReplyFile | ReplyPrinter,
    bar: Progress,
) -> int:
    """Adds a record for each item as its reply ends, and returns how many of them are errors."""
    failed = 0
    calls = (partial(_submit, engine, item, settings) for item in items)
    with closing(as_completed(calls, engine.status.max_sequences)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, Error):
                failed += 1
                _complain(f"line {items[index].line}: {outcome}")
            replies.add(settings.record(items[index], outcome))
            bar.advance(bar.task_ids[0])
    return failed


def _submit(engine: EngineClient, item: BatchItem, settings: BatchSettings) -> ReplyStream:
    if item.error:
        raise item.error
    prompt = item.prompt
    options = {**settings.options, **item.options}
    if isinstance(prompt, list):  # a conversation keeps a system prompt of its own
        system = options.pop("system")
        if system and prompt and isinstance(prompt[0], dict) and prompt[0].get("role") not in ("system", "developer"):
            prompt = [{"role": "system", "content": system}, *prompt]
    return engine.submit(prompt, options)


def _progress_bar(*, hidden: bool) -> Progress:
    errors = console(stderr=True)
    columns = TextColumn("Generating"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    is_shown = errors.is_terminal and not hidden
    return Progress(*columns, console=errors, transient=True, redirect_stdout=False, disable=not is_shown)


def _complain(text: str) -> None:
    console(stderr=True).print(printable(f"ds4mlx: {text}"), style="yellow", soft_wrap=True)
