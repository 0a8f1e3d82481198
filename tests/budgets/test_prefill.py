"""The work that a prefill hands the GPU at once, which macOS kills if it takes too long."""

import io

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import ds4mlx


def evaluations(session, length, monkeypatch):
    """The number of pending operations at each evaluation of a prefill."""

    def counting(evaluate):
        def call(*trees):
            arrays = [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]
            graph = io.StringIO()
            mx.export_to_dot(graph, *arrays)
            counts.append(graph.getvalue().count("label"))
            evaluate(*trees)

        return call

    counts = []
    with monkeypatch.context() as patch:
        for name in "eval", "async_eval":
            patch.setattr(mx, name, counting(getattr(mx, name)))
        session.logits([20 + position % 200 for position in range(length)])
    return counts


@pytest.mark.parametrize("slots", [None, 4], ids=["resident", "streamed"])
def test_no_evaluation_holds_more_than_a_layer_of_a_chunk(small, monkeypatch, slots):
    with ds4mlx.load(small, kernels="ops", prefill_chunk=32, expert_slots=slots) as engine:
        short = evaluations(engine.session(shared=False), 2 * 32, monkeypatch)
        long = evaluations(engine.session(shared=False), 6 * 32, monkeypatch)
    assert max(long) <= 1.1 * max(short)
    assert sum(long) > 2 * sum(short)
    assert max(long) < sum(long) / 6 / 2  # of six chunks and three unequal layers
