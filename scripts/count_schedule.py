"""Count the launches, waves and command buffers of V4.1-Flash's decode steps. It needs no GPU and no weights.

python scripts/count_schedule.py

Steps with streamed experts are counted on a narrow model with the release's 40 layers, whose counts are the same. The
host's CPU time to build them is measured there too.
"""

import json
import tempfile
from contextlib import nullcontext
from pathlib import Path

import ds4mlx
from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.engine.runner import Segment
from tests.support.costs.graphs import as_on_metal, build_seconds, graph
from tests.support.costs.schedule import schedule
from tests.support.costs.traced import cache_at, hollow_runner, made_up_routing, step_graph
from tests.support.make_checkpoint import make_checkpoint

NARROW = Path(__file__).parents[1] / "tests" / "data" / "deep-narrow.json"
CONTEXT = 4097  # its token closes a pair in the layers that compress
REPEATS = 60


def count_resident() -> None:
    with as_on_metal():
        runner = hollow_runner(V41_FLASH)
        print("one token at 4K:       ", schedule(step_graph(runner, CONTEXT)))
        print("one token at 128K:     ", schedule(step_graph(runner, 131_072)))
        print("six tokens at 4K:      ", schedule(step_graph(runner, CONTEXT, rows=6)))
        print("eight sequences at 4K: ", schedule(step_graph(runner, CONTEXT, sequences=8)))
        cache = cache_at(runner, CONTEXT)
        cache.tokens.append(5)
        print("a draft:               ", schedule(graph(lambda: runner.draft(cache))))


def opened(folder: Path, **options):
    return ds4mlx.load(folder, kernels="metal", remember_experts=False, **options)


def count_streamed(folder: Path) -> None:
    for missing in 0, 8, 40:
        with opened(folder, expert_slots=600) as engine, as_on_metal():
            executor = engine.apply(lambda executor: executor)
            with made_up_routing(executor.expert_caches, missing):
                print(f"streamed, {missing:2} layers miss:", schedule(step_graph(executor.runner, CONTEXT)))


def host_seconds(executor, guessing: bool) -> float:
    segments = [Segment(cache_at(executor.runner, CONTEXT), [5])]
    caches = executor.expert_caches
    with made_up_routing(caches, guessing=guessing) if caches else nullcontext():
        return build_seconds(lambda: executor.runner.step(segments))


def time_host(folder: Path) -> None:
    """The kinds take turns and each one's best time counts, as other work may share the machine."""
    with opened(folder) as resident, opened(folder, expert_slots=600) as streamed, as_on_metal():
        kinds = {
            "resident": (resident, False),
            "streamed, all hits": (streamed, False),
            "the same, just after a miss": (streamed, True),
        }
        best = dict.fromkeys(kinds, float("inf"))
        for _ in range(REPEATS):
            for name, (engine, guessing) in kinds.items():
                best[name] = min(best[name], host_seconds(engine.apply(lambda executor: executor), guessing))
    for name, seconds in best.items():
        print(f"host time, {name}: {1000 * seconds:.1f} ms ({seconds / best['resident']:.2f} times)")


def main() -> None:
    count_resident()
    with tempfile.TemporaryDirectory() as folder:
        make_checkpoint(json.loads(NARROW.read_text()), Path(folder))
        count_streamed(Path(folder))
        time_host(Path(folder))


if __name__ == "__main__":
    main()
