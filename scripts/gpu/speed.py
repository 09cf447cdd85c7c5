"""Compare the cuda backend's speed with its targets, which are for an H100 or H200 and an 8B shape.

python scripts/gpu/speed.py [CONFIG] [--transformers PYTHON]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from numba import cuda

from llmrun.backends.cuda.gpu import Gpu

SCRIPT_DIRECTORY = Path(__file__).parent
PREFILL_TOKENS, DECODE_TOKENS = 512, 128
LOAD_COUNT, THREAD_COUNT = 4, 256  # a thread's loads overlap


@cuda.jit
def read_words(words, out):
    """The words are all zero, so it only reads."""
    first, combined = cuda.blockIdx.x * (LOAD_COUNT * THREAD_COUNT) + cuda.threadIdx.x, 0
    for load in range(LOAD_COUNT):
        combined |= words[first + load * THREAD_COUNT]
    if combined:
        out[0] = combined


def measure_bandwidth(gpu):
    """Return the higher of the read and copy rates in GB/s, on far more than the L2 cache."""
    block_count = min(4 << 30, gpu.get_free_memory() // 4) // (8 * LOAD_COUNT * THREAD_COUNT)
    source = cuda.to_device(np.zeros(block_count * LOAD_COUNT * THREAD_COUNT, np.int64))
    target = cuda.device_array_like(source)

    def measure_rate(pass_count, action):
        start, end = cuda.event(), cuda.event()
        start.record()
        for _ in range(10):
            action()
        end.record()
        end.synchronize()
        return 10 * pass_count * source.nbytes / start.elapsed_time(end) / 1e6

    read_case = 1, lambda: read_words[block_count, THREAD_COUNT](source, target)
    copy_case = 2, lambda: target.copy_to_device(source)
    return max(measure_rate(*case) for case in (read_case, copy_case) for _ in range(3))


def capture_output(*command):
    if (result := subprocess.run(list(map(str, command)), stdout=subprocess.PIPE)).returncode:
        sys.exit(result.returncode)  # it has printed the error
    return result.stdout


def check_target(target, value, label):
    print(f"{'met' if value >= target else 'missed':<8} {label}: {value:,.2f}; target {target:,}")
    return value >= target


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "config", nargs="?", default=SCRIPT_DIRECTORY.parents[1] / "models/llama-3.1-8b.json"
    )
    parser.add_argument("--transformers", metavar="PYTHON", help="an interpreter with it and torch")
    arguments = parser.parse_args()

    # Each benchmark runs in a subprocess, whose exit frees its GPU memory.
    bench = capture_output(
        sys.executable, "-m", "llmrun", "bench", arguments.config, "--random-weights", "--json",
        "--backend", "cuda", "--prefill", PREFILL_TOKENS, "--decode", DECODE_TOKENS,
    )  # fmt: skip
    prefill, decode = json.loads(bench)["results"]
    print(f"decode: {decode['tokens_per_s']:,.1f} tokens/s, {decode['gb_per_s']:,.0f} GB/s")
    met = [check_target(5000, prefill["tokens_per_s"], f"prefill of {PREFILL_TOKENS}, in tokens/s")]
    if arguments.transformers:
        script = SCRIPT_DIRECTORY / "time_transformers.py"
        transformers_rate = float(
            capture_output(arguments.transformers, script, arguments.config, DECODE_TOKENS)
        )
        label = f"decode over transformers' {transformers_rate:,.1f} tokens/s in bfloat16"
        met.append(check_target(2, decode["tokens_per_s"] / transformers_rate, label))
    else:
        print("skipped  decode over transformers: needs --transformers")
    bandwidth = measure_bandwidth(gpu := Gpu())
    met.append(
        check_target(
            0.8, decode["gb_per_s"] / bandwidth, f"fraction of {gpu.name}'s {bandwidth:,.0f} GB/s"
        )
    )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
