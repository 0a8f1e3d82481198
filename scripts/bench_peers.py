"""ds4mlx beside mlx-lm and mlx-vlm, in one run and on one checkpoint. Needs `pip install -e '.[peers]'`.

    python scripts/bench_peers.py [--contexts 1K,4K] [--write]

The checkpoint is deep-narrow: the release's 40 layers, window, top-k and cache widths, with all else small. `--write`
puts the table and its chart into docs/internals. The runners take turns, so all three are in memory
together; the script first says how much that needs.
"""

import argparse
import itertools
import json
import multiprocessing
import platform
import re
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from ds4mlx.cli.commands.bench import lengths
from ds4mlx.units import format_bytes
from tests.support.costs.chart import chart
from tests.support.costs.contenders import MlxLm, MlxVlm, Ours, peers_kernels
from tests.support.costs.graphs import as_on_metal, build_seconds, launches
from tests.support.make_checkpoint import make_checkpoint

ROOT = Path(__file__).parents[1]
CONTEXTS = [1024, 4096, 16384, 65536, 262144]
FIXED_BYTES = 1.5e9  # two processes with their libraries and weights
BYTES_PER_TOKEN = 8e3  # the three caches and the peers' copies of theirs; at 256K the larger process peaked at 2.9 GB
CONTENDERS = Ours, MlxLm, MlxVlm


def settle(contender):
    """Two steps that are not counted, as a first one also makes tables and grows buffers. Ours cannot run here."""
    for _ in range(2):
        if isinstance(contender, Ours):
            contender.forget()
            build_seconds(lambda: contender.step(1))
            contender.forget()
        else:
            mx.eval(contender.step(1))


def traced(folder):
    """In a process of its own, as compiled functions remember their first trace, stand-ins and all."""
    contenders = [kind(folder, traced=True) for kind in CONTENDERS]
    counts = {6: [], 1: []}

    def build(contender):
        settle(contender)
        return build_seconds(lambda: contender.step(1))

    with as_on_metal(), peers_kernels():
        for rows, contender in itertools.product(counts, contenders):
            contender.fill(4096)
            settle(contender)
            if rows > 1 and isinstance(contender, MlxVlm):
                contender.cache[0].start_speculation(rows)
            counts[rows].append(launches(partial(contender.step, rows)).total())
            contender.fill(4096)
        return counts[1], counts[6], best_milliseconds(build, contenders, 50)


def step_seconds(contender):
    """The mean of a step that opens a pair and one that closes it. On a CPU, it is CPU time."""
    clock = time.perf_counter if mx.metal.is_available() else time.process_time
    started = clock()
    for _ in range(2):
        mx.eval(contender.step(1))
    return (clock() - started) / 2


def best_milliseconds(measure, contenders, rounds):
    """They take turns, so that all meet the same disturbances."""
    seconds = [[measure(contender) for contender in contenders] for _ in range(rounds)]
    return [1e3 * min(each) for each in zip(*seconds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--contexts", type=lengths, default=CONTEXTS, metavar="LIST")
    parser.add_argument("--rounds", type=int, default=12, help="of which each runner's best counts")
    args = parser.parse_args()
    needed = format_bytes(FIXED_BYTES + BYTES_PER_TOKEN * max(args.contexts))
    print(f"This needs about {needed} of free memory. Shorter --contexts need less.", flush=True)
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        make_checkpoint(json.loads((ROOT / "tests/data/deep-narrow.json").read_text()), folder := Path(name))
        one, six, host = pool.apply(traced, [folder])
        contenders = [kind(folder, traced=False) for kind in CONTENDERS]
        times = {}
        for context in args.contexts:
            for contender in contenders:
                contender.fill(context)
            times[context] = best_milliseconds(step_seconds, contenders, args.rounds)
    device = mx.device_info()["device_name"] if mx.metal.is_available() else f"{platform.machine()} CPU"
    rows = {
        "Launches a token at 4K (counted)": [f"{n:,}" for n in one],
        "Launches to verify 6 rows (counted)": [f"{n:,}" for n in six],
        "Host time to build a step, ms (measured)": [f"{ms:.1f}" for ms in host],
        **{f"Step at {n // 1024}K, ms (measured)": [f"{ms:,.0f}" for ms in times[n]] for n in times},
    }
    names = [f"{kind.name} {version(kind.name)}" for kind in CONTENDERS]
    lines = [f"| {device}, MLX {version('mlx')} | {' | '.join(names)} |", "|---|--:|--:|--:|"]
    print(table := "\n".join([*lines, *(f"| {label} | {' | '.join(cells)} |" for label, cells in rows.items())]))
    if args.write:
        page = ROOT / "docs/internals/performance.md"
        page.write_text(re.sub(r"(?s)(?<=<!-- peers -->\n).*(?=\n<!-- /peers -->)", table, page.read_text()))
        curves = {kind.name: {n: times[n][i] for n in times} for i, kind in enumerate(CONTENDERS)}
        title = f"Milliseconds a decode step: deep-narrow, {device} (measured)"
        page.with_name("step-time.svg").write_text(chart(title, "context, in tokens", curves))


if __name__ == "__main__":
    main()
