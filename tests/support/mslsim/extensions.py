"""Builds and imports nanobind extensions that exchange arrays with `mlx.core`."""

import functools
import importlib.util
import sysconfig
from importlib.metadata import distribution
from pathlib import Path
from types import ModuleType

from .compiler import CACHE, CLANG, MLX, MLX_INCLUDE, built, clang, digest


@functools.cache
def extension(name: str, *sources: Path) -> ModuleType:
    """The module `name`, compiled from the .cpp files among `sources` unless the cache already has it."""
    import mlx.core  # noqa: F401  (it loads libmlx.so, which the extension links to by name)

    nanobind = distribution("nanobind")  # MLX's types convert only if this is the version that built MLX
    root = Path(str(nanobind.locate_file("nanobind")))
    includes = root / "include", root / "ext/robin_map/include", MLX_INCLUDE, sysconfig.get_path("include")
    flags = ("-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNDEBUG", "-DNB_DOMAIN=mlx")
    flags += tuple(f"-isystem{folder}" for folder in includes)
    folder = CACHE / digest(CLANG, MLX.version, nanobind.version, sysconfig.get_config_var("SOABI"))

    def link(out: Path) -> None:
        library = built(folder / "nanobind.o", lambda out: clang(*flags, "-c", root / "src/nb_combined.cpp", "-o", out))
        units = [source for source in sources if source.suffix == ".cpp"]
        clang(*flags, "-shared", *units, library, f"-L{MLX.locate_file('mlx/lib')}", "-lmlx", "-o", out)

    path = built(folder / f"{name}-{digest(*(source.read_text() for source in sources))}.so", link)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
