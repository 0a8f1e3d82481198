"""Where ds4mlx keeps things between runs. Callers create a folder when they first write to it."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """For what can be made again: tuning results, hot experts, prompt prefixes."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds4mlx"


def data_folder() -> Path:
    """For what belongs to the user: chats, input history, the last model."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "ds4mlx"
