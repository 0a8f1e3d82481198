"""What the user is told about a reply: how far the prompt has been read, how fast the reply came, and why it ended."""

import time

from rich.text import Text

from ds4mlx.cli.ui.wording import duration
from ds4mlx.outputs import Progress, Reply, Stats
from ds4mlx.units import counted, format_bytes

BAR_CELLS = 20


class PrefillBar:
    """Times the prefill from its first report, so that cached tokens do not flatter the estimate."""

    def __init__(self, first: Progress) -> None:
        self._first = self._last = first
        self._start = self._now = time.monotonic()

    def update(self, progress: Progress) -> None:
        self._last = progress
        self._now = time.monotonic()

    def row(self) -> Text:
        done = self._last.done
        total = self._last.total
        filled = BAR_CELLS * done // max(total, 1)
        figures = f" {done:,} / {counted(total, 'token')}"
        if done > self._first.done and self._now - self._start > 1:
            figures += f" · {duration((total - done) * (self._now - self._start) / (done - self._first.done))} left"
        return Text.assemble(
            ("Reading ", "dim"), ("━" * filled, "cyan"), ("─" * (BAR_CELLS - filled), "dim"), (figures, "dim")
        )


def status_line(stats: Stats, context: int) -> str:
    parts = [f"{stats.tokens_per_second:.1f} tok/s"]
    if stats.drafted:
        parts.append(f"{stats.accepted / stats.drafted:.0%} of drafts kept")
    if stats.hit_rate is not None:
        parts.append(f"{stats.hit_rate:.0%} expert hits")
    parts.append(f"context {stats.prompt_tokens + stats.generated_tokens:,} / {context:,}")
    if stats.peak_memory:
        parts.append(format_bytes(stats.peak_memory))
    return " · ".join(parts)


def details(stats: Stats, context: int) -> list[tuple[str, str]]:
    """All of `stats`, as labelled rows."""
    prompt = f"{counted(stats.prompt_tokens, 'token')}, {stats.cached_tokens:,} cached"
    rows = [
        ("Prompt", f"{prompt}, {stats.prefill_seconds:.1f} s, {stats.prefill_tokens_per_second:.1f} tok/s"),
        (
            "Reply",
            f"{counted(stats.generated_tokens, 'token')} in {counted(stats.steps, 'step')}, "
            f"{stats.decode_seconds:.1f} s, {stats.tokens_per_second:.1f} tok/s",
        ),
    ]
    if stats.drafted:
        rows.append(("Drafts", f"{stats.accepted:,} of {stats.drafted:,} kept"))
    if stats.hit_rate is not None:
        rows.append(
            ("Experts", f"{stats.hit_rate:.1%} found in memory, {format_bytes(stats.bytes_read)} read from disk")
        )
    rows.append(("Context", f"{stats.prompt_tokens + stats.generated_tokens:,} of {counted(context, 'token')}"))
    rows.append(("Memory", f"{format_bytes(stats.peak_memory)} at the peak"))
    return rows


def early_end(reply: Reply, context: int, max_tokens: int | None) -> str | None:
    """Why the reply is not whole, if it is not."""
    if reply.finish_reason == "invalid_tool_call":
        return "The model wrote a tool call that cannot be read."
    if reply.answer_error:
        return reply.answer_error
    if reply.finish_reason != "length":
        return None
    if reply.finish_detail == "loop":
        return "The reply was stopped because the model kept repeating itself."
    if max_tokens is not None and reply.stats.generated_tokens >= max_tokens:
        return f"The reply stopped at the max-tokens limit of {max_tokens:,}."
    return f"The reply stopped because the context of {counted(context, 'token')} is full."
