"""Time attention synchronized by __syncthreads against the same with a cooperative group.

    python scripts/gpu/attention.py [--runs N]

Q, K and V are 1024 x 1024 in float32, and every run is checked against numpy. The kernels are in
attention.cu, since numba-cuda has no thread-block group. Needs a GPU and the cuda extra.
"""

import argparse
import sys
from pathlib import Path
from statistics import mean, pstdev

import numpy as np
from cuda.core import Device as CoreDevice
from cuda.core import LaunchConfig, Program, ProgramOptions, launch
from cuda.pathfinder import find_nvidia_header_directory
from numba import cuda

from llmrun import Error
from llmrun.backends.cuda.gpu import Gpu

SIZE, WARP_SIZE, WARP_COUNT = 1024, 32, 8  # as in attention.cu
KERNELS = "with_syncthreads", "with_thread_block_group"
TOLERANCE = 1e-4  # outputs are about 0.05, and a lost tile of keys would move them by 0.003


def compile_kernels(architecture):
    headers = [find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    options = ProgramOptions(arch=architecture, include_path=headers, std="c++17")
    source = Path(__file__).with_suffix(".cu").read_text()
    return Program(source, "c++", options).compile("cubin")


def compute_reference(q, k, v):
    scores = q.astype(np.float64) @ k.T / np.sqrt(SIZE)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ v / weights.sum(axis=1, keepdims=True)


def time_kernel(kernel, stream, inputs):
    """Return the elapsed milliseconds and the output."""
    out = cuda.to_device(np.full((SIZE, SIZE), np.nan, np.float32))
    addresses = [array.__cuda_array_interface__["data"][0] for array in (*inputs, out)]
    start, end = cuda.event(), cuda.event()
    start.record()
    launch(
        stream,
        LaunchConfig(grid=SIZE // WARP_COUNT, block=WARP_COUNT * WARP_SIZE),
        kernel,
        *addresses,
    )
    end.record()
    end.synchronize()
    return start.elapsed_time(end), out.copy_to_host()


def compare_kernels(run_count):
    name, device = Gpu().name, CoreDevice()
    code = compile_kernels(f"sm_{device.arch}")
    kernels = {kernel_name: code.get_kernel(kernel_name) for kernel_name in KERNELS}
    matrices = np.random.default_rng(0).standard_normal((3, SIZE, SIZE), np.float32)
    inputs, expected = (
        [cuda.to_device(kernel_name) for kernel_name in matrices],
        compute_reference(*matrices),
    )
    times = {kernel_name: [] for kernel_name in KERNELS}
    for _ in range(1 + run_count):  # interleaved, so that clock drift affects both
        for kernel_name, kernel in kernels.items():
            milliseconds, actual = time_kernel(kernel, device.default_stream, inputs)
            if not (error := np.abs(actual - expected).max()) <= TOLERANCE:
                raise Error(f"{kernel_name} differs from numpy by {error:.2g}")
            times[kernel_name].append(milliseconds)
    print(f"{name}, {SIZE} x {SIZE}: mean of {run_count} runs, each within {TOLERANCE} of numpy")
    for kernel_name, (_warm_up, *samples) in times.items():
        print(f"{kernel_name:<24} {mean(samples):.3f} ± {pstdev(samples):.3f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=100, help="default: 100")
    try:
        compare_kernels(max(1, parser.parse_args().runs))
    except Error as error:
        sys.exit(f"error: {error}")
