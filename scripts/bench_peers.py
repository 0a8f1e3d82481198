"""ds4mlx beside mlx-lm and mlx-vlm, in one run and on one checkpoint. Needs `pip install -e '.[peers]'`.

    python scripts/bench_peers.py [--write]

The checkpoint is deep-narrow: the release's 40 layers, window, top-k and cache widths, with all else small. `--write`
puts the table into docs/performance.md, and the chart beside it.
"""

import argparse
import json
import multiprocessing
import platform
import re
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from costs.chart import chart
from costs.contenders import MlxLm, MlxVlm, Ours, peers_kernels
from costs.graphs import as_on_metal, build_seconds, launches
from make_checkpoint import make_checkpoint

ROOT = Path(__file__).parents[1]
CONTEXTS = 1024, 4096, 16384, 65536, 262144
CONTENDERS = Ours, MlxLm, MlxVlm


def traced(kind, folder):
    """In a process of its own, as compiled functions remember their first trace, stand-ins and all."""
    contender, counts = kind(folder, traced=True), []
    with as_on_metal(), peers_kernels():
        for rows in 1, 6:
            contender.fill(4096)
            if rows > 1 and kind is MlxVlm:
                contender.cache[0].start_speculation(rows)
            counts.append(launches(lambda rows=rows: contender.step(rows)).total())
        seconds = []
        for _ in range(12):
            contender.fill(4096)
            seconds.append(build_seconds(lambda: contender.step(1)))
    return *counts, 1e3 * statistics.median(seconds[2:])


def step_milliseconds(contender, context):
    contender.fill(context)
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        mx.eval(contender.step(1))
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        make_checkpoint(json.loads((ROOT / "tests/data/deep-narrow.json").read_text()), folder := Path(name))
        counts = [pool.apply(traced, (kind, folder)) for kind in CONTENDERS]
        contenders = [kind(folder, traced=False) for kind in CONTENDERS]
        times = {context: [step_milliseconds(each, context) for each in contenders] for context in CONTEXTS}
    device = mx.device_info()["device_name"] if mx.metal.is_available() else f"{platform.machine()} CPU"
    one, six, host = zip(*counts, strict=True)
    rows = {
        "Launches a token at 4K (counted)": [f"{n:,}" for n in one],
        "Launches to verify 6 rows (counted)": [f"{n:,}" for n in six],
        "Host time to build a step, ms (measured)": [f"{ms:.1f}" for ms in host],
        **{f"Step at {n // 1024}K, ms (measured)": [f"{ms:,.0f}" for ms in times[n]] for n in CONTEXTS},
    }
    names = [f"{kind.name} {version(kind.name)}" for kind in CONTENDERS]
    lines = [f"| {device}, MLX {version('mlx')} | {' | '.join(names)} |", "|---|--:|--:|--:|"]
    print(table := "\n".join([*lines, *(f"| {label} | {' | '.join(cells)} |" for label, cells in rows.items())]))
    if args.write:
        page = ROOT / "docs/performance.md"
        page.write_text(re.sub(r"(?s)(?<=<!-- peers -->\n).*(?=\n<!-- /peers -->)", table, page.read_text()))
        curves = {kind.name: {n: times[n][i] for n in CONTEXTS} for i, kind in enumerate(CONTENDERS)}
        title = f"Milliseconds a decode step: deep-narrow, {device} (measured)"
        page.with_name("step-time.svg").write_text(chart(title, "context, in tokens", curves))


if __name__ == "__main__":
    main()
