"""The page that maps formulas to functions names only functions that exist."""

import pkgutil
import re
from pathlib import Path

import ds4mlx

PACKAGE = Path(ds4mlx.__file__).parent


def test_every_function_in_the_page_on_the_model_exists():
    page = (Path(__file__).parents[1] / "docs/internals/model.md").read_text()
    packages = {path.stem for path in PACKAGE.iterdir()}
    names = [name for name in re.findall(r"`(\w+(?:\.\w+)+)`", page) if name.split(".")[0] in packages]
    assert len(names) > 50 and all(pkgutil.resolve_name(f"ds4mlx.{name}") for name in names)
