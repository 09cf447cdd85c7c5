"""A benchmark adapter for each engine. All warm up, and none uses caching or speculation."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from llmrun.core.sampling_params import DEFAULT_TEMPERATURE, DEFAULT_TOP_P


class Workload(NamedTuple):
    phase: str  # prefill or decode
    token_count: int
    depth: int = 0
    stream_count: int = 1
    repeat_count: int = 3


class Throughput(NamedTuple):
    tokens_per_s: float
    share: float | None = None  # of the roofline, which only llmrun measures


Engine = Callable[[Workload], Throughput]


def _run_command(*command: object, **environment: str) -> subprocess.CompletedProcess[str]:
    arguments = list(map(str, command))
    with tempfile.TemporaryDirectory() as directory:  # some engines write a log file
        try:
            return subprocess.run(
                arguments, cwd=directory, env=os.environ | environment, check=True,
                capture_output=True, encoding="utf-8", errors="replace",
            )  # fmt: skip
        except OSError as error:
            sys.exit(f"cannot run {arguments[0]}: {error.strerror}")
        except subprocess.CalledProcessError as error:
            sys.exit(f"{' '.join(arguments)} failed:\n{error.stderr[-1000:]}")


def _get_lengths(workload: Workload) -> tuple[int, int]:
    return (workload.token_count, 0) if workload.phase == "prefill" else (0, workload.token_count)


def create_llmrun(model: Path, thread_count: int, options: list[object]) -> Engine:
    def measure_throughput(workload: Workload) -> Throughput:
        prefill, decode = _get_lengths(workload)
        process = _run_command(
            sys.executable, "-m", "llmrun", "bench", model, "--json", "--threads", thread_count,
            "--prefill", prefill, "--decode", decode, "--depth", workload.depth,
            "--streams", workload.stream_count, "--repeats", workload.repeat_count, *options,
        )  # fmt: skip
        (result,) = json.loads(process.stdout)["results"]
        return Throughput(result["tokens_per_s"], result["peak_share"] or result["bandwidth_share"])

    return measure_throughput


def create_llama_cpp(directory: Path, model: Path, thread_count: int) -> Engine:
    def measure_throughput(workload: Workload) -> Throughput:
        options = "-m", model, "-t", thread_count
        if workload.stream_count > 1:
            return _run_batched_bench(directory, workload, *options, "-tb", thread_count)
        prefill, decode = _get_lengths(workload)
        return _run_llama_bench(
            directory, workload, *options, "-p", prefill, "-n", decode, "-d", workload.depth
        )

    return measure_throughput


def create_ik_llama_cpp(directory: Path, model: Path, thread_count: int) -> Engine:
    """Use its fastest settings: run-time repacking and flash attention."""

    def measure_throughput(workload: Workload) -> Throughput:
        options = "-m", model, "-t", thread_count, "-fa", 1
        if workload.stream_count > 1:
            return _run_batched_bench(directory, workload, *options, "-tb", thread_count, "-rtr")
        prefill, decode = (0, 0) if workload.depth else _get_lengths(workload)
        depth_options = (
            ("-gp", f"{workload.depth},{workload.token_count}") if workload.depth else ()
        )
        return _run_llama_bench(
            directory, workload, *options, "-rtr", 1, "-p", prefill, "-n", decode, *depth_options
        )

    return measure_throughput


def _run_llama_bench(directory: Path, workload: Workload, *options: object) -> Throughput:
    process = _run_command(
        directory / "llama-bench", *options, "-r", workload.repeat_count, "-o", "json"
    )
    (result,) = json.loads(process.stdout)
    return Throughput(median(result["samples_ts"]))


def _run_batched_bench(directory: Path, workload: Workload, *options: object) -> Throughput:
    context = workload.stream_count * (workload.token_count + 1)
    process = _run_command(
        directory / "llama-batched-bench", *options, "-c", context,
        "-npp", 1, "-ntg", workload.token_count,
        "-npl", ",".join([str(workload.stream_count)] * (1 + workload.repeat_count)),
    )  # fmt: skip
    lines = (process.stdout + process.stderr).splitlines()
    header, _, _warm_up, *rows = (line.split("|") for line in lines if line.startswith("|"))
    column = [cell.strip() for cell in header].index("S_TG t/s")
    return Throughput(median(float(row[column]) for row in rows))


def create_openvino(python: Path, directory: Path, thread_count: int) -> Engine:
    def measure_throughput(workload: Workload) -> Throughput:
        script = Path(__file__).with_name("time_openvino.py")
        arguments = thread_count, workload.token_count, workload.depth, workload.repeat_count
        # CI=true disables its telemetry without changing the user's saved setting.
        process = _run_command(python, script, directory, workload.phase, *arguments, CI="true")
        return Throughput(float(process.stdout.splitlines()[-1]))

    return measure_throughput


def create_runq(program: Path, model: Path, tokenizer: Path, thread_count: int) -> Engine:
    """Use the sampling parameters of `llmrun bench`."""

    def measure_sample(workload: Workload) -> float:
        process = _run_command(
            program, model, "-z", tokenizer, "-n", workload.token_count,
            "-s", random.randrange(1, 2**31),
            "-t", DEFAULT_TEMPERATURE, "-p", DEFAULT_TOP_P, OMP_NUM_THREADS=str(thread_count),
        )  # fmt: skip
        return float(re.findall(r"achieved tok/s: (\S+)", process.stderr)[0])

    def measure_throughput(workload: Workload) -> Throughput:
        _warm_up, *rates = (measure_sample(workload) for _ in range(1 + workload.repeat_count))
        return Throughput(median(rates))

    return measure_throughput
