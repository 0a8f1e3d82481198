"""Every kernel on its own examples: kernel = reference, and a row alone = a row in a step. The matvecs have more."""

import json
from dataclasses import replace

import mlx.core as mx
import pytest

from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.config import Config
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.launch import Launcher
from ds4mlx.metal.selfcheck import Call, batch_invariant_reference, fault_of, independent, prefill_reference
from tests.goldens import DATA

slow = pytest.mark.slow
CONFIGS = {
    "v41-tiny": Config.from_dict(json.loads((DATA / "v41-tiny.json").read_text())),
    "v4-tiny": Config.from_dict(json.loads((DATA / "v4-tiny" / "config.json").read_text())),
    "v41": replace(V41_FLASH, vocab_size=2000),  # the whole vocabulary takes long, and has a test of its own
    "v4": replace(V4_FLASH, vocab_size=2000),
}
OPS = {op.name: op for op in Ops("ops").all}
MATVECS = [name for name, op in OPS.items() if op.is_matmul]
OTHERS = [name for name in OPS if name not in MATVECS]  # tests/metal/ops has those, on a few tiles of each width


def check(op, config, rows, dtype):
    for args in op.examples(CONFIGS[config], rows, dtype):
        launcher = Launcher()
        whole = op.launch(launcher, *args)
        assert fault_of(op, whole, args) is None
        if op.row_args:
            reference = batch_invariant_reference(op) if rows <= 8 else prefill_reference(op)
            assert independent(op, lambda *some, gpu=launcher: op.launch(gpu, *some), args, whole, [1])
            assert independent(op, reference, args, reference(*args), [1])


@pytest.mark.parametrize("name", OTHERS)
def test_a_verify_step_at_the_test_sizes(gpu, name):
    check(OPS[name], "v41-tiny", 6, mx.bfloat16)


@slow
@pytest.mark.parametrize(("config", "rows"), [("v41", 8), ("v4", 2)])
@pytest.mark.parametrize("name", OTHERS)
def test_the_released_sizes_in_float32(gpu, name, config, rows):
    """The tolerance is tightest in float32. The next test has these sizes in bfloat16."""
    check(OPS[name], config, rows, mx.float32)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, "v41-tiny") for name in OTHERS),
        *(pytest.param(name, config, marks=slow) for name in OTHERS for config in ("v41", "v4")),
    ],
)
def test_no_kernel_is_blamed_on_inputs_with_outliers(gpu, monkeypatch, name, config):
    if gpu:
        monkeypatch.setattr(gpu, "orders", list(gpu.orders)[:1])
    op = OPS[name]
    for example in op.examples(CONFIGS[config], 6, mx.bfloat16):
        args = Call(op, example).heavy_tailed(6)
        assert fault_of(op, op.launch(Launcher(), *args), args) is None


@slow
@pytest.mark.parametrize("name", [name for name in OTHERS if 9 in Call(OPS[name], ()).row_counts])
def test_a_prefill_chunk(gpu, name):
    check(OPS[name], "v41-tiny", 13, mx.bfloat16)


@slow
def test_the_markov_chain_on_the_whole_vocabulary(gpu, monkeypatch):
    if gpu:
        monkeypatch.setattr(gpu, "orders", list(gpu.orders)[:1])
    op = OPS["markov_chain"]
    *_, args = op.examples(V41_FLASH, 1, mx.bfloat16)
    assert fault_of(op, op.launch(Launcher(), *args), args) is None
