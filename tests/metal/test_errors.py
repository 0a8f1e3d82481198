"""MLX's messages for a failure of the GPU, and those that only look like one."""

import pytest

from ds4mlx.errors import ResourceError
from ds4mlx.metal.errors import CommandBufferKilled, GPUBanned, gpu_failure


def failed(description, code):
    return f"[METAL] Command buffer execution failed: {description} (0000000e:kIOGPUCommandBufferCallbackError{code})."


@pytest.mark.parametrize(
    ("message", "kind", "remedy"),
    [
        (failed("Impacting Interactivity", "ImpactingInteractivity"), CommandBufferKilled, "display"),
        (failed("Caused GPU Timeout Error", "Timeout"), CommandBufferKilled, "display"),
        (failed("Caused GPU Hang Error", "Hang"), CommandBufferKilled, "display"),
        (failed("Discarded (victim of GPU error/recovery)", "InnocentVictim"), CommandBufferKilled, "try again"),
        (failed("Insufficient Memory", "OutOfMemory"), ResourceError, "--memory"),
        (failed("Caused GPU Address Fault Error", "PageFault"), ResourceError, "--kernels ops"),
        (failed("Ignored (for causing prior/excessive GPU errors)", "SubmissionsIgnored"), GPUBanned, "Start"),
        ("[metal::malloc] Resource limit (499000) exceeded.", ResourceError, "--memory"),
        ("[malloc] Unable to allocate 1024 bytes.", ResourceError, "--memory"),
        ("[Event::Event] Failed to create Metal shared event.", ResourceError, "Start"),
        ("[metal::Device] Unable to load kernel k\nUnable to reach MTLCompilerService.\n", ResourceError, "Start"),
    ],
)
def test_a_metal_failure_has_a_remedy(message, kind, remedy):
    failure = gpu_failure(RuntimeError(message))
    assert type(failure) is kind and remedy in str(failure) and "\n" not in str(failure)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("[metal::Device] Unable to build metal library from source\nerror: unknown name 'timeout'"),
        ValueError("Thread group size (1024) is greater than  the maximum allowed threads per threadgroup (896)."),
        RuntimeError("[ring] Timeout"),
        KeyboardInterrupt(),
    ],
)
def test_other_errors_are_not_the_gpus(error):
    assert gpu_failure(error) is None
