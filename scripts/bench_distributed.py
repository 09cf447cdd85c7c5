"""Two ranks of one thread against one process of two, and against llama.cpp's RPC mode.

    python scripts/bench_distributed.py MODEL.gguf --llama-cpp llama.cpp/build/bin

Each round runs every engine once. A ratio is the median of the per-round ratios.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

Rates = list[float]  # tokens per second in prefill, and in decode
LOOPBACK = "127.0.0.1"


def capture_output(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8")
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed:\n{result.stderr[-1000:]}")
    return result.stdout


def measure_llmrun(
    arguments: argparse.Namespace, launcher: list[object], *options: object
) -> Rates:
    report = capture_output(
        *launcher, sys.executable, "-m", "llmrun", "bench", arguments.model, "--json", *options,
        "--prefill", arguments.prefill, "--decode", arguments.decode,
        "--repeats", arguments.repeats,
    )  # fmt: skip
    return [result["tokens_per_s"] for result in json.loads(report)["results"]]


def measure_llama_cpp_rpc(arguments: argparse.Namespace, thread_count: int) -> Rates:
    """Half of the layers on each of two servers, which therefore mostly run sequentially."""
    with ExitStack() as stack:
        servers = [
            stack.enter_context(start_rpc_server(arguments.llama_cpp, thread_count))
            for _ in range(2)
        ]
        report = capture_output(
            arguments.llama_cpp / "llama-bench", "-m", arguments.model, "--rpc", ",".join(servers),
            "-ngl", 999, "-t", 1, "-p", arguments.prefill, "-n", arguments.decode,
            "-r", arguments.repeats, "-o", "json",
        )  # fmt: skip
    return [median(result["samples_ts"]) for result in json.loads(report)]


@contextmanager
def start_rpc_server(directory: Path, thread_count: int) -> Iterator[str]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = directory / "ggml-rpc-server", "-H", LOOPBACK, "-p", port, "-t", thread_count
    devnull = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=devnull, stderr=devnull) as server:
        try:
            time.sleep(0.3)  # until it listens; llama-bench reports a failure
            yield f"{LOOPBACK}:{port}"
        finally:
            server.kill()


def select_engines(arguments: argparse.Namespace) -> dict[str, Callable[[], Rates]]:
    measure_mpi = partial(
        measure_llmrun, arguments, ["mpiexec", "-n", 2], "--backend", "mpi", "--threads", 1
    )
    engines = {
        "threads": partial(measure_llmrun, arguments, [], "--threads", 2),
        "rows": measure_mpi,
        "columns": partial(measure_mpi, "--split", "columns"),
    }
    if arguments.llama_cpp:
        engines |= {
            f"rpc-{count}": partial(measure_llama_cpp_rpc, arguments, count) for count in (1, 2)
        }
    return {name: engines[name] for name in arguments.only or engines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="holds llama-bench and ggml-rpc-server")
    parser.add_argument("--only", nargs="+", help="of threads, rows, columns, rpc-1 and rpc-2")
    for name, default in (("prefill", 256), ("decode", 32), ("repeats", 3), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()

    engines = select_engines(arguments)
    rounds = [{name: run() for name, run in engines.items()} for _ in range(arguments.rounds)]
    baseline = next(iter(engines))
    print(f"| Engine | Prefill | Against {baseline} | Decode | Against {baseline} |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in engines:
        cells = [name]
        for phase in range(2):
            rate = median(each[name][phase] for each in rounds)
            ratio = median(each[name][phase] / each[baseline][phase] for each in rounds)
            cells += [f"{rate:.1f}", f"{ratio:.2f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
