"""The losses, the optimizer and the loop. The backbone, its indexers and the drafter learn together."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from demo.batches import Batch
from demo.network import Network, Pass
from demo.storage import Parameters, Storage

ANCHOR_SPACING = 20  # the drafter practises one block for this many positions
LOSS_WEIGHTS = {"text": 1.0, "index": 0.1, "draft": 0.3, "confidence": 0.1}
MUON_RATE = 0.012
ADAM_RATE = 0.003
TABLE_RATE = 0.015
BALANCE_RATE = 0.01


@dataclass(frozen=True)
class Schedule:
    """The course of a run. Its learning rate warms up, holds, and then falls to zero."""

    steps: int
    peak_rate: float = 1.0  # a factor on the rates above
    rounded_share: float = 0.25  # of the steps, at the end, see the weights as they will be stored

    def rate(self, step: int) -> float:
        return self.peak_rate * min(1, (step + 1) / 30, (self.steps - step) / (0.6 * self.steps))

    def is_rounded(self, step: int) -> bool:
        return step >= (1 - self.rounded_share) * self.steps


def initial(name: str, shape: tuple[int, ...], streams: int) -> mx.array:
    """Layers start close to the identity, and streams close to one plain residual."""
    if name.endswith(("norm.weight", "q_weight", "k_weight")):
        return mx.ones(shape)
    if name.endswith("_base"):
        return mx.concatenate([0.5 * mx.random.normal((2 * streams,)), 3 * mx.eye(streams).flatten()])
    if name.endswith("_scale"):
        return mx.full(shape, 0.1)
    if len(shape) == 1:
        return mx.zeros(shape)
    if name.endswith("embed.weight"):
        return mx.random.normal(shape) * (0.1 if "engram" in name else 1)
    quiet = name.endswith(("wo_b.weight", "w2.weight", "head.weight"))
    return mx.random.normal(shape) * (0.5 if quiet else 1) / math.sqrt(shape[-1])


def tied(parameters: Parameters) -> Parameters:
    """With a head that mirrors the embedding, copying is one map to learn rather than one for each token."""
    return parameters | {"head.weight": 0.1 * parameters["embed.weight"]}


def losses(network: Network, batch: Batch, rng: np.random.Generator) -> tuple[Parameters, Pass]:
    ids = batch.ids
    spoken = batch.spoken
    # Rows that seem to lie at any distance teach the model not to be upset by prompts far longer than its lessons.
    state = Pass(shift=mx.array(rng.integers(0, network.config.max_position_embeddings, (len(ids), 1))))
    state.shift *= mx.array(rng.random((len(ids), 1)) < 0.6)
    hidden = network.backbone(ids, state)
    rows, columns = np.nonzero(spoken)
    logits = network.logits(hidden[mx.array(rows), mx.array(columns - 1)])
    # A reply is decided by its first few tokens; the rest is recitation, which is soon learned.
    emphasis = mx.array(np.where(spoken[rows, np.maximum(columns - 4, 0)], 1, 3))
    text = (nn.losses.cross_entropy(logits, mx.array(ids[rows, columns])) * emphasis).mean()
    return {"text": text, "index": sum(state.index_losses), **draft_losses(network, batch, state, rng)}, state


def draft_losses(network: Network, batch: Batch, state: Pass, rng: np.random.Generator) -> Parameters:
    length = batch.ids.shape[1]
    size = network.drafter.block_size
    starts = batch.spoken[:, 1:-1] & batch.spoken[:, 2:]  # the next token is the model's, and is not its last
    anchors = np.stack([rng.choice(np.flatnonzero(row), 1 + length // ANCHOR_SPACING) for row in starts])
    places = np.arange(len(anchors))[:, None, None], anchors[..., None] + np.arange(1, size + 2)
    tokens, spoken = (np.pad(array, [(0, 0), (0, size)])[places] for array in (batch.ids, batch.spoken))
    inputs = mx.array(tokens[..., :-1])
    targets = mx.array(tokens[..., 1:])
    logits, confidence = network.draft(state, mx.array(anchors), inputs)
    inside = mx.array(spoken.cumprod(-1)[..., 1:])
    hit = mx.stop_gradient(logits).argmax(-1) == targets
    reached = mx.cumprod(hit.astype(mx.float32), -1, inclusive=False) * inside  # confidence assumes the drafts before
    return {
        "draft": nn.losses.cross_entropy(logits, targets, inside).sum() / inside.sum(),
        "confidence": nn.losses.binary_cross_entropy(confidence, hit, reached, reduction="sum") / reached.sum(),
    }


class Optimizer:
    """Muon for the hidden matrices, a stack of one shape at a time, and Adam for tables, heads and vectors."""

    def __init__(self, parameters: Parameters) -> None:
        self.stacks: dict[tuple[int, ...], list[str]] = defaultdict(list)
        self.moments: dict[str, tuple[mx.array, mx.array]] = {}
        for name, value in parameters.items():
            if value.ndim == 2 and min(value.shape) >= 32 and not name.endswith(("embed.weight", "head.weight")):
                self.stacks[value.shape].append(name)
            else:
                self.moments[name] = mx.zeros_like(value), mx.zeros_like(value)
        self.momenta = {shape: mx.zeros((len(names), *shape)) for shape, names in self.stacks.items()}

    def update(self, parameters: Parameters, gradients: Parameters, rate: float) -> None:
        for shape, names in self.stacks.items():
            gradient = mx.stack([gradients[name] for name in names])
            self.momenta[shape] = 0.9 * self.momenta[shape] + gradient
            steps = orthogonalized(self.momenta[shape]) * (rate * MUON_RATE * max(1, shape[0] / shape[1]) ** 0.5)
            for name, step in zip(names, steps.split(len(names)), strict=True):
                parameters[name] = parameters[name] * (1 - 0.05 * rate * MUON_RATE) - step.squeeze(0)
        for name, (mean, square) in self.moments.items():
            gradient = gradients[name]
            mean, square = self.moments[name] = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient.square()
            size = rate * (TABLE_RATE if name.endswith("embed.weight") else ADAM_RATE)
            parameters[name] = parameters[name] - size * mean / (square.sqrt() + 1e-8)
        mx.eval(parameters, self.momenta, self.moments)


def orthogonalized(matrices: mx.array) -> mx.array:
    """Each matrix with its singular values brought near 1, by Muon's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x = matrices / (mx.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        x = mx.addmm(x, mx.addmm(gram, gram, gram, 2.0315, -4.7750), x, 1.0, 3.4445)
    return x


def train(
    network: Network, storage: Storage, batches: Iterator[Batch], schedule: Schedule, seed: int
) -> Iterator[dict[str, float]]:
    """Trains `network.weights`, and yields each step's losses."""
    rng = np.random.default_rng(seed)
    parameters = network.weights
    optimizer = Optimizer(parameters)

    def objective(weights: Parameters, batch: Batch) -> tuple[mx.array, Parameters, Parameters]:
        parts, state = losses(Network(network.config, tied(weights), network.classes), batch, rng)
        return sum(LOSS_WEIGHTS[name] * part for name, part in parts.items()), parts, state.loads

    for step in range(schedule.steps):
        rate = schedule.rate(step)
        seen = storage.rounded(parameters) if schedule.is_rounded(step) else parameters
        (_, parts, loads), gradients = mx.value_and_grad(objective)(seen, next(batches))
        optimizer.update(parameters, gradients, rate)
        for name, load in loads.items():  # the router's bias has no gradient: it moves to even out the experts' work
            parameters[name] = parameters[name] + rate * BALANCE_RATE * mx.sign(load.mean() - load)
        network.weights = tied(parameters)
        yield {name: part.item() for name, part in parts.items()}
