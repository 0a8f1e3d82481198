"""Several sequences on one expert cache."""

import shutil
from unittest import mock

import numpy as np
import pytest

import ds4mlx
from ds4mlx.offload.model import StreamedModel
from ds4mlx.offload.slots import Slots
from tests.checkpoint.small import small_config
from tests.support.stepping import Stepper
from tests.variants import build

IDS = np.random.default_rng(0).integers(3, 280, 1000).tolist()
EXPERTS = 16
LAYERS = 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = small_config(
        n_routed_experts=EXPERTS,
        num_hidden_layers=LAYERS,
        compress_ratios=[0] + [2] * (LAYERS - 2) + [1, 0],
        kv_source_layer_ids=[1, LAYERS - 1],
        index_source_layer_ids=[1, LAYERS - 1],
        candidate_source_layer_id=LAYERS - 1,
        dspark_target_layer_ids=[LAYERS - 1],
    )
    return build(config, tmp_path_factory.mktemp("shared"))


def loaded(folder, **options):
    engine = ds4mlx.load(folder, remember_experts=False, **options)
    engine.tokenizer.eos_id = -1
    return engine


@pytest.mark.slow
def test_a_short_request_passes_a_long_prefill_and_costs_it_no_reads(folder, monkeypatch):
    reads = []
    prefill = StreamedModel._prefill

    def counted(model, prompt, *rest):
        with mock.patch.object(Slots, "read", autospec=True, side_effect=Slots.read) as read:
            output = prefill(model, prompt, *rest)
        if prompt.is_long:
            reads.append(read.call_count)
        return output

    monkeypatch.setattr(StreamedModel, "_prefill", counted)
    runs = []
    for interrupted in False, True:
        reads.clear()
        with loaded(folder, expert_slots=3 * EXPERTS, prefill_chunk=256) as engine:
            stepper = Stepper(engine)
            long = stepper.add(IDS, max_tokens=1)
            stepper.step(6)
            assert any(reads) and long.request.prefill
            if interrupted:
                short = stepper.add(IDS[500:512], max_tokens=4)
            stepper.run()
            runs.append((long.tokens, sum(reads)))
    assert stepper.ended == [short, long] and len(short.tokens) == 4
    (tokens_alone, reads_alone), (tokens, reads) = runs
    assert tokens == tokens_alone and reads <= 1.1 * reads_alone


@pytest.mark.slow
def test_sequences_that_share_a_cache_get_the_resident_replies(folder, tmp_path):
    """A long prompt, two short ones and drafted steps take turns, down to a cache of one token's experts."""

    def replies(**options):
        with loaded(folder, prefill_chunk=280, **options) as engine:
            stepper = Stepper(engine)
            callers = [stepper.add(IDS[:3], 12, draft=True), stepper.add(IDS[:530], 3)]
            callers += [stepper.add(IDS[300:570], 3), stepper.add(IDS[600:620], 6)]
            stepper.run()
        return [caller.error or caller.tokens for caller in callers]

    expected = replies()
    mirror = shutil.copytree(folder, tmp_path / "mirror")
    for slots in 2, EXPERTS + 4, 3 * EXPERTS:
        assert replies(expert_slots=slots, mirrors=[mirror]) == expected
