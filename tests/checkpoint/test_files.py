"""Each way in which a download goes wrong gets one message, with the file and the remedy."""

import os
import random
import struct

import pytest

from ds4mlx import CheckpointError, load
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.cli import main
from tests.checkpoint.editing import INDEX, edited_json

SHARD = "model-00004-of-00008.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7389759008\n"


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        load(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def header(text):
    return struct.pack("<Q", len(text)) + text + bytes(64)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (SHARD, None, "is missing. Finish the download"),
        (SHARD, lambda data: data[:-1], "is cut off"),
        (SHARD, lambda data: data[:100], "is cut off"),
        (SHARD, lambda data: b"", "is cut off"),
        (SHARD, lambda data: POINTER, "git lfs pull"),
        (SHARD, lambda data: b"GGUF" + data, "is a GGUF file"),
        (SHARD, lambda data: b"<!DOCTYPE html><title>404</title>", "is not a safetensors file"),
        (SHARD, lambda data: bytes(len(data)), "damaged header"),
        (SHARD, lambda data: header(b"[1]"), "damaged header"),
        (SHARD, lambda data: header(b'{"a":{"dtype":"U8","shape":[4],"data_offsets":[0,5]}}'), "damaged header"),
        (SHARD, lambda data: header(b'{"a":{"dtype":"U8","shape":[4],"data_offsets":[-4,0]}}'), "damaged header"),
        ("config.json", None, "is missing"),
        ("config.json", lambda data: data[:-20], "is not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: POINTER, "git lfs pull"),
        ("config.json", lambda data: b'{"model_type": "llama"}', "'llama'"),
        (INDEX, lambda data: data[:-20], "is not valid JSON"),
        (INDEX, lambda data: b'{"weight_map": {"a": 1}}', "weight_map"),
        ("tokenizer.json", None, "is missing"),
        ("tokenizer.json", lambda data: data[:-20], "again"),
        ("tokenizer.json", lambda data: POINTER, "git lfs pull"),
    ],
)
def test_a_broken_file_is_named(scratch_copy, tmp_path, capsys, name, change, words):
    path = scratch_copy / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    message = refusal(scratch_copy)
    assert str(path) in message and words in message
    for command, *options in ("generate", "-p", "Hello"), ("convert", str(tmp_path / "out")):
        assert main([command, str(scratch_copy), *options]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith(f"ds4mlx: error: {path}") and words in line


@pytest.mark.parametrize("name", ["../outside.safetensors", "/tmp/x.safetensors", "..", "a\0b"])
def test_the_index_cannot_point_outside_the_folder(scratch_copy, name):
    with edited_json(scratch_copy / INDEX) as index:
        index["weight_map"]["embed.weight"] = name
    assert "not a file in the model's own folder" in refusal(scratch_copy)


def test_what_is_not_a_model_folder_is_named(scratch_copy, tmp_path):
    assert "There is no folder" in refusal(tmp_path / "absent")
    assert "is a file. Name the folder" in refusal(scratch_copy / SHARD)
    (tmp_path / "Q2.GGUF").write_bytes(b"GGUF")
    assert "Q2.GGUF is a GGUF file" in refusal(tmp_path)
    assert "Q2.GGUF is a GGUF file" in refusal(tmp_path / "Q2.GGUF")


def test_a_dangling_link_is_a_missing_shard(scratch_copy):
    (scratch_copy / SHARD).unlink()
    (scratch_copy / SHARD).symlink_to("gone")
    assert f"{SHARD} is missing" in refusal(scratch_copy)


def test_what_editors_and_the_finder_leave_makes_no_difference(scratch_copy, small):
    config = scratch_copy / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    (scratch_copy / f"._{SHARD}").write_bytes(b"\0\5\x16\7")
    (scratch_copy / INDEX).unlink()
    assert Checkpoint(scratch_copy).identity == Checkpoint(small).identity


def test_a_changed_byte_in_a_header_is_refused_or_harmless(scratch_copy, small):
    path, rng = scratch_copy / SHARD, random.Random(0)
    data, expected = path.read_bytes(), Checkpoint(small).identity
    refused = 0
    for _ in range(100):
        at = rng.randrange(8 + struct.unpack_from("<Q", data)[0])
        path.write_bytes(data[:at] + bytes([rng.choice(b'0123456789-.,"[]{}eI\xff')]) + data[at + 1 :])
        try:
            assert Checkpoint(scratch_copy).identity == expected
        except CheckpointError:
            refused += 1
    assert refused > 80


def test_no_descriptor_stays_open(small):
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with Checkpoint(small) as checkpoint:
        assert checkpoint.identity
        assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208
