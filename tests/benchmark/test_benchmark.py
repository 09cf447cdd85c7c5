"""The cost model, the microbenchmark kernels and the timed rows. No speed is asserted."""

import numpy as np
import pytest

from llmrun.api import Model
from llmrun.backends.cpu.backend import CpuBackend
from llmrun.benchmark import kernels, roofline, runner
from llmrun.benchmark.profiler import OUTSIDE_BACKEND, profile_workload
from llmrun.benchmark.roofline import Roofline, measure_stage_rate, split_memory
from llmrun.benchmark.sync import time_concurrent_loops
from llmrun.benchmark.workloads import Workload, WorkloadTimer
from llmrun.compiler.targets import choose_target
from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.graph.passes import optimize
from llmrun.loader import ModelFiles, create_random_checkpoint
from llmrun.runtime.costs import SequenceShape, compute_step_cost
from llmrun.runtime.host_memory import allocate_host_array
from llmrun.verify.models import create_built_in_models
from tests import tiny
from tests.graphs import GRAPHS

# Two layers with windows of 19 and 270; dim 96, hidden_dim 160, vocab_size 130.
FILES = next(files for files in create_built_in_models() if files.name == "heads-96")
TINY_FILES = ModelFiles("tiny", create_random_checkpoint(tiny.create_config()), (), lambda: None)


@pytest.fixture(autouse=True)
def shorten_roofline(monkeypatch):
    monkeypatch.setattr(roofline, "_PROBE_SECONDS", 0)
    monkeypatch.setattr(roofline, "_SUSTAINED_SECONDS", 0)


@pytest.fixture(scope="module")
def backend():
    with tiny.create_backend(FILES.checkpoint, "threaded", 2) as opened:
        yield opened


@pytest.mark.parametrize("stream_count", kernels.STREAM_COUNTS)
def test_read_kernel_reads_every_word_once(stream_count):
    memory = np.random.default_rng(stream_count).integers(256, size=100_000, dtype=np.uint8)
    chunks, sums = split_memory(memory, 6), allocate_host_array((6, 16), np.int32)
    assert chunks.size > 0.95 * memory.size
    measure_stage_rate(
        kernels.read_memory, choose_target(), thread_count=3, item_count=6, seconds=0, out=sums,
        chunks=chunks, size=chunks.shape[1], stream_count=stream_count, prefetch_distance=4096,
    )  # fmt: skip
    assert sums[:, 0].tolist() == chunks.view(np.int32).sum(axis=1, dtype=np.int32).tolist()


def test_atomic_and_mutex_lose_no_increment():
    increment, init_mutex, increment_with_mutex = kernels.compile_counter_functions()
    counters, mutex = np.zeros(2, np.int64), np.zeros(16, np.int64)
    init_mutex(mutex)
    time_concurrent_loops(lambda _: increment(counters, 200_000), 3, 1)
    time_concurrent_loops(lambda _: increment_with_mutex(counters[1:], 200_000, mutex), 3, 1)
    assert counters.tolist() == [600_000, 600_000]


def test_decode_cost_applies_windows_and_excludes_the_embedding(backend):
    cost = compute_step_cost(backend.graph, [SequenceShape(99, 100, 1)] * 2)
    weight_count, visible_count = 2 * (4 * 288 * 96 + 3 * 160 * 96) + 130 * 96, 19 + 100
    assert cost.multiply_adds == 2 * (weight_count + 2 * 288 * visible_count)
    embedding_bytes = 160 * 96 * 34 // 32  # in whole panels, with a float16 for each 32 quants
    kv_bytes = 2 * visible_count * backend.compute_cache_bytes(1) // (2 * KV_BLOCK_SIZE)
    assert cost.bytes_read == backend.weight_bytes - embedding_bytes + kv_bytes


def test_prefill_cost_excludes_the_rows_that_the_last_layer_skips(backend):
    qkv, output_and_mlp = 3 * 288 * 96, 288 * 96 + 3 * 160 * 96
    attention = 2 * 288 * (sum(range(1, 11)) + 10)
    expected = 20 * qkv + 11 * output_and_mlp + 130 * 96 + attention
    assert compute_step_cost(backend.graph, [SequenceShape(0, 10, 1)]).multiply_adds == expected


def test_recurrent_state_is_read_once_per_sequence_at_any_depth():
    graph = optimize(GRAPHS["recurrent"]())
    one = compute_step_cost(graph, [SequenceShape(0, 1, 1)])
    three = compute_step_cost(graph, [SequenceShape(999, 1000, 1)] * 3)
    state_bytes = 4 * (3 * 96 + 1 * 32)  # a width of 72 is padded to 96
    assert three.bytes_read - one.bytes_read == 2 * state_bytes


@pytest.mark.parametrize("graph_name", ["unfused", "windows", "recurrent", "hybrid"])
@pytest.mark.parametrize(
    "workload",
    [Workload("prefill", 300), Workload("prefill", 20, 260), Workload("decode", 9, 260, 3)],
    ids=["prefill", "prefill_at_depth", "decode_at_depth"],
)
def test_every_run_times_the_rows_that_it_reports(monkeypatch, graph_name, workload):
    batches, step = [], CpuBackend.step

    def record_and_step(self, batch, *arguments):
        batches.append(batch)
        return step(self, batch, *arguments)

    monkeypatch.setattr(CpuBackend, "step", record_and_step)
    backend, max_count = tiny.create_backend(GRAPHS[graph_name]()), workload.token_count
    max_count *= workload.stream_count
    with Model(TINY_FILES, None, [backend], workload.compute_cache_bytes(backend)) as model:
        timer = WorkloadTimer(model, workload)
        for _ in range(3):
            token_count, _ = timer.run(on_start=batches.clear)
            sequences = [sequence for batch in batches for sequence in batch]
            assert token_count == sum(len(sequence.token_ids) for sequence in sequences)
            # A random first token sometimes equals the previous run's, and hits the prefix cache.
            assert max_count - 2 <= token_count <= max_count
            assert {len(batch) for batch in batches} == {workload.stream_count}
            assert all(sequence.start >= workload.depth for sequence in sequences)


def test_profile_accounts_for_all_time_and_restores_the_stage_table(backend):
    def create_model(model_backend):
        return Model(FILES, None, [model_backend], owns_backends=False)

    expected_logits = tiny.compute_logits(backend, range(9))
    entries = profile_workload(backend, Workload("decode", 8), Roofline(backend), create_model)
    assert all(entry.time_share > 0 for entry in entries)
    assert sum(entry.time_share for entry in entries) == pytest.approx(1)
    names = {entry.name for entry in entries if entry.limit_share}
    assert {"attend_to_block", "matmul hidden -> x", "matmul normed -> logits"} <= names
    assert entries[-1].name == OUTSIDE_BACKEND
    assert np.array_equal(tiny.compute_logits(backend, range(9)), expected_logits)


def test_a_graph_without_attention_is_benchmarked_and_profiled(monkeypatch):
    monkeypatch.setattr(runner, "build_graph", lambda _: GRAPHS["recurrent"]())
    workloads = [Workload("prefill", 16), Workload("decode", 4, 30, 2)]
    benchmark = runner.Benchmark(TINY_FILES, workloads, repeat_count=1, with_profile=True)
    benchmark.run([BackendConfig(threads=2)])
    assert [result.test for result in benchmark.results] == ["prefill", "decode"]
    for result in benchmark.results:
        assert "causal_conv" in {entry.name for entry in result.profile if entry.limit_share}
