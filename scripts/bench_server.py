"""What the server adds to each token: `python scripts/bench_server.py [FOLDER]`.

A stand-in for the model yields a token every 2 ms, so that each is sent in a packet of its own, to a client in another
process. The same stand-in is also timed alone. FOLDER supplies config.json and tokenizer.json; the default is the demo.
"""

import argparse
import json
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import ds4mlx
from ds4mlx.config import Config
from ds4mlx.server.server import Server, Settings, listen
from ds4mlx.text.tokenizer import Tokenizer

TOKENS = 1000
RUNS = 3
MESSAGES = [{"role": "user", "content": "Go on."}]
REQUESTS = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/responses": {"input": MESSAGES},
    "/v1/messages": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Go on.", "max_tokens": TOKENS},
}


class Metronome:
    """As much of an engine, and of a session, as the server uses."""

    name = "metronome"
    context = 1 << 20

    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder, Config.from_dict(json.loads((folder / "config.json").read_text())))
        self._tokens = list(islice(cycle(self.tokenizer.encode("Each word of this is sent alone. ")), TOKENS))

    def session(self) -> "Metronome":
        return self

    def decode(self, *args: Any, **options: Any) -> Iterator[int]:
        for token in self._tokens:
            time.sleep(0.002)
            yield token


def ask(port: int, path: str) -> None:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, json.dumps(REQUESTS[path] | {"stream": True}))
    response = connection.getresponse()
    assert response.status == 200 and response.read().count(b"data: ") >= TOKENS


def milliseconds_a_token(run: Callable[[], object]) -> tuple[float, float]:
    """Elapsed time, and CPU time over all of this process's threads: each the least of several runs."""
    elapsed = []
    used = []
    for _ in range(RUNS):
        start = time.perf_counter()
        cpu = time.process_time()
        run()
        elapsed.append(time.perf_counter() - start)
        used.append(time.process_time() - cpu)
    return min(elapsed) * 1000 / TOKENS, min(used) * 1000 / TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(ds4mlx.__file__).parent / "demo")
    engine: Any = Metronome(parser.parse_args().folder)
    alone = milliseconds_a_token(lambda: list(engine.decode()))
    settings = Settings(port=0)
    with listen(settings) as listener, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        server = Server(engine, listener, settings)
        port = listener.getsockname()[1]
        worker = threading.Thread(target=server.run)
        worker.start()
        try:
            print(f"{'ms added to a token':<22} elapsed    CPU")
            for path in REQUESTS:
                submit = partial(client.submit, ask, port, path)
                elapsed, used = milliseconds_a_token(lambda submit=submit: submit().result())
                print(f"{path:<22} {elapsed - alone[0]:7.3f} {used - alone[1]:6.3f}")
        finally:
            server.stop()
            worker.join()


if __name__ == "__main__":
    main()
