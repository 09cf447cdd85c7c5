"""The checks that need a real GPU, offline and within half an hour: `make gpu-check`.

Any arguments go to speed.py.
"""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from cuda.pathfinder import find_nvidia_binary_utility

from llmrun import Error
from llmrun.backends.cuda.backend import open_device
from llmrun.backends.cuda.device import is_simulator_enabled

SCRIPT_DIRECTORY, PYTHON = Path(__file__).parent, sys.executable


def build_sanitizer_command(tool):
    program = find_nvidia_binary_utility("compute-sanitizer") or "compute-sanitizer"
    # The bindings probe the driver with calls that may fail. Those of llmrun raise if they do.
    options = "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
    return [program, *options, PYTHON, SCRIPT_DIRECTORY / "exercise.py"]


# (timeout in seconds, command). The first compiles each model's kernel for the next two.
STEPS = {
    "parity": (700, [PYTHON, "-m", "llmrun", "verify", "--backend", "cuda"]),
    "memory": (250, build_sanitizer_command("memcheck")),
    "races": (500, build_sanitizer_command("racecheck")),
    "attention": (30, [PYTHON, SCRIPT_DIRECTORY / "attention.py"]),
    "speed": (180, [PYTHON, SCRIPT_DIRECTORY / "speed.py", *sys.argv[1:]]),
}


def run_step(command, seconds):
    try:
        process = psutil.Popen(command)
    except FileNotFoundError:
        return f"failed: {command[0]} is not installed"
    try:
        return "failed" if process.wait(seconds) else "passed"
    except psutil.TimeoutExpired:
        for member in [*process.children(recursive=True), process]:  # releases the GPU
            with suppress(psutil.NoSuchProcess):
                member.kill()
        return "failed: timeout"


def main():
    if is_simulator_enabled():
        sys.exit("error: this check is for a real GPU, but NUMBA_ENABLE_CUDASIM is set")
    try:
        name = open_device().name
    except Error as error:
        sys.exit(f"error: {error}")
    outcomes = {}
    for step, (seconds, command) in STEPS.items():
        print(f"\n== {step}", flush=True)
        start_time = time.monotonic()
        outcomes[step] = run_step(command, seconds), time.monotonic() - start_time
    print(f"\n== {name}")
    for step, (outcome, seconds) in outcomes.items():
        print(f"{step:<10} {seconds:4.0f} s  {outcome}")
    sys.exit(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    main()
