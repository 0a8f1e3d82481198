"""What clients' messages and tools become."""

import jsonschema
import pytest

from ds4mlx.errors import InputError
from ds4mlx.text.content import plain_text
from ds4mlx.text.conversation import read_chat_messages, tool_result
from ds4mlx.text.tools import choose_tools, read_tools


def read(*messages):
    return read_chat_messages(list(messages))[0]


def texts(*messages):
    return [plain_text(message.parts) for message in read(*messages)]


@pytest.mark.parametrize("text", ["<think>\nHm.\n</think>\n\nYes.", " <think>Hm.</think>Yes."])
def test_a_leading_think_block_is_the_reasoning(text):
    apart = read({"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."})
    for content in text, [{"type": "text", "text": text}]:
        assert read({"role": "assistant", "content": content}) == apart


@pytest.mark.parametrize(
    ("role", "text"),
    [("assistant", "Write <think>a</think>."), ("assistant", "<think> opens it."), ("user", "<think>a</think>b")],
)
def test_other_think_tags_stay_text(role, text):
    assert texts({"role": role, "content": text}) == [text]


def test_speakers_keep_their_names():
    said = [{"role": "user", "name": name, "content": "Hi"} for name in ("Ann", "Bo")]
    replies = [{"role": "assistant", "name": name, "content": "Hello"} for name in ("coder", "critic")]
    result = {"role": "tool", "name": "read", "content": "A file"}
    assert texts(*said, replies[0], result) == ["Ann: Hi", "Bo: Hi", "Hello", "A file"]
    assert texts(*replies) == ["coder: Hello", "critic: Hello"]


def test_a_failed_call_says_so_even_with_no_output():
    assert plain_text(tool_result("", "1", is_error=True).parts) == "[The call failed.]"
    assert texts({"role": "tool", "content": "Denied", "is_error": True}) == ["[The call failed.]\n\nDenied"]


@pytest.mark.parametrize(
    ("declaration", "kind", "arguments"),
    [
        ({"type": "shell", "environment": {"type": "local"}}, "shell", {"commands": ["ls"], "timeout_ms": 5}),
        ({"type": "local_shell"}, "local_shell", {"type": "exec", "command": ["ls"], "env": {}}),
        ({"type": "apply_patch"}, "apply_patch", {"type": "create_file", "path": "a", "diff": "+b"}),
        ({"type": "bash_20250124", "name": "bash"}, "function", {"command": "ls"}),
        ({"type": "text_editor_20250728", "name": "edit"}, "function", {"command": "view", "path": "/a"}),
        ({"type": "memory_20250818", "name": "memory"}, "function", {"command": "rename", "old_path": "/a"}),
        ({"type": "computer_20250124", "name": "computer"}, "function", {"action": "scroll", "coordinate": [1, 2]}),
    ],
)
def test_a_tool_that_an_api_defines_is_described_to_the_model(declaration, kind, arguments):
    (tool,) = read_tools([declaration])
    assert (tool.kind, tool.name) == (kind, declaration.get("name", kind)) and tool.description
    jsonschema.validate(arguments, tool.parameters)
    assert not jsonschema.Draft202012Validator(tool.parameters).is_valid({"other": 1})
    choice = {"type": "tool", "name": tool.name} if kind == "function" else {"type": kind}
    assert choose_tools([tool], choice) == ([tool], "required")


@pytest.mark.parametrize("choice", ["required", {"type": "any"}, {"type": "web_search"}])
def test_a_call_that_only_a_hosted_tool_could_answer_is_refused(choice):
    tools = read_tools([{"type": "web_search"}, {"type": "shell", "environment": {"type": "container_auto"}}])
    with pytest.raises(InputError, match="client can run"):
        choose_tools(tools, choice)
