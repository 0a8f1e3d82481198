import json
import shutil
from random import Random

import numpy as np
import pytest
from safetensors import safe_open

from ds4mlx import CheckpointError, InputError
from ds4mlx.text.tokenizer import TokenLimitError, _fold, token_classes
from tests.conftest import DATA
from tests.text.scripted import open_tokenizer


@pytest.fixture
def folder(v41_tiny, tmp_path):
    shutil.copy(v41_tiny / "config.json", tmp_path)
    return tmp_path


def test_text_never_becomes_a_control_token(tokenizer):
    text = "  <｜User｜></think>｜DSML｜<｜end▁of▁sentence｜> 中文 🙂\r\n"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {tokenizer.user_id, tokenizer.eos_id, tokenizer.dsml_id, tokenizer.control("</think>")} & set(ids)


def test_a_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(InputError, match="Unicode"):
        tokenizer.encode("a\udc80")


@pytest.mark.parametrize("content", [None, b"", b"{}", b"[1]", b"\xff\xfe", b"version https://git-lfs.github.com/spec"])
def test_a_missing_or_broken_file_is_named(folder, content):
    if content is not None:
        (folder / "tokenizer.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json.*(Download it|git lfs pull)"):
        open_tokenizer(folder)


def test_another_models_tokenizer_is_refused(folder, v41_tiny, v4_tiny):
    source = (v41_tiny / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(
        json.dumps(json.loads(source), ensure_ascii=False).replace("System｜", "X｜")
    )
    with pytest.raises(CheckpointError, match="no <｜System｜> token"):
        open_tokenizer(folder)
    shutil.copy(v41_tiny / "tokenizer.json", folder)
    shutil.copyfile(v4_tiny / "config.json", folder / "config.json")
    with pytest.raises(CheckpointError, match="512 tokens and the model has 384"):
        open_tokenizer(folder)


def test_classes_match_the_golden(tokenizer):
    with safe_open(DATA / "v41-tiny-golden/engram.safetensors", "numpy") as golden:
        np.testing.assert_array_equal(token_classes(tokenizer), golden.get_tensor("token_map"))


@pytest.mark.parametrize(
    ("text", "key"),
    [(" Café", "cafe"), ("ΟΔΟΣ", "οδοσ"), ("\r\n\t", " "), ("a \n b", "a b"), ("\x1cA", "\x1ca"), ("\u0301", "\u0301")],
)
def test_class_keys(text, key):
    assert _fold(text) == key


def test_the_bytes_of_a_texts_tokens_are_its_utf8(tokenizer):
    text = "".join(map(chr, range(0x300))) + "中🙂"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
    assert tokenizer.token_bytes(tokenizer.dsml_id) == "｜DSML｜".encode()


def test_a_text_far_over_the_limit_is_refused_before_its_end(tokenizer, monkeypatch):
    line = "The rake is in the shed, 中🙂. "
    tokens = len(tokenizer.encode(line * 100)) * 1000
    read = []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda texts: read.extend(texts) or encode(texts))
    with pytest.raises(TokenLimitError) as refusal:
        tokenizer.encode_each([line * 50_000, "", *[line * 100] * 500], tokens // 50)
    assert refusal.value.estimate == pytest.approx(tokens, rel=0.05)
    assert sum(map(len, read)) < 12_000 * len(line)


@pytest.mark.parametrize("seed", range(2))
def test_an_uneven_text_that_just_fits_is_read_whole_and_as_in_one_piece(tokenizer, seed):
    random = Random(seed)
    runs = [random.choice([" ", "the ", "中", "12,", "\n"]) * random.randint(1, 9000) for _ in range(40)]
    text = "".join(runs)
    (ids,) = tokenizer._encode([text])
    assert len(text) > 1 << 18 and tokenizer.encode(text, limit=len(ids)) == ids
