"""Prefill's work: how much the GPU gets at once, what invariance adds, and what an M5's tensor units take."""

import io

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import ds4mlx
from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.metal.ops.matmul import PrefillMatmul
from ds4mlx.metal.ops.matvec import native_linear
from ds4mlx.offload.slots import Slots
from tests.budgets.test_costs import prefill
from tests.offload.test_streaming import spy
from tests.support.costs.graphs import Graph, as_on_metal
from tests.support.costs.traced import flops, glue_bytes, hollow_runner
from tests.variants import build, v41

FLOPS_PER_BYTE = 75  # what an M5 Max's tensor units can do while it copies a byte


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


@pytest.mark.mac(dry=True)
def test_a_short_streamed_turn_reads_no_whole_layer(mac, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    config = v41(n_routed_experts=64)
    with ds4mlx.load(build(config, tmp_path), kernels="metal", expert_slots=150) as engine:
        reads = spy(monkeypatch, Slots, "read")
        engine.session().hidden_states(range(20, 24))
    chosen = 4 * 2 * 3  # at most, by four tokens in three layers
    assert 0 < len(reads) <= 2 * chosen < 64  # as many again may be read ahead


@pytest.mark.slow
def test_invariance_adds_under_a_twentieth_to_a_32k_prompt(monkeypatch):
    """Against MLX's own products of just the prompt's rows. Nothing else is padded."""
    with as_on_metal():
        invariant = prefill(hollow_runner(V41_FLASH), 0, 32_767)
        monkeypatch.setattr(PrefillMatmul, "_product", lambda _, *args: native_linear(*args))
        plain = prefill(hollow_runner(V41_FLASH), 0, 32_767)
    added = flops(invariant, V41_FLASH) - flops(plain, V41_FLASH)
    copied = glue_bytes(invariant) - glue_bytes(plain)
    assert 0 < added + FLOPS_PER_BYTE * copied <= 0.05 * flops(plain, V41_FLASH)


@pytest.mark.slow
def test_an_m5_does_a_128k_prompt_on_its_tensor_units(monkeypatch):
    def uses_tensor_units(node):
        """MLX's products do if x is bfloat16 and has whole blocks of columns."""
        by_mlx = node.flops and node.inputs[0].dtype == mx.bfloat16 and node.inputs[0].shape[-1] % 64 == 0
        return by_mlx or node.name.startswith("tensor_")

    monkeypatch.setattr(mx.metal, "is_nax_available", lambda: True)
    with as_on_metal():
        traced = prefill(hollow_runner(V41_FLASH), 0, 131_072)
    nodes = [node._replace(name=node.name.removeprefix("tensor_")) for node in traced.nodes if uses_tensor_units(node)]
    fast = flops(Graph(nodes), V41_FLASH)
    others = flops(Graph([node for node in traced.nodes if not uses_tensor_units(node)]), V41_FLASH)
    mixers = sum(2 * node.inputs[0].size * node.inputs[1].shape[0] for node in traced.named("hc_project"))
    assert fast >= 0.95 * (fast + others + mixers)
