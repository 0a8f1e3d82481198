"""The verdict of `check_memory.py`, for the plan whose run docs/internals/performance.md reports."""

from types import SimpleNamespace

from check_memory import complaint

PLAN = SimpleNamespace(budget=SimpleNamespace(bytes=16e9), total=15.9e9, items={"scratch": 2.3e9})


def test_unused_scratch_passes_and_a_peak_that_is_too_high_or_too_low_does_not():
    assert complaint(13.5e9, PLAN) is None and complaint(16e9, PLAN) is None
    assert "over the budget" in complaint(16.1e9, PLAN)
    assert "under 90%" in complaint(12e9, PLAN)
