"""An agent's variants start from what they have in common with its first prompt."""

import pytest

import ds4mlx
from ds4mlx.text.prompt import likely_branch_points
from tests.support.scripted import encode_prompt

RULES = "".join(f"Rule {number}. " for number in range(170))


def opencode(date="Tuesday", task="Starts general or explore.", question="Hi"):
    """The arguments of a request in the shape of OpenCode's. A subagent has no task tool."""
    descriptions = {"bash": "Runs.", "task": task, "write": "Writes a file. " * 9}
    tools = [{"name": name, "description": text} for name, text in descriptions.items() if text]
    system = f"{RULES}\n<env>\n  Today's date: {date}\n</env>"
    return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": question}], "tools": tools}


def test_they_are_before_the_environment_and_before_the_task_tool(tokenizer):
    ids = encode_prompt(tokenizer, **opencode()).ids
    date, task = (tokenizer.decode(ids[place:]) for place in likely_branch_points(tokenizer, ids))
    assert date.startswith("<env>") and task.startswith('{"name": "task"')


def test_a_users_message_and_a_short_system_prompt_have_none(tokenizer):
    assert not likely_branch_points(tokenizer, encode_prompt(tokenizer, f"{RULES}\n<env>").ids)
    assert not likely_branch_points(tokenizer, encode_prompt(tokenizer, RULES, system="Hi\n<env>").ids)


@pytest.mark.slow
def test_the_first_subagent_plan_and_new_day_each_start_from_their_branch_point(small):
    with ds4mlx.load(small) as engine:
        date, task = likely_branch_points(engine.tokenizer, encode_prompt(engine.tokenizer, **opencode()).ids)
        variants = opencode(), opencode(task=None), opencode(task="Starts explore."), opencode(date="Wednesday")
        first, subagent, plan, tomorrow = (
            ds4mlx.generate(engine, max_tokens=1, **variant).stats.cached_tokens for variant in variants
        )
    assert (first, subagent, tomorrow) == (0, task, date) and plan >= task
