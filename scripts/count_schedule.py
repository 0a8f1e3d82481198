"""Count the launches, waves and command buffers of V4.1-Flash's decode steps. It needs no GPU and no weights.

python scripts/count_schedule.py
"""

from ds4mlx.checkpoint.releases import V41_FLASH
from tests.support.costs.graphs import as_on_metal, graph
from tests.support.costs.schedule import schedule
from tests.support.costs.traced import cache_at, hollow_runner, step_graph


def main() -> None:
    with as_on_metal():
        runner = hollow_runner(V41_FLASH)
        print("one token at 8K:       ", schedule(step_graph(runner, 8192)))
        print("one token at 128K:     ", schedule(step_graph(runner, 131_072)))
        print("six tokens at 8K:      ", schedule(step_graph(runner, 8192, rows=6)))
        print("eight sequences at 8K: ", schedule(step_graph(runner, 8192, sequences=8)))
        cache = cache_at(runner, 8192)
        cache.tokens.append(5)
        print("a draft:               ", schedule(graph(lambda: runner.draft(cache))))


if __name__ == "__main__":
    main()
