"""The virtual Mac: switching it on, counting its work, and making it fail."""

import operator
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from typing import Self

from tests.support.mslsim import Order, Simulator

from .device import Device
from .macos import macos
from .metal import backend, metal

COMMAND_BUFFER_ERRORS = {
    "banned": "Ignored (for causing prior/excessive GPU errors) "
    "(00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)",
    "interactivity": "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)",
    "memory": "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
    "timeout": "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)",
}
"""Why macOS ends a command buffer, in its own words."""

_ALWAYS = 1 << 62


@dataclass(frozen=True)
class Counts:
    """The work that a Mac has been given. Subtract two to get what came between them."""

    builds: int  # of custom kernels' variants, failed ones included
    launches: int  # of custom kernels
    new_buffers: int  # that the allocator's cache could not supply, from 256 bytes up
    wiring_changes: int  # buffers that joined or left Metal's residency sets

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*map(operator.sub, astuple(self), astuple(earlier)))


class VirtualMac:
    """A context manager inside which every thread of this process runs as on a Mac. Close engines before it ends.

    Args:
        memory: As Apple writes it, or in bytes.
        working_set: The bytes that the GPU may use, if not macOS's default for this much memory.
        version: Of macOS.
        m5: The chip is an M5, with tensor units, in place of an M4 Max or an M3 Ultra.
        dry: Kernels and MLX's products give zeros at no cost, for runs at the released sizes. Self-checks would
            fail, so load with `kernels="metal"`.
        checked: Check each load and store of a kernel, which is several times slower.
    """

    def __init__(
        self,
        memory: int | str = "64GB",
        *,
        working_set: int | None = None,
        version: str = "26.2",
        m5: bool = False,
        dry: bool = False,
        checked: bool = False,
    ) -> None:
        self.device = Device.with_memory(memory, working_set, m5)
        self.simulator = Simulator(orders=[Order.SHUFFLED], checked=checked, lazy=True, dry=dry)
        self._version = version
        self._dry = dry

    def __enter__(self) -> Self:
        with ExitStack() as patches:
            patches.enter_context(self.simulator.installed())
            patches.enter_context(metal(self.device, self._dry))
            patches.enter_context(macos(self._version, self.device.memory_size))
            self._patches = patches.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    @property
    def counts(self) -> Counts:
        """Since the Mac was switched on. A kernel counts when it is evaluated, not when it is called."""
        return Counts(len(self.built), self.simulator.gpu.launches, backend().new_buffers(), backend().wiring_changes())

    @property
    def wired_bytes(self) -> int:
        """The size of the buffers that are in Metal's residency sets."""
        return backend().wired_bytes()

    @property
    def built(self) -> list[str]:
        """The kernel's name for each build so far, in order."""
        return self.simulator.gpu.builds

    def fail_build(self, kernel: str) -> None:
        """From now on, no new variant builds of any kernel whose name contains `kernel`. `mx.eval` raises."""
        self.simulator.gpu.fail_builds("program_source:1:1: error: planted by the virtual Mac", kernel)

    def kill_command_buffer(
        self,
        reason: str = "interactivity",
        *,
        kernel: str = "",
        min_rows: int = 0,
        after: int = 0,
        times: int | None = 1,
    ) -> None:
        """Loses a launch. Its outputs count as evaluated but hold NaN, and the next wait for the GPU raises.

        Args:
            reason: A key of COMMAND_BUFFER_ERRORS.
            kernel: Only launches of kernels whose names contain this.
            min_rows: Only launches whose first output has this many rows, such as those of a large chunk.
            after: How many such launches run first.
            times: How many are lost, or None for all.
        """
        message = f"[METAL] Command buffer execution failed: {COMMAND_BUFFER_ERRORS[reason]}."
        self.simulator.gpu.fail_runs(message, kernel, min_rows, after, _ALWAYS if times is None else times)

    def ban(self) -> None:
        """From now on macOS ignores every launch, as it does after repeated GPU errors."""
        self.kill_command_buffer("banned", times=None)

    def refuse_memory(self, *, min_bytes: int = 4096, after: int = 0, times: int | None = 1) -> None:
        """Lets `after` allocations of at least `min_bytes` pass, and then refuses `times` of them, or all if None."""
        backend().refuse(min_bytes, after, _ALWAYS if times is None else times)

    def clear_faults(self) -> None:
        """Forgets the faults that have yet to strike."""
        self.simulator.gpu.clear_faults()
        self.refuse_memory(times=0)
