"""The macOS workflow's build job, with a stand-in for Apple's compiler."""

import sys
from importlib.resources import files
from types import SimpleNamespace

import pytest

import build_kernels


@pytest.mark.slow
def test_every_kernel_is_built_and_a_failure_is_named(monkeypatch, capsys):
    built = []

    def compiler(command, **_):
        built.append(command[-3].read_text())
        return SimpleNamespace(returncode="custom_kernel_route_" in built[-1], stderr="error: planted")

    monkeypatch.setattr(build_kernels, "subprocess", SimpleNamespace(run=compiler))
    monkeypatch.setattr(build_kernels.os, "cpu_count", lambda: 1)
    monkeypatch.setattr(sys, "argv", ["build_kernels.py", "--std", "metal4.0"])
    assert build_kernels.main() == 1
    assert capsys.readouterr().err == "route does not build:\nerror: planted\n"
    kernels = [file.name for file in (files("ds4mlx.metal") / "kernels").iterdir() if file.name.endswith(".metal")]
    for kernel in kernels:
        assert any(f"custom_kernel_{kernel.removesuffix('.metal')}_" in source for source in built), kernel
    assert len(built) > 500 and all(source.startswith(build_kernels.PRELUDE) for source in built)
