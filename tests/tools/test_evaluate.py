import dataclasses
import json
import shutil
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx import InputError, ResourceError
from ds4mlx.cli import main
from ds4mlx.tools import evaluate as module
from ds4mlx.tools.evaluate import evaluate
from tests.checkpoint.small import small_config
from tests.support.make_checkpoint import make_checkpoint

TEXT = "Café <｜User｜> 中文,\nand one more line.\n"


@pytest.fixture(scope="module")
def q2(small, tmp_path_factory):
    return ds4mlx.convert(small, tmp_path_factory.mktemp("q2"), "q2").out


def log_probabilities(folder, context):
    with ds4mlx.load(folder) as engine:
        ids, bos = engine.tokenizer.encode(TEXT), engine.tokenizer.bos_id
        runs = (ids[start : start + context] for start in range(0, len(ids), context))
        logits = np.concatenate([engine.session().logits([bos, *run[:-1]]) for run in runs], dtype=np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True)), ids


def test_the_figures_are_those_of_the_models_own_logits(small, q2, monkeypatch):
    monkeypatch.setattr(module, "_ROWS", 15)
    result = evaluate(q2, TEXT, small, context=20)
    (ours, ids), (theirs, _) = (log_probabilities(folder, 20) for folder in (q2, small))
    assert result.tokens == len(ids) > 40 and len(ids) % 20 <= 8  # the last passage is a step
    for perplexity, model in (result.perplexity, ours), (result.against.perplexity, theirs):
        assert perplexity == pytest.approx(np.exp(-model[np.arange(len(ids)), ids].mean()), rel=1e-4)
    assert result.against.kl == pytest.approx((np.exp(theirs) * (theirs - ours)).sum(-1).mean(), rel=1e-3)
    assert result.against.top_token_agreement == np.mean(ours.argmax(-1) == theirs.argmax(-1)) < 1


def test_a_model_is_at_no_distance_from_itself_and_one_is_loaded_at_a_time(small, monkeypatch):
    before, held = mx.get_active_memory(), []

    def load(*arguments, **options):
        held.append(mx.get_active_memory() - before)
        return ds4mlx.load(*arguments, **options)

    monkeypatch.setattr(module, "load", load)
    result = evaluate(small, TEXT, small, max_tokens=12)
    assert dataclasses.astuple(result.against) == (result.perplexity, 0, 0, 1) and result.tokens == 12
    assert len(held) == 2 and max(held) < 100_000


@pytest.mark.slow
def test_memory_holds_no_more_than_a_few_rows_of_the_releases_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_ROWS", 16)
    make_checkpoint(small_config(vocab_size=129_280), tmp_path)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert evaluate(tmp_path, "x" * 448, tmp_path).tokens == 448
    assert mx.get_peak_memory() - before < 448 * 129_280 * 4  # which one model's logits alone would take


def test_what_cannot_work_is_refused_before_any_model_loads(small, v41_tiny, monkeypatch):
    monkeypatch.setattr(module, "load", None)
    for arguments, options, words in [
        ((" \n",), {}, "text is empty"),
        ((small,), {}, "must be a str"),
        ((TEXT,), {"max_tokens": 0}, "max_tokens must"),
        ((TEXT,), {"context": 1}, "context must"),
        ((TEXT, v41_tiny), {}, "different vocabularies"),
    ]:
        with pytest.raises(InputError, match=words):
            evaluate(small, *arguments, **options)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(ResourceError, match=r"--max-tokens.*TMPDIR"):
        evaluate(small, TEXT)


def test_the_command_reads_a_file_as_windows_saves_it(small, q2, tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    command = ["eval", str(q2), "--text", str(path), "--against", str(small)]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == {"model": q2.name} | dataclasses.asdict(evaluate(q2, TEXT, small))
    assert main(command) == 0 and f"{report['against']['kl']:.3g} nats" in capsys.readouterr().out
    path.write_text("\n")
    assert main(command) == 1 and f"{path} is empty" in capsys.readouterr().err
