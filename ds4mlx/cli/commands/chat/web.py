"""`ds4mlx chat --web`: this process serves the page to its owner, in front of the engine that a chat would use.

So the page outlives a background server's idle exit, and the shared server never opens a saved chat.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds4mlx import chats, processes
from ds4mlx.chats import ChatFile, SavedChat
from ds4mlx.cli.opening import AnyEngine, cache_dirs
from ds4mlx.cli.options import command_options, generate_options, given_flags
from ds4mlx.cli.ui.display import note
from ds4mlx.cli.ui.wording import printable
from ds4mlx.options import GenerationOptions
from ds4mlx.server.guard import ENTER_PATH
from ds4mlx.server.page.calls import describe
from ds4mlx.server.page.owner import Entrance, SavedChats
from ds4mlx.server.server import PageServer, Settings, listen


def serve_page(
    args: argparse.Namespace,
    engine: AnyEngine,
    model: dict[str, Any],
    cache_dir: Path | None,
    resumed: SavedChat | None,
) -> None:
    """Open the page, and serve it until Ctrl-C. `model` is saved with each chat. With no `cache_dir`, nothing is."""
    entrance = Entrance()
    settings = Settings(port=0, api_key=entrance.key, secret=entrance.key, defaults=generate_options(args))
    flags = given_flags(args, GenerationOptions)
    start = describe(engine, settings.defaults) | {
        "blank": {"messages": chats.with_system([], command_options(args).system or ""), "settings": flags},
        "resume": resumed and resumed.name,
        "saves": cache_dir is not None,
    }
    calls: dict[str, Callable[..., Any]] = {ENTER_PATH: entrance.enter, "/page/start": lambda: start}
    if cache_dir:
        saved = SavedChats(model, flags, lambda: {cache_dir, *cache_dirs(engine)})
        calls |= {f"/page/chats/{call.__name__}": call for call in (saved.search, saved.open, saved.save, saved.delete)}
        if resumed and args.system is not None:
            ChatFile(resumed).write(chats.with_system(resumed.messages, args.system), resumed.notes)
    with listen(settings) as listener:
        server = PageServer(engine, listener, settings, calls)
        link = f"{server.url}/#{entrance.ticket}"
        print(f"The chat with {printable(engine.name)} is at {link}", flush=True)
        note("That link admits one browser. Ctrl-C ends the page.")
        _open_in_browser(link)
        server.run()


def _open_in_browser(link: str) -> None:
    """Another process calls `webbrowser`, which forks and may wait. A pipe keeps the link out of its arguments."""
    command = [sys.executable, "-I", "-c", "import webbrowser; webbrowser.open(input())"]
    opener = processes.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    threading.Thread(target=opener.communicate, args=(link.encode(),), name="ds4mlx-browser", daemon=True).start()
