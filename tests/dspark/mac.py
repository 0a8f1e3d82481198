"""Speculation against a made-up model on a made-up Mac. Time is counted in plain steps; no clock is read."""

import math
import random
from dataclasses import dataclass

from ds4mlx.dspark.policy import Policy
from ds4mlx.dspark.speculation import Speculation

BLOCK = 5


@dataclass(frozen=True)
class Mac:
    six_rows: float  # what a step of 6 rows costs
    draft: float
    bend: float = 1.0  # below 1, later rows cost less, as they share experts with earlier ones

    def step(self, rows):
        return 1 + (self.six_rows - 1) * ((rows - 1) / 5) ** self.bend

    def best_fixed_speed(self, acceptance):
        return max(sum(acceptance**i for i in range(k + 1)) / (self.draft + self.step(k + 1)) for k in range(1, 6))


MACS = {
    "2.5": Mac(2.5, draft=0.1),
    "3": Mac(3.0, draft=0.3),
    "2.75, bent": Mac(2.75, draft=0.2, bend=0.7),
}

# The drafter's raw confidence in a draft whose real chance is p.
CONFIDENCES = {
    "true": lambda p, _: math.log(p / (1 - p)),
    "boastful": lambda p, _: 4.0,
    "timid": lambda p, _: math.log(p / (1 - p)) - 3,
    "meaningless": lambda p, draw: draw.gauss(0, 2),
}


class World:
    def __init__(self, mac, confidence="true", seed=0):
        self.mac, self.confidence, self.draw = mac, CONFIDENCES[confidence], random.Random(seed)
        self.policy, self.now, self.slowdown = Policy(), 0.0, 1.0

    def text(self, count):
        return [self.draw.randrange(100_000) for _ in range(count)]

    def speed(self, reply, acceptance, prompt=(0,)):
        """Tokens for each plain step's worth of time, while the model writes `reply`."""
        done, spent = 0, 0.0

        def spend(cost):
            nonlocal spent
            spent += cost
            self.now += cost * self.slowdown * self.draw.lognormvariate(0, 0.1)

        def guess():
            spend(self.mac.draft)
            right = reply[done : done + BLOCK]
            chances = [min(max(self.draw.betavariate(4 * acceptance, 4 - 4 * acceptance), 1e-3), 0.999) for _ in right]
            tokens = [token + (self.draw.random() > p) for token, p in zip(right, chances, strict=True)]
            return tokens, [self.confidence(p, self.draw) for p in chances]

        speculation = Speculation("auto", self.policy, guess, prompt, lambda: self.now)
        while done < len(reply):
            rows = 1 + len(speculation.propose(len(reply) - done - 1))
            spend(self.mac.step(rows))
            done += len(speculation.verify(reply[done : done + rows]))
        return len(reply) / spent
