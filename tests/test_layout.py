"""Imports point down the package's layers, never up, and front ends keep to their own libraries."""

import ast
from pathlib import Path

import pytest

import ds4mlx

ROOT = Path(ds4mlx.__file__).parent
LAYERS = [
    *("__main__", "cli", "server", "tools", "engine", "dspark", "sampling", "offload", "models", "layers", "hub"),
    *("checkpoint", "cache", "metal", "quant", "text", "config", "generations", "preferences"),
    *("folders", "files", "units", "errors"),
]
MODULES = [path.relative_to(ROOT) for path in sorted(ROOT.rglob("*.py")) if path != ROOT / "__init__.py"]


def layer_of(module):
    return module.parts[0].removesuffix(".py")


def imports(module):
    for node in ast.walk(ast.parse((ROOT / module).read_text())):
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


@pytest.mark.parametrize(
    ("libraries", "allowed"),
    [
        ({"rich", "prompt_toolkit"}, {"cli"}),
        ({"starlette", "uvicorn"}, {"server"}),
        ({"deepseek_recipe"}, {"text", "server"}),
        ({"mlx"}, set(LAYERS) - {"cli", "server", "text", "config"}),
    ],
)
def test_libraries_stay_in_their_layers(libraries, allowed):
    users = {layer_of(module) for module in MODULES if any(name[0] in libraries for name in imports(module))}
    assert users and users <= allowed


def test_every_public_name_resolves():
    assert all(getattr(ds4mlx, name) for name in ds4mlx.__all__)
