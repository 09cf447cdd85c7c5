"""Benchmarks HTTP serving, speculative decoding and prefix caching, each against a baseline.

    python scripts/bench_serving.py MODEL --rows http --llama-server PATH
    python scripts/bench_serving.py MODEL --rows editing,prose,prefix
    python scripts/bench_serving.py MODEL --rows draft --draft SMALL_MODEL

A machine's speed drifts, so the variants of a benchmark are interleaved. Compare only their ratios.
"""

import argparse
import json
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from statistics import geometric_mean, median

from serving import ServerProcess, run_llmrun_server, run_server
from serving_prompts import REPORTED, TEXTS, TUNING

import llmrun

ROUND_COUNTS = {"http": 3, "editing": 2, "prose": 2, "draft": 1, "prefix": 3}
CLIENT_COUNT, PREFIX_LENGTH = 8, 2000
TOKENS_PER_SLICE = 32
QUESTIONS = ["Who repairs the gutter, and on which day?", "Why does a canal need reservoirs?"]

Prompts = list[list[int]]


def benchmark_http(args: argparse.Namespace, round_count: int) -> None:
    """Streamed, and timed from the first request to the last token, prefill included."""
    with ExitStack() as stack:
        model = stack.enter_context(llmrun.load(args.model, threads=args.threads))
        server = stack.enter_context(run_llmrun_server(args.model, "--threads", args.threads))
        variants: dict[str, Callable[..., int]] = {
            "llmrun serve": partial(generate_over_http, server),
            "Python API": partial(generate_in_process, model),
        }
        if args.llama_server:
            command = build_llama_command(args)
            peer = run_server(command, dict(os.environ), r"listening on \S+:(\d+)")
            variants["llama-server"] = partial(generate_over_http, stack.enter_context(peer))

        def measure_rate(name: str, seed: str, input_length: int, output_length: int) -> float:
            prompts = [
                make_document(model, input_length, f"{seed} {index}")
                for index in range(CLIENT_COUNT)
            ]
            start_time = time.perf_counter()
            token_count = variants[name](
                prompts, max_tokens=output_length, ignore_eos=True, temperature=0
            )
            assert token_count == CLIENT_COUNT * output_length, (
                f"{name} returned {token_count} tokens"
            )
            return token_count / (time.perf_counter() - start_time)

        for name in variants:
            measure_rate(name, "warm-up", 8, 4)
        rates: dict[str, list[float]] = {name: [] for name in variants}
        for round_index in range(round_count):
            for name in islice(cycle(variants), round_index, round_index + len(variants)):
                rates[name].append(
                    measure_rate(name, f"round {round_index}", args.prompt_tokens, args.tokens)
                )
    print_results(f"{CLIENT_COUNT} clients", "tokens/s", rates)


def generate_in_process(model: llmrun.Model, prompts: Prompts, **options: float) -> int:
    return sum(len(reply.tokens) for reply in model.generate_many(prompts, **options))


def generate_over_http(server: ServerProcess, prompts: Prompts, **options: float) -> int:
    def count_output_tokens(prompt: list[int]) -> int:
        body = {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
        _, events = server.send_request("/v1/completions", json.dumps(body | options).encode())
        *_, usage, _done = events.split(b"data: ")
        return json.loads(usage)["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(prompts)) as clients:
        return sum(clients.map(count_output_tokens, prompts))


def build_llama_command(args: argparse.Namespace) -> list[str]:
    context = CLIENT_COUNT * (args.prompt_tokens + 2 * args.tokens)
    flags = ["--model", args.model, "--threads", args.threads, "--parallel", CLIENT_COUNT]
    flags += ["--ctx-size", context, "--host", "127.0.0.1", "--port", 0, "--offline"]
    return [args.llama_server, *map(str, flags), *args.llama_flags.split()]


def benchmark_speculation(row: str, args: argparse.Namespace, round_count: int) -> None:
    """Two instances generate the same output, interleaved, one with speculation and one without."""
    draft, sampling = (args.draft, {"temperature": 0}) if row == "draft" else (None, {})
    load = partial(llmrun.load, args.model, draft=draft, threads=args.threads)
    with load() as first, load() as second:
        ratios, orderings = [], cycle([(first, second), (second, first)])
        for kind, prompt in (TUNING if args.tuning else REPORTED)[row].items():
            runs = [
                time_interleaved(
                    *next(orderings), prompt, seed=seed, max_tokens=args.tokens, **sampling
                )
                for seed in range(round_count)
            ]
            seconds, baseline_seconds, tokens, accepted, drafted = map(sum, zip(*runs))
            ratios.append(baseline_seconds / seconds)
            print(
                f"{row:8} {kind:9} {tokens / seconds:6.1f} against "
                f"{tokens / baseline_seconds:6.1f} tokens/s  {ratios[-1]:.2f}x  "
                f"({tokens} tokens, {accepted} of {drafted} draft tokens accepted)"
            )
    print(f"{row}: geometric mean {geometric_mean(ratios):.3f}x, median {median(ratios):.3f}x")


def time_interleaved(
    model: llmrun.Model, baseline_model: llmrun.Model, prompt: str, **options: float
) -> tuple[float, ...]:
    """Return both decode times, and the counts of decoded, accepted and draft tokens."""
    streams = (
        model.stream(prompt, **options),
        baseline_model.stream(prompt, speculate=False, **options),
    )
    seconds, pieces = [0.0, 0.0], [next(stream) for stream in streams]
    while pieces:
        for index, stream in enumerate(streams):
            start_time = time.perf_counter()
            pieces = list(islice(stream, TOKENS_PER_SLICE))
            seconds[index] += time.perf_counter() - start_time
    reply, baseline_reply = (stream.reply for stream in streams)
    assert reply.tokens == baseline_reply.tokens, "speculation changed the reply"
    timings = reply.timings
    return *seconds, timings.generated_tokens - 1, timings.accepted_tokens, timings.guessed_tokens


def benchmark_prefix_cache(args: argparse.Namespace, round_count: int) -> None:
    """Time to first token for two questions on one document, which is new in each round."""
    latencies: dict[str, list[float]] = {"cold": [], "shared": []}
    with llmrun.load(args.model, threads=args.threads) as model:
        model.generate("Hello", max_tokens=2)
        for round_index in range(round_count):
            shared = make_document(model, PREFIX_LENGTH, f"round {round_index}")
            for times, question in zip(latencies.values(), QUESTIONS):
                prompt = shared + model.tokenizer.encode(f"\n\n{question}", bos=False)
                start_time = time.perf_counter()
                model.generate(prompt, max_tokens=1)
                times.append((time.perf_counter() - start_time) * 1000)
    print_results("first token", "ms", latencies)


def make_document(model: llmrun.Model, length: int, seed: str) -> list[int]:
    """Return shuffled texts under a unique heading, which prevents prefix cache hits."""
    rng = random.Random(seed)
    texts = cycle(rng.sample(TEXTS, len(TEXTS)))
    text = f"{rng.getrandbits(32)}. Notes"
    while len(ids := model.tokenizer.encode(text)) < length:
        text += f"\n\n{next(texts)}"
    return ids[:length]


def print_results(title: str, unit: str, samples: dict[str, list[float]]) -> None:
    """Print each variant's median and range, and the first variant's median ratio to it."""
    (first_name, first), *_ = samples.items()
    for name, values in samples.items():
        ratio = median(a / b for a, b in zip(first, values))
        spread = f"({min(values):.1f} to {max(values):.1f})"
        comparison = "" if values is first else f"{first_name} is {ratio:.2f}x that"
        print(f"{title:12} {name:13} {median(values):7.1f} {unit} {spread:20} {comparison}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="for llama-server, a GGUF file")
    add("--rows", help=f"of {', '.join(ROUND_COUNTS)}; default: all, draft only with --draft")
    add("--rounds", type=int, help=f"default: {ROUND_COUNTS}")
    add("--tokens", type=int, default=128, help="max_tokens of each request; default: 128")
    add("--prompt-tokens", type=int, default=512, help="from each HTTP client; default: 512")
    add("--threads", type=int, default=2, help="default: 2")
    add("--tuning", action="store_true", help="use other prompts than those for reported figures")
    add("--draft", metavar="MODEL")
    add("--llama-server", metavar="PATH", help="a build for this machine's CPU")
    add("--llama-flags", default="", help="more flags for llama-server")
    args = parser.parse_args()
    available = [row for row in ROUND_COUNTS if row != "draft" or args.draft]
    selected = args.rows.split(",") if args.rows else available
    if not set(selected) <= set(available):
        parser.error(f"--rows takes some of {','.join(available)}; draft needs --draft")
    for row in selected:
        benchmarks = {"http": benchmark_http, "prefix": benchmark_prefix_cache}
        run_benchmark = benchmarks.get(row, partial(benchmark_speculation, row))
        run_benchmark(args, args.rounds or ROUND_COUNTS[row])


if __name__ == "__main__":
    main()
