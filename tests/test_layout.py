"""Imports point down the package's layers, never up, and front ends keep to their own libraries."""

import ast
import graphlib
from functools import cache
from pathlib import Path

import pytest

import ds4mlx

ROOT = Path(ds4mlx.__file__).parent
LAYERS = [
    *("__main__", "cli", "client", "server", "background", "chats", "tools", "engine", "dspark", "sampling"),
    *("grammar", "logprobs", "offload", "models", "layers", "hub", "checkpoint", "kv_cache", "metal", "quant"),
    *("text", "streams", "attachments", "images", "settings", "options", "outputs", "config", "generations"),
    *("preferences", "processes", "folders", "files", "disk_wait", "memo", "units", "errors"),
]
MODULES = [path.relative_to(ROOT) for path in sorted(ROOT.rglob("*.py")) if path != ROOT / "__init__.py"]


def layer_of(module):
    return module.parts[0].removesuffix(".py")


@cache
def nodes(module):
    return list(ast.walk(ast.parse((ROOT / module).read_text())))


def imports(module):
    """All of them, even those inside functions or under TYPE_CHECKING."""
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    upward = [
        (str(module), ".".join(name))
        for module in MODULES
        for name in imports(module)
        if name[0] == "ds4mlx" and name[1:] and name[1] in LAYERS[: LAYERS.index(layer_of(module))]
    ]
    assert not upward


def test_no_import_cycle():
    named = {("ds4mlx", *module.with_suffix("").parts): module for module in MODULES}
    named |= {name[:-1]: module for name, module in named.items() if name[-1] == "__init__"}

    def target(name):
        """`from a import b` names a module, or else something in one."""
        return named.get(tuple(name)) or named.get(tuple(name[:-1]))

    graph = {module: {target(name) for name in imports(module)} - {None} for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError lists the cycle


def compared(node):
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    return [node.subject] if isinstance(node, ast.Match) else []


def test_only_the_config_compares_the_model_type():
    """All other code reads the generation's record."""
    deciding = [
        f"{module}:{node.lineno}"
        for module in MODULES
        if layer_of(module) not in ("config", "generations")
        for node in nodes(module)
        for operand in compared(node)
        if not isinstance(operand, ast.Constant) and "model_type" in ast.unparse(operand)
    ]
    assert not deciding


def test_every_class_has_a_docstring():
    classes = [(module, node) for module in MODULES for node in nodes(module) if isinstance(node, ast.ClassDef)]
    assert not [f"{module}: {node.name}" for module, node in classes if not ast.get_docstring(node)]


def test_no_untyped_arguments_pass_through_the_model():
    """Only wrappers of ops and of compiled methods forward them, and callers see the wrapped function's signature."""
    untyped = [
        f"{module}: {function.name}"
        for module in MODULES
        if layer_of(module) in ("engine", "dspark", "sampling", "offload", "models", "layers", "kv_cache")
        for scope in nodes(module)
        if isinstance(scope, ast.Module | ast.ClassDef)
        for function in scope.body
        if isinstance(function, ast.FunctionDef) and function.args.vararg
        if ast.unparse(function.args.vararg.annotation) == "Any"
    ]
    assert not untyped


@pytest.mark.parametrize(
    ("libraries", "allowed"),
    [
        ({"rich", "prompt_toolkit"}, {"cli"}),
        ({"starlette", "uvicorn"}, {"server"}),
        ({"llguidance"}, {"grammar"}),
        ({"deepseek_recipe"}, {"text"}),
        ({"mlx"}, set(LAYERS) - {"cli", "server", "text", "images", "config"}),
        ({"PIL"}, {"attachments", "images", "tools"}),
    ],
)
def test_libraries_stay_in_their_layers(libraries, allowed):
    users = {layer_of(module) for module in MODULES if any(name[0] in libraries for name in imports(module))}
    assert users and users <= allowed


def test_every_public_name_resolves():
    assert all(getattr(ds4mlx, name) for name in ds4mlx.__all__)
