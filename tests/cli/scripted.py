"""A `load` for commands that gives the real engine over the scripted executor. The last message is the script.

"say JSON" answers that string, "stall" never ends its prefill, "ponder" never ends its reasoning, "ramble" never ends
its answer, "hang TEXT" gets stuck after that text in capitals, "warn" logs a notice, "fail" loses its disk, and
anything else is answered with a description of the prompt.
Run this file with a checkpoint's folder, for its tokenizer, and then a ds4mlx command line.
"""

import itertools
import json
import logging
import sys
import time
from pathlib import Path

import ds4mlx
from ds4mlx.chats import split_images
from ds4mlx.cli import main
from ds4mlx.options import GenerationOptions
from tests.support.scripted import ScriptedEngine, sampled


class ScriptedLoader:
    """Remembers the last `source` and `options` that were loaded, and each request's messages and options."""

    def __init__(self, folder, step_seconds=0.0):
        self.folder = folder
        self.step_seconds = step_seconds
        self.requests = []
        self.engines = []

    def load(self, source, **options):
        self.source, self.options = source, options
        engine = _MessageScriptedEngine(self.folder, options.get("context", 100_000))
        engine.requests = self.requests
        engine.executor.step_seconds = self.step_seconds
        self.engines.append(engine)
        return engine

    def close(self):
        for engine in self.engines:
            engine.close()


class _MessageScriptedEngine(ScriptedEngine):
    def submit(self, messages, options):
        given = GenerationOptions.of(options).given()
        given.pop("cache_tag", None)
        self.requests.append((messages, given))
        words = split_images(messages[-1]["content"])[1]
        streams = []
        self.executor.hold_prefill = words == "stall"
        self.executor.samples = words == "ponder"
        self.script = lambda _: self._tokens(words, len(messages), given.get("think", True), streams)
        streams.append(super().submit(messages, options))
        return streams[0]

    def _tokens(self, words, count, think, streams):
        def encode(text):
            return sampled(self.tokenizer, text)

        if words == "ponder":
            yield from (token for n in itertools.count() for token in encode(f"thought {n}\n"))
        if think:
            yield from encode("Let me see.</think>")
        if words.startswith("say "):
            yield from encode(json.loads(words.removeprefix("say ")))
        elif words == "ramble":
            yield from (token for n in itertools.count() for token in encode(f"ramble {n}\n"))
        elif words.startswith("hang "):
            yield from encode(words.removeprefix("hang ").upper() + " .")
            while not (streams and streams[0].ended):
                time.sleep(0.02)
        elif words == "warn":
            yield from encode("before the notice\nand ")
            logging.getLogger("ds4mlx").warning("a notice")
            yield from encode("after it")
        elif words == "fail":
            yield from encode("half an answer ")
            raise ds4mlx.CheckpointError("The disk is gone.")
        else:
            yield from encode(f"messages={count} lines={len(words.splitlines())} last={words[-20:]!r}")
        yield from itertools.repeat(self.tokenizer.eos_id)


def command(folder, *arguments):
    return [sys.executable, "-m", "tests.cli.scripted", str(folder), *map(str, arguments)]


if __name__ == "__main__":
    ds4mlx.load = ScriptedLoader(Path(sys.argv[1]), step_seconds=0.0003).load
    sys.exit(main(sys.argv[2:]))
