"""Every kernel on its own examples: kernel = reference, and a row alone = a row in a step. The matvecs have more."""

import json

import mlx.core as mx
import pytest

from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.config import Config
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.launch import Launcher
from ds4mlx.metal.selfcheck import Call, batch_invariant_reference, fault_of, independent
from tests.goldens import DATA

slow = pytest.mark.slow
CONFIGS = {
    "v41-tiny": Config.from_dict(json.loads((DATA / "v41-tiny.json").read_text())),
    "v4-tiny": Config.from_dict(json.loads((DATA / "v4-tiny" / "config.json").read_text())),
    "v41": V41_FLASH,
    "v4": V4_FLASH,
}
OPS = {op.name: op for op in Ops("ops").all}
MATVECS = [name for name, op in OPS.items() if op.is_matmul]
OTHERS = [name for name in OPS if name not in MATVECS]  # tests/metal/ops has those, on a few tiles of each width


def check(op, config, rows, dtype):
    for args in op.examples(CONFIGS[config], rows, dtype):
        launcher = Launcher()
        whole = op.launch(launcher, *args)
        assert fault_of(op, whole, args) is None
        if op.row_args and 1 < rows <= 8:
            reference = batch_invariant_reference(op)
            assert independent(op, lambda *some, gpu=launcher: op.launch(gpu, *some), args, whole, [1])
            assert independent(op, reference, args, reference(*args), [1])


@pytest.mark.parametrize("name", OTHERS)
def test_a_verify_step_at_the_test_sizes(gpu, name):
    check(OPS[name], "v41-tiny", 6, mx.bfloat16)


@slow
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("config", ["v41-tiny", "v41"])
@pytest.mark.parametrize("name", OTHERS)
def test_1_6_and_8_rows(gpu, name, config, dtype):
    for rows in (6, 8) if OPS[name].row_args else (6,):  # each is compared with one row alone too
        check(OPS[name], config, rows, dtype)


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
@pytest.mark.parametrize("config", ["v4-tiny", "v4"])
@pytest.mark.parametrize("name", OTHERS)
def test_v4(gpu, name, config):
    check(OPS[name], config, 2, mx.bfloat16)


@slow
@pytest.mark.parametrize("name", [name for name in OTHERS if 9 in Call(OPS[name], ()).row_counts])
def test_a_prefill_chunk(gpu, name):
    check(OPS[name], "v41-tiny", 13, mx.bfloat16)
