"""`llmrun bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from llmrun.cli import sweeps
from llmrun.cli.options import Json, ModelOptions, make_option
from llmrun.cli.output import write_json
from llmrun.cli.progress import show_progress
from llmrun.cli.sweeps import BackendList, IsaList, ListOption, ThreadList, parse_integers
from llmrun.core.backend_config import require_integer
from llmrun.core.errors import Error

if TYPE_CHECKING:
    from llmrun.benchmark.workloads import Workload

DEFAULT_PREFILL_LENGTH, DEFAULT_DECODE_LENGTH = 512, 128


def bench(
    model_options: ModelOptions,
    prefill: Annotated[ListOption, make_option("--prefill", metavar="N,...",
        help=f"Prompt lengths; 0 skips this test. Default: {DEFAULT_PREFILL_LENGTH}.")] = None,
    decode: Annotated[ListOption, make_option("--decode", metavar="N,...",
        help=f"Tokens to generate; 0 skips this test. Default: {DEFAULT_DECODE_LENGTH}.")] = None,
    depth: Annotated[ListOption, make_option("--depth", metavar="N,...",
        help="Tokens already in the context. Default: 0.")] = None,
    streams: Annotated[ListOption, make_option("--streams", metavar="N,...",
        help="Sequences decoded together. Default: 1.")] = None,
    repeats: Annotated[int, make_option("-r", "--repeats", metavar="N",
        help="Samples of each test, after a warm-up. Default: 5.")] = 5,
    profile: Annotated[bool, make_option("--profile",
        help="Add each kernel's time and its fraction of the roofline.")] = False,
    sync: Annotated[bool, make_option("--sync",
        help="Instead of a model, time barriers, shared cache lines and a mutex.")] = False,
    as_json: Json = False,
    threads: ThreadList = None,
    backend: BackendList = None,
    isa: IsaList = None,
) -> None:  # fmt: skip
    """Measure prefill and decode throughput against this machine's roofline.

    Every combination of the lists is run: `llmrun bench --threads 1,2,4 --depth 0,4096`
    """
    sweep = sweeps.parse_sweep(model_options, threads, backend, isa)
    require_integer("--repeats", repeats, 1)
    if sync:
        _run_sync_benchmark(sweep.thread_counts, repeats, as_json)
        return
    lengths = parse_integers("--prefill", prefill, 0), parse_integers("--decode", decode, 0)
    depths = parse_integers("--depth", depth, 0) or [0]
    stream_counts = parse_integers("--streams", streams, 1) or [1]
    kv_memory = sweeps.parse_kv_memory(model_options)
    with show_progress() as progress:
        files = sweeps.open_model_files(model_options, progress)
        context = files.checkpoint.config.context
        workloads = _create_workloads(*lengths, depths, stream_counts, context)

        from llmrun.benchmark.host import describe_machine
        from llmrun.benchmark.runner import Benchmark
        from llmrun.cli.bench_tables import print_benchmark

        benchmark = Benchmark(files, workloads, repeats, profile, kv_memory, progress)
        benchmark.run(sweep.list_configs())
    if not as_json:
        print_benchmark(describe_machine(), benchmark)
        return
    memory_usages = list(map(asdict, benchmark.memory_usages))
    write_json({
        "machine": asdict(describe_machine()), "model": files.name,
        "compile_seconds": benchmark.compile_seconds, "load_seconds": benchmark.load_seconds,
        "memory": memory_usages[0], "rank_memory": memory_usages,
        "results": list(map(asdict, benchmark.results)),
    })  # fmt: skip


def _create_workloads(
    prefill_lengths: list[int], decode_lengths: list[int], depths: list[int],
    stream_counts: list[int], context: int,
) -> list["Workload"]:  # fmt: skip
    """A default length shrinks to fit the context; an explicit one does not."""
    from llmrun.benchmark.workloads import Workload

    workloads = []
    for depth in depths:
        max_length = max(1, context - depth - 2)
        for length in filter(None, prefill_lengths or [min(DEFAULT_PREFILL_LENGTH, max_length)]):
            workloads.append(Workload("prefill", length, depth))
        for length in filter(None, decode_lengths or [min(DEFAULT_DECODE_LENGTH, max_length)]):
            workloads += [Workload("decode", length, depth, count) for count in stream_counts]
    if not workloads:
        raise Error("--prefill 0 and --decode 0 leave nothing to time")
    return workloads


def _run_sync_benchmark(thread_counts: Sequence[int], repeat_count: int, as_json: bool) -> None:
    from llmrun.benchmark.host import describe_machine
    from llmrun.benchmark.sync import measure_sync_costs
    from llmrun.cli.bench_tables import print_sync_costs

    machine, costs = describe_machine(), []
    with show_progress() as progress:
        for thread_count in thread_counts or [max(2, machine.default_threads)]:
            costs += measure_sync_costs(thread_count, repeat_count, progress)
    if as_json:
        write_json({"machine": asdict(machine), "results": [], "sync": list(map(asdict, costs))})
    else:
        print_sync_costs(machine, costs)
