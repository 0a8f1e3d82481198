"""The pages on the model and on prefill name only functions that exist."""

import pkgutil
import re
from pathlib import Path

import pytest

import ds4mlx

PACKAGE = Path(ds4mlx.__file__).parent


@pytest.mark.parametrize(("subject", "least"), [("model", 50), ("prefill", 5)])
def test_every_function_in_a_page_exists(subject, least):
    page = (Path(__file__).parents[1] / f"docs/internals/{subject}.md").read_text()
    packages = {path.stem for path in PACKAGE.iterdir()}
    names = [name for name in re.findall(r"`(\w+(?:\.\w+)+)`", page) if name.split(".")[0] in packages]
    assert len(names) > least and all(pkgutil.resolve_name(f"ds4mlx.{name}") for name in names)
