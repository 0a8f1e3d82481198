"""The two ways a kernel fails. Both are RuntimeErrors, as MLX's are on a Mac."""


class CompileError(RuntimeError):
    """Metal would not build this source, or it uses something that the simulator lacks."""


class KernelError(RuntimeError):
    """A launch broke a limit or a memory rule."""
