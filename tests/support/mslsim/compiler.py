"""Builds the runtime and translated kernels into shared libraries with clang, and keeps them on disk."""

import fcntl
import hashlib
import platform
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from .errors import CompileError
from .source import decay_array_parameters

CLANG = "clang++-19"
HERE = Path(__file__).parent
CACHE = Path.home() / ".cache" / "mslsim"
MLX = distribution("mlx")
MLX_INCLUDE = Path(str(MLX.locate_file("mlx/include")))

FRONT_END = (
    *("-std=c++23", "-O1", "-fPIC", "-nostdinc", "-fno-exceptions", "-fno-rtti", "-fdeclspec"),
    *("-isystem", str(HERE / "include"), "-isystem", str(MLX_INCLUDE)),
    *("-gline-tables-only", "-gdwarf-4", "-fno-strict-aliasing", "-ffp-contract=off"),
    "-ftrivial-auto-var-init=pattern",  # unset locals read as NaN
    *("-Xclang", "-cl-single-precision-constant"),  # 1.0 is a float
    *("-Xclang", "-ffloat16-excess-precision=none", "-Xclang", "-fbfloat16-excess-precision=none"),
    *("-Werror=vla", "-Werror=pre-c++20-compat", "-Werror=pre-c++23-compat"),  # only our headers may be modern
)
UNDEFINED = "array-bounds,signed-integer-overflow,integer-divide-by-zero"
FRONT_END_CHECKS = (f"-fsanitize=thread,{UNDEFINED}", f"-fno-sanitize-recover={UNDEFINED}")
BACK_END_CHECKS = (
    *("-fsanitize=thread", "-fno-sanitize-link-runtime", "-fno-sanitize-thread-func-entry-exit"),
    *("-mllvm", "-tsan-instrument-read-before-write"),
)


def missing_tools() -> str | None:
    """Why the simulator cannot run on this machine, or None if it can."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the Metal simulator runs only on x86-64 Linux"
    if not (shutil.which(CLANG) and shutil.which("addr2line")):
        return f"the Metal simulator needs {CLANG} and addr2line: apt-get install clang-19 binutils"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the Metal simulator needs Python's headers: apt-get install python3-dev"
    if not find_spec("nanobind"):
        return "the Metal simulator needs nanobind: pip install -e '.[dev]'"
    return None


class Compiler:
    """Libraries are named by the content of all that they were built from, so any checkout can reuse them."""

    def __init__(self, cache: Path) -> None:
        sources = [HERE / "runtime.cpp", HERE / "dispatch.h", Path(__file__), *sorted((HERE / "include").rglob("*"))]
        self._folder = cache / digest(CLANG, MLX.version, *(path.read_text() for path in sources if path.is_file()))

    def runtime(self) -> Path:
        flags = ("-std=c++20", "-O2", "-fPIC", "-shared")
        return self._built("runtime.so", lambda out: clang(*flags, HERE / "runtime.cpp", "-o", out))

    def kernel(self, cpp: str, checked: bool) -> Path:
        return self._built(f"{digest(cpp, str(checked))}.so", lambda out: self._compile(cpp, checked, out))

    def _compile(self, cpp: str, checked: bool, out: Path) -> None:
        flags = (*FRONT_END, *(FRONT_END_CHECKS if checked else ()))
        front_end = (*flags, "-include-pch", str(self._prelude(flags)), "-xc++", "-")
        if not checked:
            clang(*front_end, "-shared", "-nostdlib++", "-o", out, "-lm", stdin=cpp)
            return
        ir = clang(*front_end, "-Xclang", "-disable-llvm-passes", "-S", "-emit-llvm", "-o-", stdin=cpp)
        _refuse_address_space_casts(ir)
        if "bfloat" in cpp:
            _refuse_implicit_bfloat(clang(*front_end, "-fsyntax-only", "-Xclang", "-ast-dump", stdin=cpp))
        # The sanitizer skips all address spaces but the default, so erase them now that they are checked.
        ir = re.sub(r"addrspacecast \(ptr (\S+) to ptr\)", r"\1", re.sub(r" addrspace\(\d\)", "", ir))
        clang("-O1", "-fPIC", "-shared", "-nostdlib++", *BACK_END_CHECKS, "-xir", "-", "-o", out, "-lm", stdin=ir)

    def _prelude(self, flags: tuple[str, ...]) -> Path:
        """What MLX puts in front of every kernel, precompiled. The flags hold the paths that it depends on."""
        text = decay_array_parameters((MLX_INCLUDE / "mlx/backend/metal/kernels/utils.h").read_text())
        header = self._built("prelude.h", lambda out: out.write_text(text))
        build = (*flags, "-Xclang", "-fno-pch-timestamp", "-xc++-header", str(header))
        return self._built(f"{digest(*build)}.pch", lambda out: clang(*build, "-o", out))

    def _built(self, name: str, make: Callable[[Path], object]) -> Path:
        return built(self._folder / name, make)


def built(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, made first if it is missing. Of the threads and processes that want it at once, one makes it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                make(partial)
                partial.rename(path)
    return path


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]


def clang(*arguments: str | Path, stdin: str | None = None) -> str:
    done = subprocess.run([CLANG, *arguments], input=stdin, capture_output=True, text=True)
    if done.returncode:
        first_error = done.stderr.rfind("\n", 0, done.stderr.find("error")) + 1
        raise CompileError(done.stderr[first_error:].strip())
    return done.stdout


def _refuse_address_space_casts(ir: str) -> None:
    """clang lets a C-style cast change the address space; Metal does not."""
    if cast := re.search(r"^  .*? addrspacecast .*?(?:!dbg (!\d+)|$)", ir, re.M):
        location = re.search(cast[1] + r" = !DILocation\(line: (\d+)", ir) if cast[1] else None
        raise CompileError(f"kernel.metal:{location[1] if location else '?'}: cast between address spaces")


def _refuse_implicit_bfloat(ast: str) -> None:
    """clang narrows a float to a bfloat silently; Metal does not."""
    if cast := re.search(r"ImplicitCastExpr .*'__bf16' <FloatingCast>$", ast, re.M):
        line = re.findall(r"(?:line|kernel\.metal):(\d+)", ast[: cast.end()])[-1]
        raise CompileError(f"kernel.metal:{line}: implicit float to bfloat conversion")
