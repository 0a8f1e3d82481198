"""Runs any ds4mlx command with its Metal kernels on the simulator, for machines that have no Metal.

python scripts/simulate.py chat MODEL --kernels metal    every load and store of a kernel is checked
python scripts/simulate.py --mac 64GB chat MODEL         the whole command runs as on that Mac
"""

import argparse
import sys
from unittest import mock

import mlx.core as mx

from ds4mlx import cli
from tests.support.mslsim import Order, Simulator, missing_tools
from tests.support.virtual_mac import COMMAND_BUFFER_ERRORS, VirtualMac


def parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    parser.add_argument("--mac", metavar="MEMORY", help="run on a virtual Mac with this much memory, such as 64GB")
    add = parser.add_argument_group("with --mac").add_argument
    add("--m5", action="store_true", help="the chip is an M5, with tensor units")
    add("--dry", action="store_true", help="kernels and products give zeros at no cost; use with --kernels metal")
    add("--checked", action="store_true", help="check every load and store of a kernel")
    add("--counts", action="store_true", help="at the end, print the kernel builds, launches, new buffers and wirings")
    add("--fail-build", metavar="KERNEL", action="append", help="kernels with this in their names do not build")
    add("--kill-after", metavar="N", type=int, help="kill a command buffer after N launches")
    add("--kill-rows", metavar="N", type=int, help="kill every command buffer that works on N rows or more")
    add("--kill-reason", choices=COMMAND_BUFFER_ERRORS, help="the reason that macOS gives (default: interactivity)")
    add("--refuse-memory-after", metavar="N", type=int, help="refuse an allocation after N of 4 KiB or more")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the arguments of ds4mlx")
    return parser


def on_mac(mac: VirtualMac, args: argparse.Namespace) -> int | None:
    reason = args.kill_reason or "interactivity"
    with mac:
        for kernel in args.fail_build or ():
            mac.fail_build(kernel)
        if args.kill_rows is not None:
            mac.kill_command_buffer(reason, min_rows=args.kill_rows, after=args.kill_after or 0, times=None)
        elif args.kill_after is not None:
            mac.kill_command_buffer(reason, after=args.kill_after)
        if args.refuse_memory_after is not None:
            mac.refuse_memory(after=args.refuse_memory_after)
        try:
            return cli.main(args.command)
        finally:
            if args.counts:
                print(mac.counts, file=sys.stderr)


def on_simulator(command: list[str]) -> int | None:
    # Only the choice of kernels is told of a GPU: memory limits and wiring still see this machine as it is.
    with Simulator(orders=[Order.SHUFFLED]).installed(), mock.patch.object(mx.metal, "is_available", lambda: True):
        return cli.main(command)


def main(argv: list[str]) -> int | None:
    flags = parser()
    args, unknown = flags.parse_known_args(argv)
    if args.mac is None and args != flags.parse_args(args.command):
        flags.error("the flags before the command need --mac")
    args.command = unknown + args.command
    if reason := missing_tools():
        sys.exit(reason)
    if args.mac is None:
        return on_simulator(args.command)
    try:
        mac = VirtualMac(args.mac, dry=args.dry, checked=args.checked, m5=args.m5)
    except ValueError as error:
        flags.error(str(error))
    return on_mac(mac, args)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
