"""Runs the real GPU's code path on numba-cuda over a fake driver, which executes no kernel."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from llmrun.backends.cuda.kernels.threads import THREAD_COUNT
from tests.loader.models import FIXTURES
from tests.tiny import HOST_ISAS

ROOT, MODEL = FIXTURES.parent.parent, FIXTURES / "llama" / "hf"
GENERATE = "generate", MODEL, "--prompt", "a", "--backend", "cuda"
HIDE_EXTRA = "import sys; sys.modules['cuda'] = None"
needs_extra = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda extra")


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def run_llmrun_after(code, *arguments, **environment):
    return run_python(
        "-c", f"{code}; from llmrun.cli import main; main()", *arguments, **environment
    )


def assert_error(result, *fragments):
    *progress, line = result.stderr.splitlines()
    assert all(stage.endswith("...") for stage in progress), progress  # on a slow machine
    assert result.returncode == 1 and all(fragment in line for fragment in fragments), line


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """Return the environment in which a process loads the fake driver."""
    pytest.importorskip("numba_cuda", reason="needs the cuda extra")
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    from cuda.pathfinder import find_nvidia_header_directory

    directory, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("driver.c")
    options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", directory / "libcuda.so.1"
    subprocess.run(
        ["cc", "-I", find_nvidia_header_directory("cudart"), *options, source], check=True
    )
    (directory / "libcuda.so").symlink_to("libcuda.so.1")
    return {"LD_LIBRARY_PATH": directory}


@pytest.mark.parametrize(
    ("minor", "fragments"),
    [
        (14, ["needs numba-cuda", "pip install '.[cuda]'"]),
        (15, ["needs Python 3.14: numba-cuda has no build for 3.15"]),
    ],
)
def test_missing_numba_cuda_is_reported_in_one_line(minor, fragments):
    set_version = (
        "from types import SimpleNamespace; from llmrun.backends.cuda import backend; "
        f"backend.sys = SimpleNamespace(version_info=(3, {minor}, 0))"
    )
    result = run_llmrun_after(f"{HIDE_EXTRA}; {set_version}", *GENERATE)
    assert_error(result, *fragments)
    assert not result.stdout


def test_verify_skips_a_missing_gpu_unless_requested():
    verify = "verify", MODEL, "--context", 8, "--threads", 1, "--isa", HOST_ISAS[0], "--json"
    checks = json.loads(run_llmrun_after(HIDE_EXTRA, *verify).stdout)["checks"]
    assert [check["status"] for check in checks if "cuda" in check["name"]] == ["skipped"]
    assert_error(run_llmrun_after(HIDE_EXTRA, *verify, "--backend", "cuda"), "numba-cuda")


@needs_extra
@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_missing_driver_is_reported():
    assert_error(run_python("-m", "llmrun", *GENERATE), "needs NVIDIA's driver")


def test_missing_compilers_are_reported(driver):
    hide_nvvm = "from numba.cuda.cudadrv import nvvm; nvvm.is_available = lambda: False"
    result = run_llmrun_after(hide_nvvm, *GENERATE, **driver)
    assert_error(result, "needs NVIDIA's compilers", "pip install '.[cuda]'")


@pytest.mark.parametrize(
    ("driver_settings", "message"),
    [
        ({"DEVICES": 0}, "found no NVIDIA GPU"),
        ({"CAPABILITY": 75}, "needs compute capability 8.0; Fake GPU has 7.5"),
        ({"VERSION": 12080}, "needs a driver for CUDA 13; this one is for CUDA 12"),
        ({"MEMORY": 1000}, "of GPU memory, but Fake GPU has only"),
        ({"MEMORY": 500_000}, "Fake GPU is out of memory"),
        ({"LAUNCH_ERROR": 720}, "Fake GPU failed: CUDA_ERROR"),
    ],
    ids=str,
)
def test_unusable_gpu_is_reported(driver, driver_settings, message):
    assert_error(run_python("-m", "llmrun", *GENERATE, **driver, **driver_settings), message)


_STEPS = """
import gc, sys
from concurrent.futures import ThreadPoolExecutor
from llmrun.backends.cuda.backend import open_device
from llmrun.loader import open_model
from tests import tiny

checkpoint, device = open_model(sys.argv[1]).checkpoint, open_device()
free = device.get_free_memory()
with tiny.create_backend(checkpoint, "cuda") as backend:
    ThreadPoolExecutor().submit(tiny.compute_logits, backend, [1, 2, 3], 2).result()
    backend.copy_block(0, 0, 1)
    assert device.get_free_memory() < free - backend.weight_bytes
assert device.get_free_memory() == free
# From the disk cache, and never closed.
tiny.compute_logits(tiny.create_backend(checkpoint, "cuda"), [1])
gc.collect()
assert device.get_free_memory() == free
"""


def test_step_from_any_thread_is_one_cooperative_launch_and_leaks_no_memory(driver):
    result = run_python("-c", _STEPS, MODEL, **driver)
    assert (result.returncode, result.stderr) == (0, "")
    launches = [json.loads(line) for line in result.stdout.splitlines()]
    grid = {"blocks": 2 * 3, "threads": THREAD_COUNT, "cooperative": 1}  # the occupancy limit
    assert len(launches) == 3 and all(launch.items() >= grid.items() for launch in launches)


def test_attention_benchmark_compiles_and_rejects_unwritten_output(driver):
    assert_error(run_python("scripts/gpu/attention.py", **driver), "differs from numpy")
