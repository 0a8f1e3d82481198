"""Runs and checks Metal kernels on an x86-64 Linux CPU, as a stand-in for `mx.fast.metal_kernel`.

MLX writes each kernel's signature (source.py), clang compiles the text as C++ against a small Metal standard library
(compiler.py, include/), and runtime.cpp runs a fiber for each GPU thread, checking every load and store.
An MLX extension (gpu.cpp, launch.cpp) launches the result on MLX's arrays, at once or lazily.
docs/internals/simulator.md lists what this catches and what it cannot see.
"""

from .compiler import missing_tools
from .errors import CompileError, KernelError
from .runtime import Order
from .simulator import Launch, Simulator

__all__ = ["CompileError", "KernelError", "Launch", "Order", "Simulator", "missing_tools"]
