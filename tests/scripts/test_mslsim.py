"""The simulator refuses each planted bug with the right message, accepts its correction, and computes as Metal does."""

import mlx.core as mx
import pytest

from tests.support.mslsim import CompileError, KernelError

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
FIRST = "float first(const device float* p) { return p[0]; }\n"
BF16 = {"dtype": mx.bfloat16}


def run(body="o[i] = x[i];", header="", n=64, threads=64, group=64, dtype=mx.float32, extra=0, **call):
    """A kernel from x = 0, 1, ... n - 1 to 64 values."""
    names = ["x"] + [f"a{j}" for j in range(extra)]
    source = "uint i = thread_position_in_grid.x;\n" + body
    kernel = mx.fast.metal_kernel("planted", names, ["o"], source, header, atomic_outputs="atomic_" in body)
    return kernel(
        inputs=[mx.arange(n).astype(dtype)] * len(names),
        template=[("T", dtype)],
        output_shapes=[(64,)],
        output_dtypes=[dtype],
        grid=(threads, 1, 1),
        threadgroup=(group, 1, 1),
        **call,
    )[0]


def edit(body, bad, good, **rest):
    return vary("body", body.replace("@", bad), body.replace("@", good), **rest)


def vary(key, bad, good, **rest):
    return {key: bad, **rest}, {key: good, **rest}


BUGS = {  # name: (message, (the buggy kernel, its correction))
    "small input is `constant`: call": (
        "no matching function",
        vary("n", 7, 8, body="o[i] = first(x);", header=FIRST),
    ),
    "small input is `constant`: cast": (
        "cast between address",
        vary("n", 4, 8, body="o[i] = ((const device float4*)x)[0].y;"),
    ),
    "threadgroup pointer as device": (
        "cannot initialize",
        edit("threadgroup float t[64]; @ float* p = t; p[i] = 1; o[i] = p[i];", "device", "threadgroup"),
    ),
    "pointer with no address space": (
        "needs an address space",
        edit("float a[2] = {1, 2}; @ float* p = a; o[i] = p[1];", "", "thread"),
    ),
    "global not `constant`": (
        "must be `constant`",
        vary("header", "constexpr int N = 4;\n", "constant constexpr int N = 4;\n"),
    ),
    "template pointer with no address space": (
        "needs an address space",
        edit("T a[2] = {}; @ T* p = a; o[i] = p[0];", "", "thread"),
    ),
    "lambda": ("Metal 3.2", edit("o[i] = @;", "[&]() { return x[i]; }()", "x[i]")),
    "double": ("unsupported in MSL", edit("@ s = x[i]; o[i] = s;", "double", "float")),
    "float to bfloat": ("float to bfloat", edit("o[i] = @(x[i] * 0.3f);", "", "T", **BF16)),
    "float to bfloat in a conditional": (
        "float to bfloat",
        edit("o[i] = i % 2 ? x[i] : @(-INFINITY);", "", "T", **BF16),
    ),
    "variable named half": ("error", edit("int @ = 2; o[i] = @;", "half", "mid")),
    "variable named kernel": ("reserved", edit("int @ = 2; o[i] = @;", "kernel", "k")),
    "variable named thread": ("error", edit("int @ = 2; o[i] = @;", "thread", "t")),
    "max(uint, int)": ("ambiguous", edit("o[i] = max(i, @);", "1", "1u")),
    "half4 to float4": ("no viable conversion", edit("half4 h = 1.0h; float4 f = @(h); o[i] = f.x;", "", "float4")),
    "libm name": ("undeclared", edit("o[i] = @(x[i]);", "expf", "exp")),
    "32 KB of threadgroup memory": (
        "threadgroup memory; Metal",
        edit("threadgroup float t[@]; t[i] = 1; o[i] = t[i];", "8193", "8192"),
    ),
    "1024 threads": ("threads per threadgroup", vary("group", 1025, 1024)),
    "31 buffers": ("Metal has 31", vary("extra", 29, 28, body="o[i] = x_shape[0];")),
    "read past an input": ("out-of-bounds read", edit("o[i] = x[@];", "i + 1", "i")),
    "read before an input": ("out-of-bounds read", edit("o[i] = x[@];", "int(i) - 1", "i")),
    "write past an output": ("out-of-bounds write", vary("threads", 65, 64, body="o[i] = 1;")),
    "index past a local array": ("index out of bounds", edit("float a[4] = {}; o[i] = a[i % @];", "5", "4")),
    "pointer past threadgroup memory": (
        "out-of-bounds access",
        edit("threadgroup float t[64]; threadgroup float* p = t + @; p[i] = 1; o[i] = p[i];", "1", "0"),
    ),
    "write to an input": ("write to input", edit("@ o[i] = 1;", "((device float*)x)[i] = 0;", "")),
    "misaligned float4": ("misaligned", edit("float4 v = *(const device float4*)(x + @); o[i] = v.x;", "1", "4")),
    "int32 offset overflow": ("signed overflow", edit("o[i] = @(i) * 40000000;", "int", "long")),
    "no barrier before a read": ("barrier", edit("threadgroup float t[64]; t[i] = x[i]; @ o[i] = t[0];", "", BARRIER)),
    "no barrier before reuse": (
        "race",
        edit(f"threadgroup float t[64]; t[i] = x[i]; {BARRIER} o[i] = t[i % 32]; @ t[i] = 0;", "", BARRIER),
    ),
    "divergent barrier": ("divergent barrier", edit(f"if (i < @) {BARRIER}\nelse {BARRIER} o[i] = 1;", "32", "64")),
    "race between threadgroups": ("order in which", edit("o[i] = 0; o[@] = i + 1;", "0", "i", group=32)),
    "output partly unwritten": ("never written", vary("threads", 63, 64)),
    "+= with no init_value": ("before it was written", vary("init_value", None, 0, body="o[i] += x[i];")),
    "atomic with no init_value": (
        "before it was written",
        vary("init_value", None, 0, body="atomic_fetch_add_explicit(&o[i / 2], x[i], memory_order_relaxed);"),
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_and_its_correction_passes(simulator, name):
    message, (buggy, corrected) = BUGS[name]
    with pytest.raises((CompileError, KernelError), match=message):
        run(**buggy)
    run(**corrected)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (
            {"body": "o[i] = threads_per_threadgroup.x * 100 + simd_sum(1);", "group": 40},
            [4032] * 32 + [4008] * 8 + [2424] * 24,
        ),
        ({"body": "o[i] = popcount(ulong(simd_ballot(i % 4 == 0)));"}, [8] * 64),
        ({"body": "o[i] = simd_prefix_exclusive_sum(1);"}, [*range(32)] * 2),
        ({"body": "o[i] = TABLE[i % 2];", "header": "constant float TABLE[2] = {3, 5};\n"}, [3, 5] * 32),
    ],
    ids=["partial threadgroup", "ballot", "prefix sum", "constant table"],
)
def test_it_computes_what_metal_does(simulator, kernel, expected):
    assert run(**kernel).tolist() == expected


@pytest.mark.parametrize(("index", "contiguous"), [("i", True), ("elem_to_loc(i, x_shape, x_strides, x_ndim)", False)])
def test_strided_and_scalar_inputs_arrive_as_mlx_passes_them(simulator, index, contiguous):
    x = mx.arange(48.0).reshape(6, 8)[::2].T
    source = f"uint i = thread_position_in_grid.x; o[i] = s * x[{index}];"
    kernel = mx.fast.metal_kernel("strided", ["x", "s"], ["o"], source, ensure_row_contiguous=contiguous)
    (o,) = kernel(
        inputs=[x, 2.0], output_shapes=[x.shape], output_dtypes=[x.dtype], grid=(24, 1, 1), threadgroup=(32, 1, 1)
    )
    assert o.tolist() == (2 * x).tolist()


def test_an_unset_local_reads_as_nan(simulator):
    assert mx.isnan(run("float s; s += x[i]; o[i] = s;")).all()


def test_a_failure_names_its_line_and_thread(simulator):
    with pytest.raises(KernelError, match=r"kernel\.metal:\d+: .* `x` \(256 bytes\), offset 256, thread \(63,0,0\)"):
        run("o[i] = x[i + 1];")


def test_launches_are_recorded_with_the_bytes_they_load(simulator):
    with simulator.recording() as launches:
        run(extra=1, group=32)
        run("float4 v = ((const device float4*)x)[i / 4]; o[i] = dot(v, v) + a0[0];", extra=1)
    assert [(launch.threadgroups, launch.loaded) for launch in launches] == [
        (2, {"x": 256, "a0": 0, "o": 0}),
        (1, {"x": 1024, "a0": 256, "o": 0}),
    ]
