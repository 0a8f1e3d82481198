"""The drafter's own copy of the head."""

import ds4mlx
from ds4mlx.dspark import drafter


def test_a_4_bit_head_still_drafts_well_changes_no_token_and_is_planned_for(monkeypatch):
    def run():
        with ds4mlx.load() as engine:
            reply = ds4mlx.generate(engine, "Who are you?", seed=0, max_tokens=12, draft=True)
            return reply, engine._executor.runner.drafter.head, engine.plan.items["drafter"]

    exact, head, planned = run()
    monkeypatch.setattr(drafter, "_LARGE_HEAD", 0)
    coarse, copy, planned_with_copy = run()
    assert coarse.token_ids == exact.token_ids and coarse.stats.accepted >= 0.6 * exact.stats.accepted > 0
    assert copy.format.bits == 4 and copy.shape == head.shape and planned_with_copy == planned + copy.nbytes
