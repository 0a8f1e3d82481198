"""Runs any ds4mlx command with its Metal kernels on the simulator, for machines that have no Metal.

python scripts/simulate.py chat MODEL --kernels metal
"""

import sys
from unittest import mock

from ds4mlx import cli
from mslsim import Order, Simulator, missing_tools


def main(argv: list[str]) -> int | None:
    if reason := missing_tools():
        sys.exit(reason)
    # Only the choice of kernels is told of a GPU: memory limits and wiring still see this machine as it is.
    with Simulator(orders=[Order.SHUFFLED]).installed(), mock.patch("ds4mlx.metal.launch.available", lambda: True):
        return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
