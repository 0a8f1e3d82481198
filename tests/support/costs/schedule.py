"""How MLX would hand a graph to Metal: the order of its launches, the barriers between them, and its command buffers.

A wave is the launches between two barriers, which the GPU may run side by side. The rules are those of `eval_impl` and
`CommandEncoder` in MLX 0.32. Barriers that come from the reuse of freed memory are not counted.
"""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

from ds4mlx.engine.machine import configure_mlx
from tests.support.costs.graphs import Graph, Node

_SEARCH_WIDTH = 20  # MLX_BFS_MAX_WIDTH


@dataclass
class CommandBuffer:
    """The waves of one command buffer. One without any only signals the end of an evaluation."""

    waves: list[list[Node]] = field(default_factory=list)
    launches: int = 0
    bound: dict[str, int] = field(default_factory=dict)  # the elements of each allocation, as first bound
    written: set[str] = field(default_factory=set)  # the allocations that the last wave writes

    def encode(self, node: Node, reads: dict[str, int], writes: dict[str, int]) -> None:
        """Add a launch, behind a barrier if it reads what the last wave writes."""
        if not self.waves or not self.written.isdisjoint(reads):
            self.waves.append([])
            self.written = set()
        self.waves[-1].append(node)
        self.launches += node.launches
        self.written.update(writes)
        for allocation, size in [*reads.items(), *writes.items()]:
            self.bound.setdefault(allocation, size)


@dataclass
class Schedule:
    """A graph's command buffers, in the order of their commits."""

    buffers: list[CommandBuffer]

    @property
    def waves(self) -> int:
        return sum(len(buffer.waves) for buffer in self.buffers)

    @property
    def launches(self) -> int:
        return sum(buffer.launches for buffer in self.buffers)

    def __str__(self) -> str:
        return f"{self.launches:,} launches in {self.waves:,} waves and {len(self.buffers):,} command buffers"


def schedule(graph: Graph) -> Schedule:
    """Encode a graph under the limits that ds4mlx gives MLX for a command buffer."""
    most_launches, most_mebi_elements = _limits()
    buffers = []
    allocation: dict[str, str] = {}  # of the arrays that share another's memory: views, and writes in place
    for tape in _tapes(graph):
        buffer = CommandBuffer()
        for node in tape:
            if not node.launches or node.name == "SliceUpdate":
                source = node.inputs[0].name
                allocation.update({value.name: allocation.get(source, source) for value in node.outputs})
            if node.launches:
                reads = {allocation.get(value.name, value.name): value.size for value in node.inputs}
                writes = {allocation.get(value.name, value.name): value.size for value in node.outputs}
                buffer.encode(node, reads, writes)
                if buffer.launches > most_launches or sum(buffer.bound.values()) >> 20 > most_mebi_elements:
                    buffers.append(buffer)
                    buffer = CommandBuffer()
        if tape:
            buffers.append(buffer)
    return Schedule(buffers)


def _limits() -> tuple[int, int]:
    """MLX's two limits. The second is named for megabytes, but MLX counts elements against it."""
    with mock.patch.dict(os.environ, clear=True):
        configure_mlx()
        return int(os.environ["MLX_MAX_OPS_PER_BUFFER"]), int(os.environ["MLX_MAX_MB_PER_BUFFER"])


def _tapes(graph: Graph) -> Iterator[list[Node]]:
    """The nodes that each evaluation adds, in the order in which they are encoded."""
    unscheduled = {value.name: index for index, node in enumerate(graph.nodes) for value in node.outputs}
    for wanted in graph.evaluations:
        tape = [graph.nodes[index] for index in _search(graph.nodes, unscheduled, wanted)]
        for node in tape:
            for value in node.outputs:
                del unscheduled[value.name]
        yield tape[::-1]


def _search(nodes: list[Node], makers: dict[str, int], wanted: list[str]) -> Iterator[int]:
    """Go back from the outputs, breadth first while the queue is short, and reach each node after all of its users."""

    def sources(index: int) -> list[int]:
        return [makers[value.name] for value in nodes[index].inputs if value.name in makers]

    roots = [makers[name] for name in wanted if name in makers]
    users = Counter[int]()
    stack = list(roots)
    while stack:
        index = stack.pop()
        users[index] += 1
        if users[index] == 1:
            stack += sources(index)

    queue = deque([deque(roots)])  # each entry has the inputs of one node that are still to be visited
    postponed: list[deque[int]] = []
    while queue or postponed:
        inputs = queue.popleft() if queue else postponed.pop()
        while inputs and len(queue) < _SEARCH_WIDTH:
            index = inputs.popleft()
            users[index] -= 1
            if not users[index]:
                yield index
                queue.append(deque(sources(index)))
        if inputs:
            postponed.append(inputs)
