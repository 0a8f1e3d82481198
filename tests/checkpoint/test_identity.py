"""Users' files are keyed on these digests, so no change to the code may move them."""

import dataclasses
import json
import shutil

import pytest

import ds4mlx
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.config import Config
from ds4mlx.hub import Model
from ds4mlx.kv_cache import container
from ds4mlx.tools.convert.recipe import Recipe
from tests.checkpoint.editing import edited_json, edited_tensors
from tests.goldens import DATA


def identities(folder):
    with Checkpoint(folder) as checkpoint:
        return checkpoint.identity_v1, checkpoint.identity


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("v4-tiny", ("ad5c3bc614a5d9eb5e057124ed3b5f56", "0192097c9c66abcb5d62d7fdd439cad0")),
        ("formats/converted-1", ("75fc4b7ad72fe878910331103eaa1434", "b6da1d4dea0faee615a1d15522ed0151")),
    ],
)
def test_the_digests_of_weights_are_pinned(folder, expected):
    assert identities(DATA / folder) == expected


def test_the_digests_of_state_are_pinned():
    with ds4mlx.load(DATA / "formats" / "converted-1", kernels="ops") as engine:
        assert engine._files.identity == "d1e1fee740ead2c64ba1dd27942b3fc6"


def test_a_new_field_or_class_name_changes_no_digest(small):
    renamed = dataclasses.make_dataclass("Renamed", [("added", int, 7)], bases=(Config,), frozen=True)
    with Checkpoint(small) as checkpoint:
        fields = [field.name for field in dataclasses.fields(Config) if field.init]
        checkpoint.config = renamed(**{name: getattr(checkpoint.config, name) for name in fields})
        assert (checkpoint.identity_v1, checkpoint.identity) == identities(small)


def test_vision_is_no_part_of_the_identity(small, scratch_copy):
    with edited_json(scratch_copy / "config.json") as config:
        config["vision_config"] = {"hidden_size": 8}
    with edited_tensors(scratch_copy) as tensors:
        tensors["vision.norm.weight"] = "BF16", [2], bytes(4)
    assert identities(scratch_copy) == identities(small)


@pytest.mark.parametrize("projection", ["w1", "w2", "w3"])
def test_a_fine_tune_of_one_expert_is_another_model(small, scratch_copy, projection):
    with edited_tensors(scratch_copy) as tensors:
        name = f"layers.1.ffn.experts.1.{projection}.weight"
        dtype, shape, data = tensors[name]
        tensors[name] = dtype, shape, data[::-1]
    assert identities(scratch_copy)[1] != identities(small)[1]


def cached_after_restoring(folder, path, **options):
    with ds4mlx.load(folder, kernels="ops", **options) as engine:
        session = engine.restore(path)
        return session.generate([*session.tokens, 5], max_tokens=1).stats.cached_tokens


def test_state_is_not_used_under_another_dtype(small, tmp_path):
    with ds4mlx.load(small, kernels="ops") as engine:
        (session := engine.session()).prefill(range(20, 40))
        session.save(tmp_path / "saved")
    assert cached_after_restoring(small, tmp_path / "saved") == 20
    assert cached_after_restoring(small, tmp_path / "saved", dtype="float32") == 0


@pytest.mark.slow
def test_state_is_used_only_while_the_kernels_that_made_it_are(small, tmp_path, gpu, caplog):
    with ds4mlx.load(small, kernels="metal") as engine:
        (session := engine.session()).prefill([20, 21, 22])
        session.save(path := tmp_path / "saved")
        assert engine.restore(path).generate([20, 21, 22, 5], max_tokens=1).stats.cached_tokens == 3
    with container.reading(path) as saved:
        assert "attend 1" in json.loads(saved.state().read("outline"))["kernels"]
    assert cached_after_restoring(small, path) == 0
    assert "kernels that this run does not use" in caplog.text


def as_version_0_1(out, source):
    with edited_json(out / "config.json") as config:
        config["ds4mlx"]["source"] = identities(source)[0]
        del config["ds4mlx"]["fit"]


def test_a_conversion_by_version_0_1_is_recognised(small, tmp_path):
    ds4mlx.convert(small, tmp_path)
    as_version_0_1(tmp_path, small)
    assert ds4mlx.convert(small, tmp_path).shards_to_write == 0


@pytest.mark.parametrize("earlier", [False, True])
def test_a_fitted_conversion_keeps_the_recipe_that_it_began_with(small, tmp_path, monkeypatch, earlier):
    begun = ds4mlx.convert(small, tmp_path, fit="64GB")
    if earlier:
        as_version_0_1(tmp_path, small)
    next(tmp_path.glob("model-00002*")).unlink()
    monkeypatch.setattr("ds4mlx.tools.convert.conversion.best_fit", lambda c, *_: Recipe.named("q2", c.config))
    finished = ds4mlx.convert(small, tmp_path, fit="64GB")
    assert (finished.recipe, finished.shards_to_write) == (begun.recipe, 1)
    if not earlier:
        with pytest.raises(ds4mlx.InputError, match="differs in"):
            ds4mlx.convert(small, tmp_path, fit="32GB")


def test_the_fingerprint_follows_every_write_and_survives_a_move(scratch_copy, tmp_path):
    with Checkpoint(scratch_copy) as checkpoint:
        opened = checkpoint.fingerprint
    moved = shutil.copytree(scratch_copy, tmp_path / "moved")
    (moved / "chat.safetensors").write_bytes(b"the user's own")
    assert Model(moved).fingerprint() == opened
    seen = {opened}
    for name in "model-00005-of-00008.safetensors", "config.json", "tokenizer.json":
        (moved / name).write_bytes((moved / name).read_bytes())
        seen.add(Model(moved).fingerprint())
    assert len(seen) == 4
