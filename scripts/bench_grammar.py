"""Time what the grammar adds to each token of an agent's reply: its mask, and the hand-over to MLX.

    python scripts/bench_grammar.py MODEL [--tools 30]

MODEL is a folder with config.json and tokenizer.json; no weights are read. Times are of this thread's processor.
"""

import argparse
import json
import time
from pathlib import Path

import mlx.core as mx
import numpy as np

from ds4mlx.config import Config
from ds4mlx.grammar import reply_grammar
from ds4mlx.grammar.constraint import Constraint
from ds4mlx.text.prompt import encode_prompt
from ds4mlx.text.tokenizer import Tokenizer

EDIT = {"type": "object", "properties": {"old": {"type": "string"}, "new": {"type": "string"}}, "required": ["old"]}


def declare(number):
    properties = {
        "path": {"type": "string"},
        "content": {"type": "string"},
        "edits": {"type": "array", "items": EDIT},
        "mode": {"enum": ["append", "replace", f"mode{number}"]},
        f"limit{number}": {"type": "integer", "minimum": 1},
    }
    return {"name": f"tool_{number}", "parameters": {"type": "object", "properties": properties, "required": ["path"]}}


def reply_ids(tokenizer):
    """A sentence, a call that writes a file, and one with nested JSON."""
    mark = "｜DSML｜ " if tokenizer.config.generation.prompt_encoding == "v41" else "｜DSML｜"
    block = "calls" if mark.endswith(" ") else "tool_calls"
    lines = [line for line in Path(__file__).read_text().splitlines() if line.isascii()]
    edits = [{"new": line.upper(), "old": line} for line in lines[:20]]
    text = f"I will write the file, and then edit it.\n\n<{mark}{block}>\n"
    for name, arguments in {"tool_0": {"content": "\n".join(lines)}, "tool_1": {"edits": edits, "limit1": 3}}.items():
        text += f'<{mark}invoke name="{name}">\n'
        for key, value in ({"path": "notes.py"} | arguments).items():
            kind, spelt = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
            text += f'<{mark}parameter name="{key}" string="{kind}">{spelt}</{mark}parameter>\n'
        text += f"</{mark}invoke>\n"
    return [*tokenizer.native.encode(f"{text}</{mark}{block}>"), tokenizer.eos_id]


def step_milliseconds(grammar, ids, rows):
    constraint = Constraint(grammar)
    times = []
    for start in range(0, len(ids), rows):
        tokens = ids[start : start + rows]
        began = time.thread_time()
        allowed = constraint.allowed(constraint.legal(tokens[:-1]))
        mx.array(allowed)
        constraint.accept(tokens)
        times.append(1000 * (time.thread_time() - began))
        assert allowed[range(len(tokens)), tokens].all()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tools", type=int, default=30)
    args = parser.parse_args()
    tokenizer = Tokenizer(args.model, Config.from_dict(json.loads((args.model / "config.json").read_text())))
    prompt = encode_prompt(tokenizer, "Hi", think=False, tools=[declare(number) for number in range(args.tools)])
    for which in "first", "next":
        began = time.thread_time()
        grammar = reply_grammar(tokenizer, prompt, lenient=True)
        print(f"The {which} grammar of {args.tools} tools: {1000 * (time.thread_time() - began):,.0f} ms")
    ids = reply_ids(tokenizer)
    for label, rows in ("A token", 1), ("A step with 5 drafts", 6):
        times = step_milliseconds(grammar, ids, rows)
        median, high = np.quantile(times, [0.5, 0.99])
        print(
            f"{label}: median {median:.3f} ms, mean {np.mean(times):.3f}, 99th percentile {high:.2f} of {len(times):,}"
        )


if __name__ == "__main__":
    main()
