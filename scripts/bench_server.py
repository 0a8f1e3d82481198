"""What the server adds to each token: `python scripts/bench_server.py [FOLDER]`.

A stand-in for the model yields a token every 2 ms, so that each is sent in a packet of its own, to a client in another
process. The same stand-in is also timed alone. FOLDER supplies config.json and tokenizer.json; the default is the demo.
"""

import argparse
import json
import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import ds4mlx
from ds4mlx.engine.events import Stats
from ds4mlx.sampling import SamplingParams
from ds4mlx.server.server import Server, Settings, listen
from tests.support.scripted_engine import ScriptedEngine, open_tokenizer

TOKENS = 1000
RUNS = 3
MESSAGES = [{"role": "user", "content": "Go on."}]
REQUESTS = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/responses": {"input": MESSAGES},
    "/v1/messages": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Go on.", "max_tokens": TOKENS},
}


def metronome(folder: Path) -> ScriptedEngine:
    """An engine that counts, so that its replies are no loop."""
    engine = ScriptedEngine(open_tokenizer(folder), context=1 << 20)
    engine.script = engine.tokenizer.encode(" ".join(f"Word {number}." for number in range(TOKENS)))[:TOKENS]
    engine.step_seconds = 0.002
    return engine


def ask(port: int, path: str) -> None:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, json.dumps(REQUESTS[path] | {"stream": True}))
    response = connection.getresponse()
    assert response.status == 200 and response.read().count(b"data: ") >= TOKENS // 2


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
    engine: Any = metronome(parser.parse_args().folder)
    alone = milliseconds_a_token(
        lambda: list(engine.session().decode([], SamplingParams(), Stats(), max_tokens=TOKENS))
    )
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
