"""The tables of plans in the README and the manual."""

import pytest

import plan_tables


@pytest.mark.slow
def test_the_tables_are_current(hollow):
    for page, text in plan_tables.updated_pages(hollow).items():
        assert page.read_text() == text, "run `python scripts/plan_tables.py`"
