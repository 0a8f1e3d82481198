"""What a step with streamed experts hands the GPU. The release's layers decide these counts, and its widths do not."""

import pytest

import ds4mlx
from ds4mlx.offload.slots import Slots
from tests.support.costs.graphs import as_on_metal
from tests.support.costs.schedule import schedule
from tests.support.costs.traced import step_graph


@pytest.mark.parametrize(
    ("misses", "launches", "waves", "buffers"),
    [(False, 1050, 820, 175), (True, 1130, 900, 215)],
    ids=["all hits", "hits and misses in every layer"],
)
def test_a_streamed_step(deep_narrow, monkeypatch, misses, launches, waves, buffers):
    monkeypatch.setattr(Slots, "is_whole", lambda _, slot: not (misses and slot % 2))
    monkeypatch.setattr(Slots, "unpin", lambda _: None)  # what a trace has pinned cannot be evaluated
    with ds4mlx.load(deep_narrow, kernels="metal", expert_slots=300) as engine, as_on_metal():
        step = schedule(step_graph(engine._executor.runner, 4097))
    assert step.launches <= launches and step.waves <= waves and len(step.buffers) <= buffers
