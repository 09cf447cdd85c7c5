"""Selects and runs the checks. It covers every value of a sweep, but not every combination."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import numpy as np

from llmrun.backends import Backend, open_backend
from llmrun.backends.cpu.backend import CpuBackend
from llmrun.compiler.targets import TARGETS, choose_target, get_host_targets
from llmrun.core.backend_config import DEFAULT_BATCH_TOKENS, BackendConfig
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.core.progress import Progress, ignore_progress
from llmrun.core.sweep import Sweep
from llmrun.engine.memory_budget import check_kv_memory
from llmrun.graph.graph import Graph
from llmrun.loader import ModelFiles
from llmrun.models import build_graph
from llmrun.verify.accuracy import Reference
from llmrun.verify.checks import Check, run_check
from llmrun.verify.gpu import check_gpu, run_backend_check
from llmrun.verify.parity import BASELINE_CONFIG, Baseline
from llmrun.verify.races import check_races
from llmrun.verify.reduction import check_first_reduction
from llmrun.verify.requests import RequestChecks, compute_kv_memory
from llmrun.verify.runner import compute_logits

TOKEN_COUNT = KV_BLOCK_SIZE + 44
THREAD_COUNTS = (1, 2, 3, 7, 33)  # the last is more than most stages have items
BACKENDS = ("sequential", "batched", "threaded")
INCREASING_SIZES = range(1, 25)  # every tile shape, and a chunk that straddles two blocks
CHUNK_SIZES = (DEFAULT_BATCH_TOKENS, 7, 1)  # each case runs INCREASING_SIZES, then one of these
_CATEGORIES = ("parity", "tolerance", "races", "stress", "requests", "operations", "reference")
_SEVERITIES = ("skipped", "passed", "simulated", "failed")


@dataclass(frozen=True)
class Suite:
    sweep: Sweep
    kv_memory: int | None = None
    progress: Progress = ignore_progress

    def run(self, models: Sequence[ModelFiles]) -> list[Check]:
        """A check that runs on several models has one result, which reports the first failure."""
        results: dict[str, Check] = {}
        for files in models:
            for check in self._check_model(files):
                if check.status == "failed" and len(models) > 1:
                    check = replace(check, detail=f"{files.name}: {check.detail}")
                candidates = results.get(check.name, check), check
                results[check.name] = max(candidates, key=lambda c: _SEVERITIES.index(c.status))
        missing = [] if self.sweep.isas else [isa for isa in TARGETS if isa not in self._isas]
        skipped = [Check(isa, "skipped", "this CPU lacks the instruction set") for isa in missing]
        ordered = sorted(results.values(), key=lambda c: _CATEGORIES.index(c.name.split(":")[0]))
        return ordered + skipped

    @property
    def _isas(self) -> list[str]:
        return [t.name for t in [*map(choose_target, self.sweep.isas)] or get_host_targets()]

    def list_cases(self) -> list[tuple[BackendConfig, int]]:
        """Return the CPU and MPI configurations to check, each with a chunk size."""
        sweep, isas = self.sweep, self._isas
        executors = [
            (backend, thread_count)
            for backend in sweep.backends or BACKENDS
            if backend != "cuda"
            for thread_count in (
                [1] if backend == "sequential" else sweep.thread_counts or THREAD_COUNTS
            )
        ]
        if sweep.isas:  # each one that was requested runs on every executor
            executors = [executor for executor in executors for _ in isas]
        indices = range(max(len(executors), len(isas), len(CHUNK_SIZES)))
        cases = zip(indices, cycle(executors), cycle(isas), cycle(CHUNK_SIZES))
        return [(sweep.make_config(*executor, isa), size) for _, executor, isa, size in cases]

    def _check_model(self, files: ModelFiles) -> Iterator[Check]:
        graph, cases = build_graph(files.checkpoint), self.list_cases()
        random_ids = np.random.default_rng(0).integers(graph.vocab_size, size=TOKEN_COUNT)
        token_ids = random_ids[: graph.context_length].tolist()
        report, total = partial(self.progress, f"Checking {files.name}"), len(cases) + 2

        with self._open_backend(graph, BASELINE_CONFIG) as backend:
            check_kv_memory(
                compute_kv_memory(backend), self.kv_memory or backend.get_available_memory()
            )
            report(0, total)
            reference = Reference(graph, token_ids)
            baselines = {"rows": (baseline := Baseline(graph, token_ids, backend))}
            name = f"reference: {files.name}"
            yield run_check(name, partial(reference.check_logits, backend, baseline.logits))
            yield run_check("operations: each one", partial(reference.check_ops, backend))
        if self.sweep.base.split == "columns":  # it rounds differently, so it is its own baseline
            with self._open_backend(graph, self.sweep.make_config("mpi", 1, None)) as backend:
                baselines["columns"] = baseline = Baseline(graph, token_ids, backend)
                name += ", split by columns"
                yield run_check(name, partial(reference.check_logits, backend, baseline.logits))
                name = "operations: each one, split by columns"
                yield run_check(name, partial(reference.check_ops, backend))
                name = "tolerance: the first sum over ranks"
                yield run_check(name, partial(check_first_reduction, graph, backend, token_ids))
        for index, (config, chunk_size) in enumerate(cases, start=1):
            report(index, total)
            with self._open_backend(graph, config) as backend:
                yield from _check_case(backend, reference, baselines[config.split], chunk_size)
        if (is_requested := "cuda" in self.sweep.backends) or not self.sweep.backends:
            chunkings = [INCREASING_SIZES, *([size] for size in CHUNK_SIZES)]
            open_gpu = partial(self._open_backend, graph)
            yield from check_gpu(open_gpu, baselines["rows"], chunkings, is_requested)
        report(total - 1, total)
        with self._open_backend(graph, self.sweep.list_configs()[-1]) as backend:
            for name, check in RequestChecks(files, backend, token_ids).get_checks().items():
                yield run_backend_check(backend, f"requests: {name}", check)
        report(total, total)

    def _open_backend(self, graph: Graph, config: BackendConfig) -> Backend:
        return open_backend(graph, config, self.progress)


def _check_case(
    backend: Backend, reference: Reference, baseline: Baseline, chunk_size: int
) -> Iterator[Check]:
    config, chunkings = backend.config, (INCREASING_SIZES, [chunk_size])
    case = f"{config.backend} x{config.threads}, {config.isa}"
    if config.split == "columns":
        case += ", split by columns"
    chunked_case = f"{case}, chunks of 1-{INCREASING_SIZES[-1]} and {chunk_size}"

    def check_parity() -> str:
        return [baseline.check_parity(backend, sizes) for sizes in chunkings][-1]

    def check_tolerance() -> str:
        all_logits = (compute_logits(backend, baseline.token_ids, sizes) for sizes in chunkings)
        return [reference.check_logits(backend, logits) for logits in all_logits][-1]

    if config.reduce == "native":  # its rounding may change with the batch
        yield run_check(f"tolerance: {chunked_case}", check_tolerance)
        return
    yield run_check(f"parity: {chunked_case}", check_parity)
    if isinstance(backend, CpuBackend) and config.threads == 1:
        return  # one worker cannot race
    if isinstance(backend, CpuBackend) and config.backend == "batched":
        yield run_check(f"races: {case}", partial(check_races, backend, baseline.token_ids))
    else:
        yield run_check(f"stress: {case}", partial(baseline.run_stress_test, backend))
