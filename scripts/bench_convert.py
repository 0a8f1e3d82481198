"""Measure `convert`: its peak memory as models grow, its speed against a copy, the low-bit search, and the demo's loss.

    python scripts/bench_convert.py [--only native|low-bit|search|demo] [--folder DIR]

It makes checkpoints of 2 to 5 GB in DIR, with experts and Engram rows of the released sizes, and needs 11 GB there.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import mlx.core as mx

from ds4mlx import convert
from ds4mlx.hub import DEMO
from ds4mlx.quant.lowbit import search
from ds4mlx.quant.matrix import FP4, Format, Matrix
from ds4mlx.tools.evaluate import evaluate
from tests.support.make_checkpoint import make_checkpoint

RELEASED_EXPERT_WEIGHTS = 40 * 384 * 3 * 5120 * 2304

# In a process of its own, which starts small, and copying Engram as if to another disk.
CHILD = """
import json, os, resource, sys, time
import mlx.core as mx
from ds4mlx import convert

def refuse(*_):
    raise OSError

os.link, start = refuse, time.perf_counter()
convert(*sys.argv[1:3], **json.loads(sys.argv[3]))
resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, max(resident, mx.get_peak_memory()))
"""


def make(folder, layers, experts, engram_rows):
    config = json.loads((Path(__file__).parents[1] / "tests" / "data" / "v41-tiny.json").read_text())
    config["text_config"] |= {
        "hidden_size": 5120,
        "moe_intermediate_size": 2304,
        "num_hidden_layers": layers,
        "n_routed_experts": experts,
        "num_experts_per_tok": 1,
        "compress_ratios": [0] * layers,
        "kv_source_layer_ids": [],
        "index_source_layer_ids": [],
        "num_nextn_predict_layers": 0,
        "engram_layer_ids": [0],
        "engram_head_dim": 256,
        "engram_vocab_size": engram_rows // 6,
    }
    shutil.rmtree(folder, ignore_errors=True)
    size = make_checkpoint(config, folder)
    os.sync()
    return size


def forget(folder):
    """Drops the files from the page cache, where the system has a call for that."""
    for path in folder.iterdir() if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed_copy(source, out):
    """Seconds until the copy returns, and until it is on the disk, as a conversion is when it returns."""
    forget(source)
    start = time.perf_counter()
    shutil.copytree(source, out)
    returned = time.perf_counter() - start
    for path in out.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
    durable = time.perf_counter() - start
    shutil.rmtree(out)
    return returned, durable


def timed_convert(source, out, **options):
    forget(source)
    seconds, peak = subprocess.check_output([sys.executable, "-c", CHILD, source, out, json.dumps(options)]).split()
    shutil.rmtree(out)
    return float(seconds), int(peak)


def bench_native(source, out):
    for layers, rows in (4, 2_000_000), (8, 8_000_000):
        size = make(source, layers, 16, rows)
        trials = [(*timed_copy(source, out), *timed_convert(source, out)) for _ in range(3)]
        returned, durable, seconds, peak = map(statistics.median, zip(*trials, strict=True))
        print(
            f"native, {size / 1e9:.1f} GB, {layers} layers, {rows:,} Engram rows: peak {peak / 1e9:.2f} GB, "
            f"{size / seconds / 1e6:.0f} MB/s: {returned / seconds:.2f} times the speed of a plain copy, "
            f"{durable / seconds:.2f} times that of a copy with fsync",
            flush=True,
        )


def bench_low_bit(source, out):
    for layers, rows in (1, 100_000), (2, 400_000):
        make(source, layers, 2, rows)
        _, peak = timed_convert(source, out, recipe="q2", engram_bits=4)
        print(f"q2 with 4-bit Engram, {layers} layers, {rows:,} Engram rows: peak {peak / 1e9:.2f} GB", flush=True)


def bench_search(*_):
    keys = mx.random.split(mx.random.key(0), 3)
    shape = (819, 5120)
    codes = mx.random.randint(0, 256, (shape[0], shape[1] // 2), key=keys[0]).astype(mx.uint8).view(mx.uint32)
    scales = mx.random.randint(120, 122, (shape[0], shape[1] // 32), key=keys[1]).astype(mx.uint8)
    samples = {
        "normal weights rounded to FP4": Matrix(FP4, *mx.quantize(mx.random.normal(shape, key=keys[2]), mode="mxfp4")),
        "FP4 codes drawn uniformly": Matrix(FP4, codes, scales),
    }
    for name, matrix in samples.items():
        mx.eval(weights := matrix.dequantize())
        for bits in 2, 3:
            format = Format("affine", bits, 64)
            start = time.perf_counter()
            mx.eval((ours := search(weights, format)).arrays)
            hours = (time.perf_counter() - start) / weights.size * RELEASED_EXPERT_WEIGHTS / 3600
            plain = Matrix(format, *mx.quantize(weights.astype(mx.bfloat16), 64, bits))
            error, theirs = (mx.square(m.dequantize() - weights).sum().item() for m in (ours, plain))
            print(
                f"{bits} bits, {name}: relative squared error {error / mx.square(weights).sum().item():.4f}, "
                f"{error / theirs:.3f} of mx.quantize's; the release would take {hours:.1f} h on {mx.default_device()}"
            )


def bench_demo(_, out):
    """Every other topic of the toy's training text calibrates, and the rest are scored."""
    topics = tomllib.loads((Path(__file__).parent / "demo" / "text.toml").read_text(encoding="utf-8"))["topics"]
    texts = ["\n".join([*topic["questions"], topic["thought"], *topic["answers"]]) for topic in topics.values()]
    guided = {"calibration_text": "\n\n".join(texts[::2])}
    for name, options in {
        "native": {},
        "q8": {"recipe": "q8"},
        "q3": {"recipe": "q3"},
        "q3, calibrated": {"recipe": "q3", **guided},
        "q2": {"recipe": "q2"},
        "q2, calibrated": {"recipe": "q2", **guided},
        **{f"{bits}-bit dense weights": {"dense_bits": bits} for bits in (6, 5, 4)},
        "6-bit Engram": {"engram_bits": 6},
        "4-bit Engram": {"engram_bits": 4},
    }.items():
        convert(DEMO, out, **options)
        result = evaluate(out, "\n\n".join(texts[1::2]), DEMO, context=128, dtype="float32")
        shutil.rmtree(out)
        print(
            f"the demo, {name}: KL {result.against.kl:.4f}, "
            f"same top token {result.against.top_token_agreement:.1%} of {result.tokens:,}",
            flush=True,
        )


def main():
    benches = {"native": bench_native, "low-bit": bench_low_bit, "search": bench_search, "demo": bench_demo}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=benches)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    for name in [args.only] if args.only else benches:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            benches[name](Path(folder) / "source", Path(folder) / "out")


if __name__ == "__main__":
    main()
