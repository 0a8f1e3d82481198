"""An engine whose tokens follow a script, with the real prompt encoder and reply parser around them.

The last message is the script. "say JSON" answers that string, "stall" never ends its prefill, "ramble" never ends its
answer, "hang TEXT" gets stuck after that text in capitals, "warn" logs a notice, "fail" loses its disk, and anything
else is answered with a description of the prompt.
Run this file with a checkpoint's folder, for its tokenizer, and then a ds4mlx command line.
"""

import itertools
import json
import logging
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path

import ds4mlx
from ds4mlx.cli import main
from ds4mlx.cli.commands.chat.transcript import split_images
from ds4mlx.config import Config
from ds4mlx.outputs import Done, Progress, Reply, Stats
from ds4mlx.text.prompt import encode_prompt
from ds4mlx.text.reply import ReplyParser
from ds4mlx.text.tokenizer import Tokenizer


class ScriptedEngine(AbstractContextManager):
    name = "scripted"

    def __init__(self, folder, pause=0.0):
        self.tokenizer = Tokenizer(folder, Config.from_dict(json.loads((folder / "config.json").read_text())))
        self.pause = pause  # after each token
        self.requests = []

    def load(self, source, **options):
        self.source, self.options = source, options
        self.is_demo, self.context = source is None, options.get("context", 100_000)
        return self

    def session(self):
        return ScriptedSession(self)

    def restore(self, path):
        return ScriptedSession(self)

    def count_tokens(self, prompt):
        return len(encode_prompt(self.tokenizer, prompt).ids)

    def __exit__(self, *exception):
        pass


class ScriptedSession:
    def __init__(self, engine):
        self.engine = engine
        self.stats = Stats()

    def save(self, path):
        pass

    def stream_generate(self, messages, *, think=True, tools=None, max_tokens=None, **options):
        engine, script = self.engine, split_images(messages[-1]["content"])[1]
        engine.requests.append((messages, {"think": think, **options}))
        prompt = encode_prompt(engine.tokenizer, messages, think=think, tools=tools)
        room = engine.context - len(prompt.ids)
        if room <= 0:
            raise ds4mlx.ContextError(f"The prompt has {len(prompt.ids)} tokens, too many for the context.")
        stats = self.stats = Stats(prompt_tokens=len(prompt.ids), drafted=10, accepted=8, peak_memory=96 * 10**9)
        yield Progress(0, len(prompt.ids))
        while script == "stall":
            yield Progress(len(prompt.ids) // 2, len(prompt.ids))
            time.sleep(0.02)
        parser, ids = ReplyParser(engine.tokenizer, prompt), []
        for token in itertools.islice(self._tokens(messages, think), min(room, max_tokens or room)):
            ids.append(token)
            stats.generated_tokens, stats.steps, stats.decode_seconds = len(ids), len(ids), len(ids) / 25
            yield from parser.push(token)
            time.sleep(engine.pause)
        yield from parser.finish(ended=ids[-1] == engine.tokenizer.eos_id)
        yield Done(Reply(parser.text, parser.reasoning, parser.tool_calls, parser.finish_reason, ids, stats))

    def _tokens(self, messages, think):
        encode, script = self.engine.tokenizer.native.encode, split_images(messages[-1]["content"])[1]
        if think:
            yield from encode("Let me see.</think>")
        if script.startswith("say "):
            yield from encode(json.loads(script.removeprefix("say ")))
        elif script == "ramble":
            yield from (token for n in itertools.count() for token in encode(f"ramble {n}\n"))
        elif script.startswith("hang "):
            yield from encode(script.removeprefix("hang ").upper() + " .")
            while True:
                time.sleep(0.02)
        elif script == "warn":
            yield from encode("before the notice\nand ")
            logging.getLogger("ds4mlx").warning("a notice")
            yield from encode("after it")
        elif script == "fail":
            yield from encode("half an answer ")
            raise ds4mlx.CheckpointError("The disk is gone.")
        else:
            yield from encode(f"messages={len(messages)} lines={len(script.splitlines())} last={script[-20:]!r}")
        yield self.engine.tokenizer.eos_id


def command(folder, *arguments):
    return [sys.executable, "-P", __file__, str(folder), *map(str, arguments)]


if __name__ == "__main__":
    ds4mlx.load = ScriptedEngine(Path(sys.argv[1]), pause=0.0003).load
    sys.exit(main(sys.argv[2:]))
