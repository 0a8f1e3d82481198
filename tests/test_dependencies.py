"""The package imports just what it declares."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]


def normalized(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def imported_modules():
    for path in (ROOT / "ds4mlx").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_every_import_is_declared_and_every_dependency_is_imported():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {normalized(re.match(r"[\w.-]+", requirement)[0]) for requirement in requirements}
    distributions = packages_distributions()
    modules = set(imported_modules()) - {"ds4mlx", *sys.stdlib_module_names}
    providers = {module: set(map(normalized, distributions.get(module, ()))) for module in modules}
    assert not [module for module, names in providers.items() if not names & declared]
    assert declared <= set().union(*providers.values())
