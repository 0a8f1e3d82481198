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

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine, generate, generate_batch, stream_generate
    from ds4mlx.engine.events import Done, Event, Progress, Reply, Stats
    from ds4mlx.engine.loading import load
    from ds4mlx.engine.memory.plan import Plan
    from ds4mlx.engine.session import Options, Session
    from ds4mlx.images.sources import image_part
    from ds4mlx.text.events import Reasoning, Text, TokenLogprob, ToolCall
    from ds4mlx.tools.convert import Conversion, Recipe, convert

__version__ = "0.2.0"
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
    "Options",
    "Plan",
    "Progress",
    "RankError",
    "Reasoning",
    "Recipe",
    "Reply",
    "ResourceError",
    "Session",
    "SessionFileError",
    "Stats",
    "Text",
    "TokenLogprob",
    "ToolCall",
    "convert",
    "generate",
    "generate_batch",
    "image_part",
    "load",
    "stream_generate",
]

# Imported on first use, so that `ds4mlx --help` does not wait for MLX.
_HOMES = {
    "engine.engine": ("Engine", "generate", "generate_batch", "stream_generate"),
    "engine.events": ("Done", "Event", "Progress", "Reply", "Stats"),
    "engine.loading": ("load",),
    "engine.memory.plan": ("Plan",),
    "engine.session": ("Options", "Session"),
    "images.sources": ("image_part",),
    "text.events": ("Reasoning", "Text", "TokenLogprob", "ToolCall"),
    "tools.convert": ("Conversion", "Recipe", "convert"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ds4mlx.{home}"), name)
    raise AttributeError(f"module 'ds4mlx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
