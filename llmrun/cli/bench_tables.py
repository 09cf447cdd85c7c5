"""The terminal output of `llmrun bench`."""

from collections import defaultdict

from rich.table import Table

from llmrun.backends.mpi.rank_cost import RankCost
from llmrun.benchmark.host import Machine, MemoryUsage
from llmrun.benchmark.profiler import ProfileEntry
from llmrun.benchmark.runner import Benchmark, BenchmarkResult
from llmrun.benchmark.sync import SyncCost
from llmrun.cli.output import create_console
from llmrun.core.sizes import format_size
from llmrun.core.terminal import strip_control_characters

_MAX_BAR_WIDTH = 8  # characters


def print_benchmark(machine: Machine, benchmark: Benchmark) -> None:
    console = create_console()
    console.print(
        f"{strip_control_characters(benchmark.files.name)} on {_describe_machine(machine)}"
    )
    by_test: dict[str, list[BenchmarkResult]] = defaultdict(list)
    for result in benchmark.results:
        by_test[_format_title(result)].append(result)
    for title, results in by_test.items():
        console.print(f"\n{title}", style="bold")
        console.print(_build_results_table(results))
        for result in results:
            if result.profile:
                console.print(f"\n  {result.backend} x{result.threads}, {result.isa}:")
                console.print(_build_profile_table(result.profile))
            if result.ranks:
                console.print(f"\n  mpi x{result.threads}, {result.isa}, per token:")
                console.print(_build_rank_table(result.ranks))
    console.print(
        f"\nExcluded from the timings: compiling {benchmark.compile_seconds:.1f} s, "
        f"loading {benchmark.load_seconds:.1f} s."
    )
    for rank, memory in enumerate(benchmark.memory_usages):
        rank_label = f" of rank {rank}:" if len(benchmark.memory_usages) > 1 else ""
        console.print(_describe_memory(memory, rank_label))


def print_sync_costs(machine: Machine, costs: list[SyncCost]) -> None:
    max_nanoseconds = max(cost.nanoseconds for cost in costs)
    table = _create_table(["operation"], ["threads", "ns/op", "range"])
    table.add_column()
    for cost in costs:
        sample_range = f"{min(cost.samples):.1f}-{max(cost.samples):.1f}"
        cells = str(cost.threads), f"{cost.nanoseconds:.1f}", sample_range
        table.add_row(cost.name, *cells, _format_bar(cost.nanoseconds / max_nanoseconds))
    create_console().print(f"{_describe_machine(machine)}\n", table, sep="\n")


def _describe_machine(machine: Machine) -> str:
    threads = f"{machine.default_threads} ({machine.default_threads_reason})"
    return f"{machine.cpu}\nDefault threads: {threads}"


def _describe_memory(memory: MemoryUsage, rank_label: str) -> str:
    return (
        f"Peak memory{rank_label} {format_size(memory.peak_bytes)}, against a bound of "
        f"{format_size(memory.bound_bytes)}\n(1.15 x {format_size(memory.weight_bytes)} of weights "
        f"+ {format_size(memory.kv_bytes)} of KV cache + 300 MB)."
    )


def _format_title(result: BenchmarkResult) -> str:
    depth = f" at depth {result.depth}" if result.depth else ""
    streams = f", {result.streams} streams in total" if result.streams > 1 else ""
    return f"{result.test.capitalize()} of {result.tokens} tokens{depth}{streams}"


def _build_results_table(results: list[BenchmarkResult]) -> Table:
    is_decode = results[0].test == "decode"
    max_rate = max(result.tokens_per_s for result in results)
    roofline_header = "GB/s of bandwidth" if is_decode else "GMAC/s of peak"
    table = _create_table(["backend", "isa"], ["threads", "tokens/s", roofline_header])
    if len(results) > 1:
        table.add_column("speed-up")
    for result in results:
        if is_decode:
            achieved, roofline = result.gb_per_s, result.bandwidth_gb_per_s
            share = result.bandwidth_share
        else:
            achieved, roofline = result.gmacs_per_s, result.peak_gmacs_per_s
            share = result.peak_share
        rate = f"{result.tokens_per_s:.1f} ±{result.deviation / result.tokens_per_s:.0%}"
        utilization = f"{achieved:.1f}" + (f" = {share:.0%} of {roofline:.0f}" if roofline else "")
        cells = [result.backend, result.isa, str(result.threads), rate, utilization]
        if len(results) > 1:
            speedup = result.tokens_per_s / results[0].tokens_per_s
            cells.append(f"{speedup:.2f}x {_format_bar(result.tokens_per_s / max_rate)}")
        table.add_row(*cells)
    return table


def _build_profile_table(entries: list[ProfileEntry]) -> Table:
    table = _create_table(["  stage"], ["µs/token", "time", "of roofline"])
    for entry in entries:
        roofline = "" if entry.limit_share is None else f"{entry.limit_share:.0%}"
        microseconds = f"{entry.seconds_per_token * 1e6:.1f}"
        table.add_row(f"  {entry.name}", microseconds, f"{entry.time_share:.1%}", roofline)
    return table


def _build_rank_table(costs: list[RankCost]) -> Table:
    table = _create_table(["  rank"], ["compute µs", "collectives µs", "sent"])
    for rank, cost in enumerate(costs):
        durations = (f"{s * 1e6:.1f}" for s in (cost.compute_seconds, cost.collective_seconds))
        table.add_row(f"  {rank}", *durations, format_size(cost.bytes_sent))
    return table


def _create_table(text_columns: list[str], numeric_columns: list[str]) -> Table:
    table = Table(*text_columns, box=None, pad_edge=False, header_style="dim")
    for header in numeric_columns:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _format_bar(fraction: float) -> str:
    full_count, eighths = divmod(max(1, round(fraction * _MAX_BAR_WIDTH * 8)), 8)
    return "█" * full_count + " ▏▎▍▌▋▊▉"[eighths].strip()
