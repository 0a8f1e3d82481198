"""Tools that an API defines and the client runs. A request names only their type, so the model reads these instead."""

from __future__ import annotations

from ds4mlx.text.json_values import Json, as_object, as_text

Definition = tuple[str, Json]
"""A tool's description, and the schema of its parameters."""


def client_tool(declaration: Json) -> Definition | None:
    """The definition of a tool of OpenAI's Responses API or of Anthropic's, if the declaration is of one."""
    kind = as_text(declaration.get("type"))
    if as_text(as_object(declaration.get("environment")).get("type")).startswith("container"):  # a hosted shell
        return None
    family, _, version = kind.rpartition("_")  # Anthropic's types end in a date
    if family == "computer" and version.isdigit():
        size = f"{declaration.get('display_width_px')} × {declaration.get('display_height_px')}"
        return f"Use the mouse and the keyboard of a computer whose screen has {size} pixels.", _COMPUTER
    return _ANTHROPIC.get(family) if version.isdigit() else _RESPONSES.get(kind)


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _field(kind: str, description: str) -> Json:
    """The schema of a parameter. A kind such as "string[]" is a list."""
    if kind.endswith("[]"):
        return {"type": "array", "items": {"type": kind.removesuffix("[]")}, "description": description}
    return {"type": kind, "description": description}


def _choice(names: str) -> Json:
    return {"type": "string", "enum": names.split()}


_RESPONSES = {
    "shell": (
        "Run shell commands on the user's machine, and get the output and the exit code of each.",
        _object(
            "commands",
            commands=_field("string[]", "The command lines to run, in order."),
            timeout_ms=_field("integer", "The time limit, in milliseconds."),
            max_output_length=_field("integer", "The most characters of output to return."),
        ),
    ),
    "local_shell": (
        "Run one program on the user's machine, and get its output.",
        _object(
            *("type", "command", "env"),
            type=_choice("exec"),
            command=_field("string[]", 'The program and its arguments, such as ["bash", "-lc", "ls"].'),
            env=_field("object", "Environment variables to add. Usually {}."),
            working_directory=_field("string", "The folder to run it in."),
            timeout_ms=_field("integer", "The time limit, in milliseconds."),
        ),
    ),
    "apply_patch": (
        "Create, change or delete one file.",
        _object(
            *("type", "path"),
            type=_choice("create_file update_file delete_file"),
            path=_field("string", "The file's path, relative to the workspace."),
            diff=_field(
                "string",
                "Required unless the file is deleted. For create_file, every line of the file with + before it. For "
                "update_file, hunks without file headers or line numbers. Each starts with a line of @@, and has lines "
                "that start with a space (about three of context on each side), - (removed) or + (added).",
            ),
        ),
    ),
}

_EDITING = {
    "path": _field("string", "The absolute path of the file or folder. Every command but rename needs it."),
    "view_range": _field("integer[]", "For view: the first and the last line, from 1. A last line of -1 is the end."),
    "file_text": _field("string", "For create: the whole content."),
    "old_str": _field("string", "For str_replace: the text to replace, which must occur exactly once."),
    "new_str": _field("string", "For str_replace: the text to put in its place."),
    "insert_line": _field("integer", "For insert: the line after which to insert, or 0 for the start."),
    "insert_text": _field("string", "For insert: the text to insert."),
}

_ANTHROPIC = {
    "bash": (
        "Run a command in a bash shell that keeps its folder and variables between calls. It cannot be interactive.",
        _object(
            command=_field("string", "The command line to run."),
            restart=_field("boolean", "True to restart the shell, in place of a command."),
        ),
    ),
    "text_editor": (
        "View a file or list a folder, create a file, or edit one.",
        _object("command", "path", command=_choice("view create str_replace insert"), **_EDITING),
    ),
    "memory": (
        "Keep notes that outlast this conversation, as files under /memories. View that folder before any task.",
        _object(
            "command",
            command=_choice("view create str_replace insert delete rename"),
            **_EDITING,
            old_path=_field("string", "For rename: the present path."),
            new_path=_field("string", "For rename: the new path."),
        ),
    ),
}

_COMPUTER = _object(
    "action",
    action=_choice(
        "screenshot cursor_position mouse_move left_click right_click middle_click double_click triple_click "
        "left_click_drag scroll type key wait"
    ),
    coordinate=_field("integer[]", "The x and y of the pixel to act on, from the top left."),
    start_coordinate=_field("integer[]", "For left_click_drag: the x and y where it starts."),
    text=_field("string", "For type: the text. For key: a key or a combination, such as Return or ctrl+s."),
    scroll_direction=_choice("up down left right"),
    scroll_amount=_field("integer", "For scroll: the clicks of the wheel."),
    duration=_field("number", "For wait: the seconds."),
)
