import shutil

import pytest

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.checkpoint.schema import vision_schema


def test_the_release_has_263_tensors_in_its_tower_and_aligner():
    assert sum(name.startswith(("vision.", "aligner.")) for name in vision_schema(V41_FLASH)) == 263


@pytest.mark.parametrize("fault", ["missing", "cut off"])
def test_a_folder_without_its_tower_is_the_same_text_model(v41_vision, tmp_path, fault):
    with Checkpoint(v41_vision) as whole:
        assert whole.vision.keys() == vision_schema(whole.config).keys() != set()
        shard = shutil.copytree(v41_vision, tmp_path / "copy") / whole.vision["vision.norm.weight"].shard.path.name
        if fault == "missing":
            shard.unlink()
        else:
            shard.write_bytes(shard.read_bytes()[:-10])
        with Checkpoint(shard.parent) as text_only:
            assert not text_only.vision and not text_only.config.vision
            assert text_only.identity == whole.identity
