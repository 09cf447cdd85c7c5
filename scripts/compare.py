"""Benchmark llmrun and other engines in interleaved rounds, and print rates and ratios.

    python scripts/compare.py model.gguf --llama-cpp BIN --ik BIN --rows prefill,decode
    python scripts/compare.py stories15M-v2.bin --runq ./runq -z tokenizer.bin
    python scripts/compare.py --json results.json --svg chart.svg

A machine's speed drifts, so only the ratios within one row are comparable. With --json, rows
accumulate in that file across runs, and the table and the chart show all of them.
"""

import argparse
import json
import sys
from pathlib import Path

from comparison import engines, report
from comparison.engines import Engine, Workload

ROWS = {
    "prefill": ("prefill 512", Workload("prefill", 512)),
    "prefill-4096": ("prefill 4096", Workload("prefill", 4096, repeat_count=1)),
    "decode": ("decode", Workload("decode", 128)),
    "decode-4096": ("decode at depth 4096", Workload("decode", 64, depth=4096, repeat_count=1)),
    "streams": ("decode, 8 streams", Workload("decode", 64, stream_count=8)),
    "avx2-prefill": ("prefill 512, AVX2", Workload("prefill", 512)),
    "avx2-decode": ("decode, AVX2", Workload("decode", 128)),
    "sampling": ("decode with sampling", Workload("decode", 250)),
    "scaling": ("prefill 512, against 1 thread", Workload("prefill", 512)),
}


def create_engines(row: str, args: argparse.Namespace) -> dict[str, Engine]:
    """Return llmrun, and then each configured engine that supports the row's workload."""
    model, threads = args.model, args.threads
    llmrun_options = ["--tokenizer", args.tokenizer] if args.tokenizer else []
    baselines: dict[str, Engine | None]
    if row == "scaling":
        baselines = {"llmrun, 1 thread": engines.create_llmrun(model, 1, llmrun_options)}
    elif row == "sampling":
        baselines = {
            "runq.c": args.runq and engines.create_runq(args.runq, model, args.tokenizer, threads)
        }
    elif row.startswith("avx2"):
        llmrun_options = [*llmrun_options, "--isa", "avx2"]
        directory = args.llama_cpp_avx2
        baselines = {"llama.cpp": directory and engines.create_llama_cpp(directory, model, threads)}
    else:
        baselines = {
            "llama.cpp": args.llama_cpp
            and engines.create_llama_cpp(args.llama_cpp, model, threads),
            "ik_llama.cpp": args.ik and engines.create_ik_llama_cpp(args.ik, model, threads),
        }
        if args.openvino and row != "streams":
            baselines["OpenVINO GenAI"] = engines.create_openvino(*args.openvino, threads)
    available = {name: engine for name, engine in baselines.items() if engine}
    return {"llmrun": engines.create_llmrun(model, threads, llmrun_options), **available}


def measure_row(row: str, args: argparse.Namespace) -> report.Row:
    title, workload = ROWS[row]
    named_engines = list(create_engines(row, args).items())
    result = report.Row(args.name or args.model.stem, title, args.threads)
    for round_index in range(args.rounds):
        offset = round_index % len(named_engines)  # rotate the order
        for name, engine in named_engines[offset:] + named_engines[:offset]:
            rate, share = engine(workload)
            print(f"{title}, round {round_index + 1}: {name} {rate:.1f} tokens/s", file=sys.stderr)
            result.rates.setdefault(name, []).append(rate)
            if name == "llmrun":
                result.shares.append(share)
    return result


def parse_existing_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()  # not resolved: a virtual environment's Python is a symlink


def parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        type=parse_existing_path,
        help="a GGUF file, or for runq.c a llama2.c v2 file",
    )
    add("--name", help="the model's label; default: its file name")
    add("-z", "--tokenizer", type=parse_existing_path, help="tokenizer.bin, for a llama2.c model")
    add("--rows", help=f"of {', '.join(ROWS)}; default: prefill,decode, or with --runq, sampling")
    add("--threads", type=parse_positive_integer, default=2, help="default: 2")
    add("--rounds", type=parse_positive_integer, default=3, help="default: 3")
    add(
        "--llama-cpp",
        type=parse_existing_path,
        metavar="BIN",
        help="directory of a build for this CPU",
    )
    add(
        "--llama-cpp-avx2",
        type=parse_existing_path,
        metavar="BIN",
        help="directory of a build for AVX2 only",
    )
    add(
        "--ik", type=parse_existing_path, metavar="BIN", help="directory of ik_llama.cpp's programs"
    )
    add("--openvino", type=parse_existing_path, nargs=2, metavar=("PYTHON", "DIRECTORY"),
        help="a Python with openvino-genai, and the model's int8 export")  # fmt: skip
    add(
        "--runq",
        type=parse_existing_path,
        metavar="PROGRAM",
        help="runq.c, built with -Ofast and OpenMP",
    )
    add("--json", type=Path, metavar="FILE", help="merge the rows into this file")
    add("--svg", type=Path, metavar="FILE", help="draw a chart")
    args = parser.parse_args()
    args.rows = (args.rows or ("sampling" if args.runq else "prefill,decode")).split(",")
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"unknown row {unknown.pop()!r}; choose from {', '.join(ROWS)}")
    if not args.model and not (args.json and args.json.exists()):
        parser.error("specify a model, or --json with an existing results file")
    if args.runq and not args.tokenizer:
        parser.error("--runq needs --tokenizer")
    return args


def main() -> None:
    args, rows = parse_arguments(), {}
    if args.json and args.json.exists():
        rows = {row.key: row for row in report.read_rows(args.json)}
    for name in args.rows if args.model else ():
        row = measure_row(name, args)
        rows[row.key] = row
        if args.json:
            serialized = json.dumps([vars(each) for each in rows.values()], indent=1)
            args.json.write_text(serialized + "\n", encoding="utf-8")
    print(report.format_markdown(list(rows.values())))
    if args.svg:
        args.svg.write_text(report.render_svg(list(rows.values())), encoding="utf-8")


if __name__ == "__main__":
    main()
