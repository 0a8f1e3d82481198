"""What a layer promises beyond its maths: mypy sees all of it, and its weights stay as they were loaded."""

import re
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.layers.module import _compiled
from ds4mlx.metal.dispatch import Ops

PROGRAM = """
from ds4mlx.kv_cache.state import LayerCache
from ds4mlx.models.block import ForwardState
from ds4mlx.models.model import Model

def use(model: Model, state: ForwardState, caches: list[LayerCache]) -> None:
    block = model.layers[0]
    x = model.hidden_states(state)
    block(state, caches, 1)
    block.ffn.shared_experts(x)
    model.ops.linear(x, model.head.matrix, x.dtype)

    model.prefech(0, state)  # attr-defined
    block.attn.wq_c(x)  # attr-defined
    block.ffn.gate.biass = x  # attr-defined
    block(state, caches)  # call-arg
    model.head(state)  # arg-type
    block.ffn.shared_experts(x, x)  # call-arg
    block.ffn.shared_experts(state)  # arg-type
    model.ops.linear(x, x, x.dtype)  # arg-type
"""


@pytest.mark.slow
def test_mypy_catches_a_misspelt_attribute_or_a_wrong_argument(tmp_path):
    """The shared expert's call is compiled and `ops.linear` is dispatched, so both wrappers keep their types."""
    root = Path(__file__).parents[2]
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    report = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    found = {(int(line), code) for line, code in re.findall(r"program.py:(\d+): error: .*\[(.+)\]", report.stdout)}
    planted = {(number, line.split("# ")[1]) for number, line in enumerate(PROGRAM.splitlines(), 1) if "# " in line}
    assert found == planted, report.stdout + report.stderr


def test_replacing_weights_is_refused(small):
    with ds4mlx.load(small) as engine:
        head = engine._executor.runner.model.head
        with pytest.raises(TypeError, match="cannot be replaced"):
            head.update(head.parameters())


def test_a_trace_runs_without_python_and_is_made_again_after_a_kernel_is_dropped():
    calls = []
    ops = Ops("ops")
    replay = _compiled(lambda x: calls.append(len(x)) or mx.cumsum(x), ops)
    assert [replay(mx.array([1, n])).tolist() for n in range(3)] == [[1, 1], [1, 2], [1, 3]]
    assert calls == [2, 2]  # once for the self-checks, and once to be traced
    ops.dropped["route"] = "wrong"
    for rows in 2, 2, 9, 9:
        replay(mx.ones(rows, mx.int32))
    assert calls == [2, 2, 2, 9, 9]
