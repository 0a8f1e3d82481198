"""What happens only on a GPU, reached here by standing in for one."""

from types import SimpleNamespace

import mlx.core as mx

from ds4mlx.layers.module import _compiled


def test_a_trace_runs_without_python_and_made_again_after_a_drop():
    calls, ops = [], SimpleNamespace(dropped={}, collected=None)
    replay = _compiled(lambda x: calls.append(len(x)) or mx.cumsum(x), ops)
    assert [replay(mx.array([1, n])).tolist() for n in range(3)] == [[1, 1], [1, 2], [1, 3]]
    assert calls == [2, 2]  # once for the self-checks, and once to be traced
    ops.dropped["route"] = "wrong"
    for rows in 2, 2, 9, 9:
        replay(mx.ones(rows, mx.int32))
    assert calls == [2, 2, 2, 9, 9]
