"""`ds4mlx generate --batch`: many prompts, answered together and written in order."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from typing import Any, cast

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ds4mlx.cli.batch_files import Line, Record, ReplyFile, ReplyPrinter, read_lines
from ds4mlx.cli.opening import shared_engine
from ds4mlx.cli.options import named_model, path
from ds4mlx.cli.ui.display import console, note, reply_document
from ds4mlx.cli.ui.wording import counted, printable
from ds4mlx.engine.batch import replies_as_completed
from ds4mlx.engine.machine import awake
from ds4mlx.engine.session import Options, Session
from ds4mlx.errors import InputError
from ds4mlx.outputs import Reply


def run(args: argparse.Namespace, options: dict[str, Any]) -> int:
    """`options` are the flags' arguments for `generate`, which a line's own override. Returns the exit status."""
    if args.launch and args.batch == "-":
        raise InputError("mlx.launch never ends standard input. Give --batch a file.")
    settings = {"model": named_model(args), "system": args.system, **options}
    lines = read_lines(None if args.batch == "-" else path(args.batch), settings)
    out = ReplyFile(args.out, lines) if args.out else None
    left = [line for line in lines if not (out and line.number in out.records)]
    errors = console(stderr=True)
    if len(left) < len(lines) and not args.quiet:
        note(f"{args.out} has {len(lines) - len(left):,} of the replies already.")
    if not left:
        return 0
    replies = out or ReplyPrinter(lines)
    failed = 0
    columns = TextColumn("Generating"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    hidden = args.quiet or not errors.is_terminal or (out is None and sys.stdout.isatty())
    bar = Progress(*columns, console=errors, transient=True, redirect_stdout=False, disable=hidden)
    with shared_engine(args, quiet=args.quiet) as engine, awake(), bar, closing(out) if out else nullcontext():
        task = bar.add_task("", total=len(lines), completed=len(lines) - len(left))
        new_session = cast(Callable[[], Session], engine.session)  # a server's has all that a batch uses
        calls = _calls(left, options, args.system)
        with closing(replies_as_completed(new_session, engine.concurrency, calls)) as outcomes:
            for index, outcome in outcomes:
                line = left[index]
                record = _record(line, outcome)
                if "error" in record:
                    failed += 1
                    errors.print(printable(f"ds4mlx: line {line.number}: {outcome}"), style="yellow", soft_wrap=True)
                replies.add(record)
                bar.advance(task)
    if failed:
        errors.print(f"ds4mlx: {counted(failed, 'line')} of {len(lines):,} could not be answered.", style="yellow")
    return 1 if failed else 0


def _calls(
    lines: list[Line], options: dict[str, Any], system: str | None
) -> Iterator[tuple[Any, Options] | InputError]:
    for line in lines:
        try:
            fields = line.parse()
            fields.pop("id", None)
            prompt = fields.pop("prompt" if "prompt" in fields else "messages")
            if unknown := sorted(fields.keys() - Options.__optional_keys__):
                raise InputError(f'{unknown[0]!r:.80} is not an option of generate. Put your own data under "id".')
            yield _with_system(prompt, system), cast(Options, options | fields)
        except InputError as error:
            yield error


def _with_system(prompt: Any, system: str | None) -> Any:
    """`--system` applies to a conversation that has no system prompt of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (system and isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        return prompt
    return messages if messages[0].get("role") == "system" else [{"role": "system", "content": system}, *messages]


def _record(line: Line, outcome: Reply | InputError) -> Record:
    record: Record = {"line": line.number, "digest": line.digest}
    try:
        fields = line.parse()
    except InputError:
        fields = {}
    if "id" in fields:
        record["id"] = fields["id"]
    return record | ({"error": str(outcome)} if isinstance(outcome, InputError) else reply_document(outcome))
