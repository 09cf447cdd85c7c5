"""Times workloads on each backend, alternating with measurements of the roofline."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from statistics import median, median_low, pstdev

from numba.core import event

from llmrun.api import Model
from llmrun.backends import Backend, open_backend
from llmrun.backends.cpu.backend import CpuBackend
from llmrun.backends.mpi.backend import MpiBackend
from llmrun.backends.mpi.rank_cost import RankCost
from llmrun.benchmark.host import MemoryUsage, measure_memory_usage
from llmrun.benchmark.profiler import ProfileEntry, profile_workload
from llmrun.benchmark.roofline import MpiRoofline, Roofline, create_roofline
from llmrun.benchmark.workloads import Workload, WorkloadTimer
from llmrun.compiler.targets import choose_target
from llmrun.core.backend_config import BackendConfig, require_integer
from llmrun.core.errors import Error
from llmrun.core.progress import Progress, ignore_progress
from llmrun.engine.memory_budget import check_kv_memory
from llmrun.engine.sampler import prepare_sampling
from llmrun.engine.scheduler import MAX_STREAMS
from llmrun.loader import ModelFiles
from llmrun.models import build_graph
from llmrun.runtime.costs import compute_step_cost
from llmrun.tokenizer.tokenizer import Tokenizer


@dataclass
class BenchmarkResult:
    """Its fields are keys of `bench --json`. Rates are medians, and totals over the streams."""

    test: str
    tokens: int
    depth: int
    streams: int
    backend: str
    threads: int | None
    isa: str | None
    tokens_per_s: float
    deviation: float
    samples: list[float]
    gb_per_s: float | None = None  # these three are for decode,
    bandwidth_gb_per_s: float | None = None
    bandwidth_share: float | None = None  # the median of each sample's own
    gmacs_per_s: float | None = None  # and these for prefill: billions of multiply-adds
    peak_gmacs_per_s: float | None = None
    peak_share: float | None = None
    profile: list[ProfileEntry] | None = None
    ranks: list[RankCost] | None = None  # under mpi: for each token of the median sample


@dataclass
class Benchmark:
    """The workloads and options, and after `run`, the results."""

    files: ModelFiles
    workloads: Sequence[Workload]
    repeat_count: int = 5
    with_profile: bool = False
    kv_memory: int | None = None
    progress: Progress = ignore_progress

    results: list[BenchmarkResult] = field(default_factory=list, init=False)
    memory_usages: list[MemoryUsage] = field(init=False)  # of each process of the last backend
    compile_seconds: float = field(default=0.0, init=False)
    load_seconds: float = field(default=0.0, init=False)  # of the last backend, without compiling

    def __post_init__(self) -> None:
        context = self.files.checkpoint.config.context
        for workload in self.workloads:
            require_integer("streams", workload.stream_count, 1, MAX_STREAMS)
            if workload.position_count > context:
                raise Error(
                    f"{workload.phase} of {workload.token_count} tokens at depth {workload.depth} "
                    f"needs {workload.position_count} positions, but the context holds {context}"
                )
        self._max_context = 1 + max(workload.position_count for workload in self.workloads)
        vocabulary = self.files.load_vocabulary()
        self._tokenizer = None if vocabulary is None else Tokenizer(vocabulary)

    def run(self, configs: Sequence[BackendConfig]) -> None:
        for config in configs:
            choose_target(config.isa)  # fail now, not after minutes of timing
        for config in configs:
            with self._open_backend(config) as backend, self._time_compilation():
                self._run_workloads(backend)

    def _run_workloads(self, backend: Backend) -> None:
        check_kv_memory(
            self._compute_kv_memory(backend), self.kv_memory or backend.get_available_memory()
        )
        roofline = create_roofline(backend)
        for workload in self.workloads:
            with self._create_model(backend) as model:
                result = self._measure_workload(model, workload, roofline)
            if self.with_profile and isinstance(backend, CpuBackend):
                assert isinstance(roofline, Roofline)
                result.profile = profile_workload(backend, workload, roofline, self._create_model)
            self.results.append(result)
        measure = partial(measure_memory_usage, workloads=self.workloads)
        if isinstance(backend, MpiBackend):
            self.memory_usages = backend.call_on_each_rank(measure)
        else:
            self.memory_usages = [measure(backend)]

    def _open_backend(self, config: BackendConfig) -> Backend:
        start_time, previous_seconds = time.perf_counter(), self.compile_seconds
        with self._time_compilation():
            prepare_sampling(self.progress)
            backend = open_backend(build_graph(self.files.checkpoint), config, self.progress)
        compile_seconds = self.compile_seconds - previous_seconds
        self.load_seconds = time.perf_counter() - start_time - compile_seconds
        return backend

    def _time_compilation(self) -> AbstractContextManager[object]:
        def add_seconds(seconds: float) -> None:
            self.compile_seconds += seconds

        timer: AbstractContextManager[object] = event.install_timer("numba:run_pass", add_seconds)
        return timer

    def _compute_kv_memory(self, backend: Backend) -> int:
        """Leave no spare blocks: old samples would fill the prefix cache and count as memory."""
        cache_bytes = max(workload.compute_cache_bytes(backend) for workload in self.workloads)
        return cache_bytes + backend.compute_scratch_bytes(self._max_context)

    def _create_model(self, backend: Backend) -> Model:
        return Model(
            self.files, self._tokenizer, [backend], self._compute_kv_memory(backend),
            max_streams=max(workload.stream_count for workload in self.workloads),
            max_context=self._max_context, owns_backends=False,
        )  # fmt: skip

    def _measure_workload(
        self, model: Model, workload: Workload, roofline: Roofline | MpiRoofline | None
    ) -> BenchmarkResult:
        backend, config, is_decode = model.backend, model.backend.config, workload.phase == "decode"
        stage = f"Timing {workload.phase} ({config.backend} x{config.threads})"
        timer, rates, limits = WorkloadTimer(model, workload), [], []
        self.progress(stage, 0, self.repeat_count)
        timer.run()  # warm-up
        take_costs = backend.take_rank_costs if isinstance(backend, MpiBackend) else list
        rank_costs: dict[float, list[RankCost]] = {}  # by rate
        for index in range(self.repeat_count):
            token_count, seconds = timer.run(on_start=take_costs)
            rates.append(token_count / seconds)
            rank_costs[rates[-1]] = [cost.divide(token_count) for cost in take_costs()]
            if roofline:
                limits.append(
                    roofline.measure_bandwidth() if is_decode else roofline.measure_peak()
                )
            self.progress(stage, index + 1, self.repeat_count)

        result = BenchmarkResult(
            workload.phase, workload.token_count, workload.depth, workload.stream_count,
            config.backend, config.threads, config.isa, median(rates), pstdev(rates), rates,
            ranks=rank_costs[median_low(rates)] or None,
        )  # fmt: skip
        cost = compute_step_cost(backend.graph, workload.mean_batch)
        token_cost = cost.bytes_read if is_decode else cost.multiply_adds / workload.token_count
        achieved = [rate * token_cost / workload.stream_count for rate in rates]
        metrics = (
            median(achieved) / 1e9,
            median(limits) / 1e9 if limits else None,
            median(value / limit for value, limit in zip(achieved, limits)) if limits else None,
        )
        if is_decode:
            result.gb_per_s, result.bandwidth_gb_per_s, result.bandwidth_share = metrics
        else:
            result.gmacs_per_s, result.peak_gmacs_per_s, result.peak_share = metrics
        return result
