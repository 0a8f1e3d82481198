"""From a call of a kernel to C++: MLX writes the Metal source, and we edit only what C++ cannot parse."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from .errors import CompileError

MAX_BUFFERS = 31

# Each thread attribute, as an expression over the runtime's ThreadIds.
ATTRIBUTES = {
    "thread_position_in_grid": "U3(ids.in_grid)",
    "thread_position_in_threadgroup": "U3(ids.in_group)",
    "threadgroup_position_in_grid": "U3(ids.group)",
    "threads_per_threadgroup": "U3(ids.group_size)",
    "dispatch_threads_per_threadgroup": "U3(ids.full_group_size)",
    "threads_per_grid": "U3(ids.grid_size)",
    "threadgroups_per_grid": "(U3(ids.grid_size) + U3(ids.full_group_size) - 1) / U3(ids.full_group_size)",
    "thread_index_in_threadgroup": "ids.index",
    "thread_index_in_simdgroup": "ids.index % 32",
    "simdgroup_index_in_threadgroup": "ids.index / 32",
    "simdgroups_per_threadgroup": "SIMDGROUPS(ids.group_size)",
    "dispatch_simdgroups_per_threadgroup": "SIMDGROUPS(ids.full_group_size)",
    "threads_per_simdgroup": "32",
    "thread_execution_width": "32",
}

# What the runtime calls for each thread, and the table (its `Kernel`) that says where the kernel's memory lies.
ENTRY = """
#line 1 "entry"
#define U3(a) uint3(a[0], a[1], a[2])
#define SIMDGROUPS(a) (a[0] * a[1] * a[2] + 31) / 32
extern "C" {
__attribute__((no_sanitize("thread"))) static void sim_entry(size_t* buffers, const ThreadIds& ids) { %s(%s); }
__attribute__((weak)) extern char __start_tgmem[], __stop_tgmem[];
__attribute__((visibility("hidden"))) extern char __ehdr_start[], _end[];
void* sim_kernel[] = {(void*)sim_entry, __start_tgmem, __stop_tgmem, __ehdr_start, _end};
}
"""

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
FLOAT_LITERAL = r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?)"
THREADGROUP_VARIABLE = re.compile(
    r"(^[ \t]*#.*\n\s*|[;{}]\s*(?:alignas\(\w+\)\s*)?)"  # the start of a statement
    r"(?=(?:volatile\s+)?threadgroup\s+[\w:]+(?:\s*<[^;()]*>)?(?:\s+\w+)+\s*[\[;,])",
    re.M,
)
ARRAY_PARAMETER = re.compile(
    r"([(,]\s*(?:const\s+)?(?:device|constant|threadgroup)\s[\w\s:]+?)\s(\w+)\[[^\]]*\](?=\s*[,)])"
)

# Valid C++ that Metal 3.1 refuses.
FORBIDDEN = {
    r"\b(double|long\s+long|kernel|vertex|fragment|goto|new|delete|virtual)\b": "reserved or unsupported in MSL",
    r"\[[&=]?\]\s*\(": "lambdas need Metal 3.2",
    r"(?<=[;{}(,])\s*(?:const\s+)?(?:T|(?:float|half|bfloat|u?(?:char|short|int|long))\d*(?:_t)?)"
    r"\s*[*&]\s*\w+\s*[=,;)]": "a pointer or reference needs an address space",
}


@dataclass(frozen=True)
class Translation:
    cpp: str
    buffers: tuple[str, ...]  # in the order of the kernel's signature


def generated_source(kernel: Callable[..., Any], inputs: Sequence[mx.array], **call: Any) -> tuple[str, str]:
    """The name and text that a Mac would compile. Without Metal, MLX records a kernel only while it exports."""
    nodes: list[dict[str, Any]] = []
    mx.export_function(nodes.append, lambda *arrays: kernel(inputs=list(arrays), **call), *inputs)
    (node,) = (node for node in nodes if node.get("name") == "CustomKernel")
    name, text, *_ = node["arguments"]
    return name, text


def translate(name: str, text: str) -> Translation:
    """Keeps line numbers, so that messages point into the Metal source."""
    text = COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    callee = name
    if instance := re.search(r"template \[\[host_name[^\n]*decltype\((.*?)\) [^\n]*", text):
        text, callee = text.replace(instance[0], ""), instance[1]
    (signature,) = re.findall(rf"\[\[kernel\]\] void {re.escape(name)}\((.*?\]\])\) \{{", text, re.S)
    arguments, buffers = _arguments(signature)
    text = text.replace(signature, re.sub(r" \[\[.*?\]\]", "", signature)).replace("[[kernel]] ", "")
    for match, why in _violations(text):
        line = text.count("\n", 0, match.end()) + 1
        raise CompileError(f"kernel.metal:{line}: {why}: {' '.join(match[0].split())}")
    text = re.sub(FLOAT_LITERAL + r"h\b", r"half(\1)", text)
    text = re.sub(FLOAT_LITERAL + r"bf\b", r"bfloat(\1)", text)
    text = decay_array_parameters(THREADGROUP_VARIABLE.sub(r"\1SIM_THREADGROUP_VARIABLE ", text))
    return Translation('#line 1 "kernel.metal"\n' + text + ENTRY % (callee, ", ".join(arguments)), tuple(buffers))


def decay_array_parameters(text: str) -> str:
    """clang refuses an array parameter that has an address space, but takes the pointer it stands for."""
    return ARRAY_PARAMETER.sub(r"\1* \2", text)


def _arguments(signature: str) -> tuple[list[str], list[str]]:
    """The expression that the entry passes for each parameter, and the names of those that are buffers."""
    arguments: list[str] = []
    buffers: list[str] = []
    for kind, indirection, name, attribute in re.findall(r"\s*([^\n]*?)([*&]?) (\w+) \[\[(\w+)", signature):
        if attribute == "buffer":
            pointer = f"({kind}*)buffers[{len(buffers)}]"
            arguments.append(f"*{pointer}" if indirection == "&" else pointer)
            buffers.append(name)
        elif attribute in ATTRIBUTES:
            arguments.append(ATTRIBUTES[attribute])
        else:
            raise CompileError(f"the attribute {attribute} is not simulated")
    if len(buffers) > MAX_BUFFERS:
        raise CompileError(f"{len(buffers)} buffers, counting _shape, _strides and _ndim; Metal has {MAX_BUFFERS}")
    return arguments, buffers


def _violations(text: str) -> Iterator[tuple[re.Match[str], str]]:
    for pattern, why in FORBIDDEN.items():
        for match in re.finditer(pattern, text):
            yield match, why
    for match in re.finditer(r"^[ \t]*(?:static |const |constexpr )+[^;(){}=]*=", text, re.M):
        at_top = text.count("{", 0, match.start()) == text.count("}", 0, match.start())
        if at_top and not re.search(r"\b(constant|MLX_MTL_CONST)\b", match[0]):
            yield match, "a program-scope variable must be `constant`"
