"""DeepSeek-V4.1-Flash on Apple Silicon.

import ds4mlx

with ds4mlx.load("v4.1") as engine:
    print(ds4mlx.generate(engine, "Why is the sky blue?"))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ds4mlx.errors import (
    CheckpointError,
    ContextError,
    DownloadError,
    Error,
    InputError,
    KernelError,
    RankError,
    ResourceError,
    SessionFileError,
)
from ds4mlx.outputs import Done, Event, Progress, Reasoning, Reply, Stats, Text, TokenLogprob, ToolCall

if TYPE_CHECKING:
    from ds4mlx.attachments import file_parts, image_part
    from ds4mlx.client import connect
    from ds4mlx.engine.engine import Engine
    from ds4mlx.engine.loading import load
    from ds4mlx.engine.memory.plan import Plan
    from ds4mlx.engine.session import Session
    from ds4mlx.streams import ReplyStream, generate, generate_batch, stream_generate
    from ds4mlx.tools.convert import Conversion, Recipe, convert

__version__ = "0.3.0"
__all__ = [
    "CheckpointError",
    "ContextError",
    "Conversion",
    "Done",
    "DownloadError",
    "Engine",
    "Error",
    "Event",
    "InputError",
    "KernelError",
    "Plan",
    "Progress",
    "RankError",
    "Reasoning",
    "Recipe",
    "Reply",
    "ReplyStream",
    "ResourceError",
    "Session",
    "SessionFileError",
    "Stats",
    "Text",
    "TokenLogprob",
    "ToolCall",
    "connect",
    "convert",
    "file_parts",
    "generate",
    "generate_batch",
    "image_part",
    "load",
    "stream_generate",
]

# Imported on first use, so that `ds4mlx --help` does not wait for MLX.
_HOMES = {
    "client": ("connect",),
    "engine.engine": ("Engine",),
    "engine.loading": ("load",),
    "engine.memory.plan": ("Plan",),
    "engine.session": ("Session",),
    "attachments": ("file_parts", "image_part"),
    "streams": ("ReplyStream", "generate", "generate_batch", "stream_generate"),
    "tools.convert": ("Conversion", "Recipe", "convert"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ds4mlx.{home}"), name)
    raise AttributeError(f"module 'ds4mlx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
