"""Makes this Linux process look like a Mac to ds4mlx, by patching MLX and the operating system and nothing else.

metal.py gives MLX a GPU, whose kernels run on `mslsim`; products.py gives it Metal's orders of sums, and backend.cpp
Metal's allocator; macos.py stands in for the operating system. docs/internals/simulator.md says how to use it and what
it cannot show.
"""

from .mac import COMMAND_BUFFER_ERRORS, Counts, VirtualMac

__all__ = ["COMMAND_BUFFER_ERRORS", "Counts", "VirtualMac"]
