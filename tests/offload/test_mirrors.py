"""Other copies of a model share the reads, change no token, and may vanish."""

import os
import shutil

import pytest

import ds4mlx
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.cli import main
from ds4mlx.offload.mirrors import open_mirrors

PROMPT = list(range(3, 23))
OPTIONS = {"seed": 0, "max_tokens": 10, "draft": False}


@pytest.fixture
def mirror(small, tmp_path):
    return shutil.copytree(small, tmp_path / "mirror")


def shard_of_experts(small, mirror):
    with ds4mlx.load(small) as engine:
        return mirror / engine.checkpoint.experts["layers.1.ffn.experts"][0].w1.parts[0].shard.path.name


@pytest.mark.slow
def test_a_mirror_shares_the_reads_and_its_loss_costs_a_warning_and_no_token(small, mirror, caplog):
    with ds4mlx.load(small) as engine:
        expected = ds4mlx.generate(engine, PROMPT, **OPTIONS).token_ids
    with ds4mlx.load(small, expert_slots=4, mirrors=str(mirror), remember_experts=False) as engine:
        own, mirrored = engine._executor.expert_caches.loader.disks
        (cache,) = engine._executor.expert_caches.all
        fetch = cache.fetch

        def unplug_in_mid_reply(layer, keys):
            if cache.usage.misses > 5 and mirror.exists():
                assert own.bytes_read and mirrored.bytes_read
                mirror.rename(mirror.with_name("unplugged"))
            return fetch(layer, keys)

        cache.fetch = unplug_in_mid_reply
        assert engine.session(shared=False).generate(PROMPT, **OPTIONS).token_ids == expected
        del cache.fetch
        engine.session(shared=False).generate(PROMPT, **OPTIONS)
        (warning,) = caplog.messages
        assert f"without the mirror {mirror}" in warning

        mirror.with_name("unplugged").rename(mirror)
        before = mirrored.bytes_read
        for _ in range(2):  # it is looked for when a reply ends
            assert engine.session(shared=False).generate(PROMPT, **OPTIONS).token_ids == expected
        assert mirrored.bytes_read > before


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (os.unlink, "it has no {}"),
        (lambda path: os.truncate(path, 99), "its {} has 99 bytes"),
        (flip_a_bit, "its {} holds other"),
    ],
)
def test_a_mirror_that_differs_is_refused_by_name(small, mirror, damage, complaint):
    damage(shard := shard_of_experts(small, mirror))
    with pytest.raises(ds4mlx.CheckpointError, match=f"{mirror} is not a copy .*{complaint.format(shard.name)}"):
        ds4mlx.load(small, expert_slots=4, mirrors=[mirror])


def test_what_is_no_second_copy_is_refused(small, mirror, tmp_path):
    (links := tmp_path / "links").mkdir()
    for file in small.iterdir():
        (links / file.name).symlink_to(file)
    (loop := tmp_path / "loop").symlink_to(loop)
    for mirrors, complaint in (
        ([small], "own folder"),
        ([links], "links to them"),
        ([loop], "Cannot open .*loop"),
        ([mirror / "config.json"], "is a file"),
        ([mirror, mirror], "twice"),
        (3, "must be a path"),
        (["gone"], "no folder .*gone"),
    ):
        with pytest.raises(ds4mlx.Error, match=complaint):
            ds4mlx.load(small, mirrors=mirrors)


def test_the_flag_may_be_repeated(small, mirror, capsys):
    assert main(["generate", str(small), "-p", "Hi", "--mirror", str(mirror), "--mirror", str(mirror)]) == 1
    assert "named twice" in capsys.readouterr().err


def test_every_byte_of_a_mirror_is_compared_once(small, mirror):
    with Checkpoint(small) as checkpoint:
        shard = mirror / min(shard.path.name for shard in checkpoint.expert_shards)
        with shard.open("ab") as file:  # in both copies, far more than a start could afford to sample
            file.truncate(20 << 20)
    copy = shutil.copytree(mirror, mirror.with_name("copy"))
    reports = []
    with Checkpoint(copy) as checkpoint:
        open_mirrors(checkpoint, [mirror], lambda *report: reports.append(report))
        assert reports[-1][2] == 2 * sum(shard.size for shard in checkpoint.expert_shards)
        open_mirrors(checkpoint, [mirror], lambda *report: pytest.fail("It was hashed again."))
        flip_a_bit(shard)
        with pytest.raises(ds4mlx.CheckpointError, match=f"{shard.name} holds other bytes"):
            open_mirrors(checkpoint, [mirror])
