"""`convert --dense-bits`: which matrices shrink, what that costs, and that they run on our own kernels."""

import json

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx import convert
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.cli import main
from ds4mlx.tools.convert import shard_writer
from tests.support.costs.graphs import as_on_metal
from tests.support.costs.traced import step_graph
from tests.tools.convert.test_running import run, same


@pytest.fixture(scope="module")
def conversions(small, tmp_path_factory):
    return {bits: convert(small, tmp_path_factory.mktemp("dense"), dense_bits=bits) for bits in (6, 5, 4)}


def test_only_the_large_matrices_of_the_backbone_change(small, conversions):
    with Checkpoint(small) as source, Checkpoint(conversions[5].out) as output:
        changed = {name: matrix.format for name, matrix in output.matrices.items()}
        changed = {name: format for name, format in changed.items() if format != source.matrices[name].format}
    assert {format[:2] for format in changed.values()} == {("affine", 5)}
    assert {name.split(".", 2)[-1] for name in changed} == {
        *("head", "engram.wkv", "attn.wq_a", "attn.wq_b", "attn.wkv", "attn.wo_a", "attn.wo_b"),
        *("ffn.shared_experts.w1", "ffn.shared_experts.w2", "ffn.shared_experts.w3"),
    }
    assert set(conversions[5].errors) == {"dense"}
    assert "Dense weights and the head: 5-bit" in (conversions[5].out / "README.md").read_text()


@pytest.mark.parametrize("model", ["small", "v4_tiny"])
def test_a_matrix_with_tiled_scales_is_converted_right_in_many_bands(request, model, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "_BAND", 3000)
    source = request.getfixturevalue(model)
    name = "layers.1.attn.wq_b"
    with Checkpoint(source) as before, Checkpoint(convert(source, tmp_path, dense_bits=6).out) as after:
        assert before.matrices[name].tile[0] < before.matrices[name].rows
        exact, rounded = (Weights(checkpoint).matrix(name).dequantize() for checkpoint in (before, after))
    assert mx.square(rounded - exact).sum() < 0.001 * mx.square(exact).sum()


def test_each_bit_less_makes_about_four_times_the_error(conversions):
    six, five, four = (conversion.errors["dense"] for conversion in conversions.values())
    assert 0 < 3 * six < five < four / 3 < 0.003


def test_eval_reports_the_cost(small, conversions, tmp_path, capsys):
    def kl(bits):
        arguments = [conversions[bits].out, "--text", tmp_path / "text", "--against", small, "--json"]
        assert main(["eval", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)["against"]["kl"]

    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 2)
    assert 0 < kl(6) < kl(4)


def test_a_step_leaves_no_product_to_mlx(conversions):
    with ds4mlx.load(conversions[5].out, kernels="metal") as engine, as_on_metal():
        assert step_graph(engine._executor.runner, 64, 6).flops == 0


def test_another_width_in_the_same_folder_is_refused(small, conversions, capsys):
    out = str(conversions[6].out)
    assert main(["convert", str(small), out, "--dense-bits", "6"]) == 0
    assert "Recipe native with 6-bit dense weights" in capsys.readouterr().out
    for flags in [], ["--dense-bits", "4"]:
        assert main(["convert", str(small), out, *flags]) == 1
        assert "differs in dense bits" in capsys.readouterr().err


@pytest.mark.parametrize("bits", [8, 3, 0, "4", 4.0, True])
def test_other_widths_are_refused(small, tmp_path, bits):
    with pytest.raises(ds4mlx.InputError, match="6, 5 or 4 bits"):
        convert(small, tmp_path, dense_bits=bits)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [6, 5, 4])
def test_on_the_kernels_drafting_and_streaming_change_nothing(conversions, gpu, bits):
    folder = conversions[bits].out
    resident = run(folder, kernels="metal", dtype="float32")
    assert same(resident, run(folder, kernels="metal", dtype="float32", expert_slots=8))
    assert mx.abs(resident[0] - run(folder, kernels="ops", dtype="float32")[0]).mean() < 0.02
