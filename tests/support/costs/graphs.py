"""Reads the work that some MLX code asks for from its graph, with nothing evaluated.

Inside an export, `mx.fast.metal_kernel` records a node even where there is no Metal. So the code runs inside one.
"""

from __future__ import annotations

import copy
import io
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten

VIEWS = frozenset(
    {"AsStrided", "Broadcast", "BroadcastAxes", "Copy", "Depends", "ExpandDims", "Flatten", "Reshape"}
    | {"Slice", "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten", "View"}
)
"""Primitives that only relabel a buffer."""

MATMULS = frozenset({"Matmul", "AddMM", "GatherMM", "QuantizedMatmul", "GatherQMM"})

_metal_kernel = mx.fast.metal_kernel  # before a simulator can take its place


class Value(NamedTuple):
    """An array in a graph."""

    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Node(NamedTuple):
    """A primitive in a graph."""

    name: str  # of the primitive or, for a custom kernel, of its source
    inputs: list[Value]
    outputs: list[Value]
    source: str = ""  # of a custom kernel, as Metal would be given it

    @property
    def launches(self) -> int:
        return 0 if self.name in VIEWS else len(self.inputs) if self.name == "Concatenate" else 1

    @property
    def flops(self) -> int:
        return 2 * self.outputs[0].size * self.inputs[0].shape[-1] if self.name in MATMULS else 0


@dataclass
class Graph:
    """The work that some code asks for. Nothing is fused, but MLX has merged primitives that repeat each other."""

    nodes: list[Node] = field(default_factory=list)
    waits: int = 0  # calls of mx.eval
    evaluations: list[list[str]] = field(default_factory=list)  # the arrays of each eval, then those returned

    def named(self, *names: str) -> list[Node]:
        return [node for node in self.nodes if node.name in names]

    @property
    def launches(self) -> int:
        return sum(node.launches for node in self.nodes)

    @property
    def flops(self) -> int:
        """Of MLX's matrix products. A custom kernel's are unknown."""
        return sum(node.flops for node in self.nodes)

    @property
    def largest(self) -> int:
        """The bytes of the largest array that is made."""
        return max(out.size * out.dtype.size for node in self.nodes if node.launches for out in node.outputs)


def graph(build: Callable[[], Any]) -> Graph:
    """All that lies behind the arrays which `build` returns or evaluates."""
    result = Graph()
    sizes: list[int] = []
    names: list[str] = []

    def record(entry: dict[str, Any]) -> None:
        if entry["type"] == "outputs":
            names.extend(name for name, *_ in entry["outputs"])
        elif entry["type"] == "primitive":
            name = entry["name"]
            source = ""
            if name == "CustomKernel":
                source = entry["arguments"][1]
                name = re.sub(r"^custom_kernel_|_[0-9a-f]{8}_.*", "", entry["arguments"][0])
            inputs, outputs = ([Value(n, tuple(s), d) for n, s, d in entry[side]] for side in ("inputs", "outputs"))
            result.nodes.append(Node(name, inputs, outputs, source))

    def traced(_: mx.array) -> list[mx.array]:
        # The exporter cannot describe FP8 casts or `contiguous`, so operations of the same shape and dtype stand in.
        casts = {"to_fp8": lambda x: x.astype(mx.uint8), "from_fp8": lambda x, dtype=mx.bfloat16: x.astype(dtype)}
        with _deferred(_as_they_are) as wanted, mock.patch.multiple(mx, contiguous=mx.negative, **casts):
            outputs = build()
        result.waits = wanted.waits
        trees = [*wanted.trees, outputs]
        sizes.extend(len(_arrays([tree])) for tree in trees)
        return _arrays(trees)

    mx.export_function(record, traced, mx.array(0))
    result.evaluations = [names[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
    return result


def launches(build: Callable[[], Any]) -> Counter[str]:
    """Launches by primitive: one for each that is not a view, and one for each input of a concatenation.

    Unlike `graph`, this merges nothing, and counts a function that `mx.compile` has fused as MLX would run it.
    """
    dot = io.StringIO()

    def draw() -> None:
        with _deferred() as wanted:
            outputs = build()
        mx.export_to_dot(dot, *_arrays([outputs, wanted.trees]))

    _exporting(draw)
    counts = Counter[str]()
    fan_in = Counter(re.findall(r"-> (\d+)\s", dot.getvalue()))
    # The calls of a compiled function share its primitives, so one may be drawn many times.
    for (node, name), times in Counter(re.findall(r'\{ (\d+) \[label ="(\w+)', dot.getvalue())).items():
        if name not in VIEWS:
            counts[re.sub("^Compiled.*", "Compiled", name)] += fan_in[node] if name == "Concatenate" else times
    return counts


def build_seconds(build: Callable[[], Any]) -> float:
    """This thread's CPU time to build the graph. Handing it to the GPU is not included."""
    seconds = []

    def timed() -> None:
        with _deferred():
            started = time.thread_time()
            outputs = build()
            seconds.append(time.thread_time() - started)
        del outputs

    _exporting(timed)
    return seconds[0]


@contextmanager
def as_on_metal() -> Iterator[None]:
    """Code takes its GPU branches, and an `mx.fast` op that the CPU expands is one node, as it is on a GPU."""
    if mx.metal.is_available():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(mx, "default_device", lambda: mx.Device(mx.gpu)))
        stack.enter_context(mock.patch.multiple(mx.fast, rms_norm=one_node, rope=one_node, metal_kernel=_metal_kernel))
        yield


def one_node(x: mx.array, *_: Any, **__: Any) -> mx.array:
    """Stands in for a single launch whose result is like its first argument, and which cannot be fused."""
    return mx.cumsum(x, axis=-1)


@dataclass
class _Wanted:
    """The arguments of each eval, and how many of those wait."""

    trees: list[Any] = field(default_factory=list)
    waits: int = 0


@contextmanager
def _deferred(note: Callable[[Any], Any] = lambda trees: trees) -> Iterator[_Wanted]:
    """Notes what is asked to be evaluated, and evaluates nothing."""
    wanted = _Wanted()

    def queue(*trees: Any) -> None:
        wanted.trees.append(note(trees))

    def wait(*trees: Any) -> None:
        wanted.trees.append(note(trees))
        wanted.waits += 1

    with mock.patch.multiple(mx, eval=wait, async_eval=queue):
        yield wanted


def _exporting(function: Callable[[], None]) -> None:
    def traced(unused: mx.array) -> mx.array:
        function()
        return unused

    mx.export_function(lambda _: None, traced, mx.array(0))


def _as_they_are(tree: Any) -> list[mx.array]:
    """The arrays under new names, which a later write in place does not redirect."""
    return [copy.copy(array) for array in _arrays(tree)]


def _arrays(tree: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]
