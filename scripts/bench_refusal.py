"""What it costs to refuse a 16 MB request that is over the context: `python scripts/bench_refusal.py [FOLDER]`.

Each kind of body goes to a server in a process of its own, which meanwhile streams a scripted reply to another client.
FOLDER supplies config.json and tokenizer.json; the default is the demo.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import threading
import time
from collections.abc import Callable
from http.client import HTTPConnection
from itertools import count, pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ds4mlx.hub import DEMO
from ds4mlx.server.server import Server, Settings, listen
from tests.support.scripted_engine import ScriptedEngine, open_tokenizer

BYTES = 16_000_000
CHAT = "/v1/chat/completions"


def filled(piece: Callable[[int], Any]) -> list[Any]:
    """The pieces that make up BYTES of JSON."""
    pieces = []
    size = 0
    for number in count():
        if size >= BYTES:
            break
        block = [piece(number * 1000 + offset) for offset in range(1000)]
        size += len(json.dumps(block if not isinstance(block[0], str) else "".join(block), ensure_ascii=False).encode())
        pieces += block
    return pieces


def message(piece: Callable[[int], str]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": "".join(filled(piece))}]}


def call(piece: Callable[[int], str]) -> dict[str, Any]:
    function = {"name": "write", "arguments": json.dumps({"text": "".join(filled(piece))}, ensure_ascii=False)}
    return {"messages": [{"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}]}


BODIES: dict[str, Callable[[], dict[str, Any]]] = {
    "prose": lambda: message(lambda n: f"The gardener put rake number {n} back into the shed, and went home. "),
    "prose with emoji": lambda: message(lambda n: f"The gardener put rake {n} back into the shed 🙂 and went home. "),
    "CSV": lambda: message(lambda n: f"{n},{n * 7919 % 10007},{n % 97}.{n % 89},2026-12-{n % 28 + 1:02}\n"),
    "Chinese": lambda: message(lambda n: f"园丁把第{n}把耙子放回了棚子里。"),
    "one word": lambda: message(lambda n: "abcdefghijklmnopqrstuvwxyz"[n % 23 :]),
    "a call's argument": lambda: call(lambda n: f"The gardener put rake {n} back into the shed 🙂 and went home. "),
    "short messages": lambda: {"messages": filled(lambda n: {"role": "user", "content": str(n)})},
    "messages of a line": lambda: {"messages": filled(lambda n: {"role": "user", "content": f"Rake {n}. " * 12})},
    "token ids": lambda: {"prompt": filled(lambda n: 300 + n % 200)},
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def serve(folder: Path, context: int, pipe: Connection) -> None:
    """Sends its port, and after a message the growth of its peak memory and its CPU time."""
    engine: Any = ScriptedEngine(open_tokenizer(folder), context)
    engine.script = engine.tokenizer.encode("And so on. ") * 10_000
    engine.step_seconds = 0.02
    settings = Settings(port=0)
    with listen(settings) as listener:
        threading.Thread(target=Server(engine, listener, settings).run, daemon=True).start()
        memory = peak_megabytes()
        seconds = time.process_time()
        pipe.send(listener.getsockname()[1])
        pipe.recv()
        pipe.send((peak_megabytes() - memory, time.process_time() - seconds))


def measure(port: int, body: bytes) -> tuple[float, float]:
    """The seconds until the refusal, and the longest pause in another client's stream."""
    other = HTTPConnection("127.0.0.1", port)
    other.request("POST", "/v1/completions", json.dumps({"prompt": "Go on.", "max_tokens": 30_000, "stream": True}))
    stream = other.getresponse()
    start = time.perf_counter()
    arrivals = [start]
    refused = threading.Event()

    def listen_in() -> None:
        while stream.readline() and not refused.is_set():
            arrivals.append(time.perf_counter())

    listener = threading.Thread(target=listen_in)
    listener.start()
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions" if body.startswith(b'{"prompt') else CHAT, body)
    reply = connection.getresponse().read()
    end = time.perf_counter()
    refused.set()
    listener.join()
    other.close()
    assert b"prompt is too long" in reply, reply[:300]
    return end - start, max(later - earlier for earlier, later in pairwise([*arrivals, end]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DEMO)
    parser.add_argument("--context", type=int, default=1 << 20)
    parser.add_argument("--only", action="append", choices=BODIES)
    args = parser.parse_args()
    processes = multiprocessing.get_context("forkserver")  # whose children do not inherit this one's peak memory
    print(f"{'body':<20} seconds  CPU seconds  more MB  longest pause")
    for name in args.only or BODIES:
        ours, theirs = processes.Pipe()
        server = processes.Process(target=serve, args=(args.folder, args.context, theirs))
        server.start()
        try:
            body = json.dumps(BODIES[name](), ensure_ascii=False).encode()
            seconds, pause = measure(ours.recv(), body)
            ours.send(None)
            megabytes, used = ours.recv()
        finally:
            server.kill()
            server.join()
        print(f"{name:<20} {seconds:7.2f} {used:12.2f} {megabytes:8.0f} {pause:14.2f}")


if __name__ == "__main__":
    main()
