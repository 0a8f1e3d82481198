"""Build every kernel variant that the released models can launch, with Apple's compiler. It needs no GPU or weights.

    python scripts/build_kernels.py              # needs Xcode's Metal toolchain
    python scripts/build_kernels.py --list       # anywhere: only count the variants

A variant is one text that MLX would compile: a kernel with its sizes, dtypes, row count and layout.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx

from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.config import Config
from ds4mlx.engine.warmup import collect_calls
from ds4mlx.metal.launch import Declined, Launcher
from ds4mlx.metal.selfcheck import Call
from ds4mlx.metal.tuning.tuner import options_of
from ds4mlx.quant.rows import Rows
from tests.support.costs.graphs import as_on_metal, graph
from tests.support.costs.traced import hollow_runner

MLX_INCLUDE = Path(mx.__file__).parent / "include"
PRELUDE = '#include "mlx/backend/metal/kernels/utils.h"\n'  # MLX puts it before every custom kernel


def variants(config: Config, tensor_units: bool) -> dict[str, str]:
    """Each variant's source text, with the name of its kernel, for an M5's tensor units or else for any GPU."""
    with as_on_metal(), mock.patch.object(mx.metal, "is_nax_available", lambda: tensor_units):
        runner = hollow_runner(config)
        with mock.patch.multiple(mx, eval=lambda *_: None, async_eval=lambda *_: None):
            calls = collect_calls(runner, runner.model.ops)
        wanted = [call for call in calls if call.op.name.endswith("on tensor units") == tensor_units]
        traced = graph(lambda: [result for call in wanted for result in _launches(call)])
        return {node.source: node.name for node in traced.nodes if node.source}


def _launches(call: Call) -> Iterator[Any]:
    """The call's lazy results, at each row count and in each layout that tuning may choose."""
    launch = call.op.launch
    for rows in call.row_counts:
        args = tuple(map(_zeros_like, call.op.select(call.args, mx.zeros(rows, mx.int32))))
        if options := options_of(call.op, args):
            for layout in options.launches:
                yield launch(Launcher({options.job: layout}), *args)
        else:
            with suppress(Declined):
                yield launch(Launcher(), *args)


def _zeros_like(arg: Any) -> Any:
    """An argument without the model's graph behind it, which would take minutes to trace."""
    if isinstance(arg, Rows):
        return Rows(_zeros_like(arg.data), arg.format)
    return mx.zeros(arg.shape, arg.dtype) if isinstance(arg, mx.array) else arg


def build(standard: str, source: str) -> str:
    """The compiler's errors, or nothing if the source builds."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.metal")
        path.write_text(PRELUDE + source)
        command = ["xcrun", "-sdk", "macosx", "metal", f"-std={standard}", "-fno-fast-math", "-I", str(MLX_INCLUDE)]
        done = subprocess.run([*command, path, "-o", path.with_suffix(".metallib")], capture_output=True, text=True)
    return (done.stderr or f"exit status {done.returncode}") if done.returncode else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--std", default="metal3.2", help="metal3.2 for macOS 15, metal4.0 for 26 or metal4.1 for 27")
    parser.add_argument("--list", action="store_true", help="count the variants, and build none")
    args = parser.parse_args()
    sources = variants(V41_FLASH, False) | variants(V4_FLASH, False)
    if args.std.startswith("metal4"):
        sources |= variants(V41_FLASH, True) | variants(V4_FLASH, True)
    for name, count in sorted(Counter(sources.values()).items()):
        print(f"{count:5} {name}", flush=True)
    if args.list:
        return 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        errors = dict(zip(sources, pool.map(partial(build, args.std), sources), strict=True))
    failed = {sources[source]: error for source, error in errors.items() if error}
    for name, error in failed.items():
        print(f"{name} does not build:\n{error}", file=sys.stderr)
    print(f"{sum(not error for error in errors.values())} of {len(errors)} variants build.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
