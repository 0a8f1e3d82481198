"""What `load` tells MLX through the environment. The test suite sets some of it too, so this needs a new process."""

import os
import subprocess
import sys


def test_loading_turns_tf32_off_and_keeps_what_the_user_has_set():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLX_")}
    environment["MLX_MAX_OPS_PER_BUFFER"] = "77"
    program = "import os, ds4mlx; ds4mlx.load(kernels='ops').close(); print(*map(os.getenv, %r))"
    names = ["MLX_ENABLE_TF32", "MLX_MAX_OPS_PER_BUFFER"]
    printed = subprocess.check_output([sys.executable, "-c", program % names], env=environment, text=True)
    assert printed.split() == ["0", "77"]
