"""The suite detects and locates each fault that is injected into an executor or a backend."""

import re
from bisect import bisect_right
from dataclasses import replace

import numpy as np
import pytest

from llmrun.backends.cpu.backend import CpuBackend
from llmrun.backends.cpu.executor import serial
from llmrun.backends.cpu.executor.pool import WorkStealingExecutor
from llmrun.backends.cpu.executor.serial import SequentialExecutor, ShuffledExecutor
from llmrun.graph.ops import GatedMatMul, MatMul, RopeKVCacheWrite, attention
from llmrun.models import build_graph
from llmrun.runtime.stages import partition_range
from llmrun.verify import accuracy, parity, suite
from llmrun.verify.checks import MismatchError
from llmrun.verify.reduction import check_first_reduction
from tests import tiny
from tests.graphs import GRAPHS
from tests.verify.harness import MODELS, find_failures


@pytest.fixture(autouse=True)
def expose_backend_to_executor(monkeypatch):
    prepare = CpuBackend.prepare

    def record_and_prepare(self, batch, *arguments):
        self.executor.backend = self
        self.executor.row_count = sum(len(sequence.token_ids) for sequence in batch)
        return prepare(self, batch, *arguments)

    monkeypatch.setattr(CpuBackend, "prepare", record_and_prepare)


def get_op(executor, stage):
    return executor.backend.graph.ops[bisect_right(executor.backend.first_stages, stage) - 1]


def get_rows(executor, buffer):
    """Return a writable view of a float32 buffer."""
    return executor.backend.workspace.download(buffer, executor.row_count)


def scale_logits(monkeypatch, factor):
    step = CpuBackend.step

    def step_and_scale(*arguments):
        result = step(*arguments)
        return result._replace(logits=result.logits * np.float32(factor))

    monkeypatch.setattr(CpuBackend, "step", step_and_scale)


def scale_tensor(tensor, factor):
    return replace(tensor, read=lambda *rows: tensor.dequantize(*rows) * np.float32(factor))


def test_overlapping_partitions_are_detected(monkeypatch):
    def partition_with_overlap(item_count, worker, worker_count):
        start, end = partition_range(item_count, worker, worker_count)
        return start, min(item_count, end + 1)

    monkeypatch.setattr(serial, "partition_range", partition_with_overlap)
    failures = find_failures("batched")
    pattern = r"input, Embedding: workers 0 and 1 both write x\[row \d+, element"
    assert re.match(pattern, failures["races"])
    # Only an op that accumulates into its output is changed by running twice.
    assert failures["parity"].startswith(
        "layer 0, MatMul of attn_output: x[position 0, element 32]"
    )


def test_a_dropped_last_item_is_detected(monkeypatch):
    def run_without_last_item(self, stage, worker):
        op = get_op(self, stage)
        is_down_projection = isinstance(op, MatMul) and op.x.name == "hidden"
        item_count = self.program.count_items(stage) - is_down_projection
        self.run_items(stage, *partition_range(item_count, worker, self.worker_count), worker)

    monkeypatch.setattr(ShuffledExecutor, "run_worker", run_without_last_item)
    failures, prefix = find_failures("batched"), "layer 0, MatMul of hidden: "
    assert failures["races"] == prefix + "no worker writes x[row 0, element 32]"
    assert failures["parity"].startswith(prefix + "x[position 0, element 32] is ")


def test_a_partition_that_runs_twice_is_detected(monkeypatch):
    run_worker = ShuffledExecutor.run_worker

    def repeat_worker_0(self, stage, worker):
        is_repeated = worker == 0 and get_op(self, stage).location == "layer 1"
        for _ in range(1 + is_repeated):
            run_worker(self, stage, worker)

    monkeypatch.setattr(ShuffledExecutor, "run_worker", repeat_worker_0)
    failures, prefix = find_failures("batched"), "layer 1, MatMul of attn_output: "
    expected = prefix + "worker 0 alone writes a different value to x[row 0, element 0]"
    assert failures["races"] == expected
    assert failures["parity"].startswith(prefix + "x[position 0, element 0] is ")


def test_a_missing_barrier_is_detected(monkeypatch):
    def run_without_barrier(self, start, end):
        """Worker 0 starts the down projection before the others have written its input."""
        order = [(s, worker) for s in range(start, end) for worker in range(self.worker_count)]
        for stage in range(start, end - 1):
            if isinstance(get_op(self, stage), GatedMatMul):
                order.remove((stage + 1, 0))
                order.insert(order.index((stage, 1)), (stage + 1, 0))
        for stage, worker in order:
            self.run_worker(stage, worker)

    monkeypatch.setattr(ShuffledExecutor, "run", run_without_barrier)
    detail = find_failures("batched")["parity"]
    assert detail.startswith("layer 0, MatMul of hidden: x[position 0, element 0] is ")


def test_dependence_on_worker_order_is_detected(monkeypatch):
    run_items = SequentialExecutor.run_items

    def run_dependent_items(self, stage, start, end, worker=0):
        """Each item of a residual matmul also reads what the previous item wrote."""
        op = get_op(self, stage)
        for item in range(start, end):
            run_items(self, stage, item, item + 1, worker)
            if item and isinstance(op, MatMul) and op.residual:
                x = get_rows(self, op.outs[0])
                x[0, 32 * item] += x[0, 32 * item - 1]

    monkeypatch.setattr(SequentialExecutor, "run_items", run_dependent_items)
    assert find_failures("batched")["races"] == (
        "layer 0, MatMul of attn_output: "
        "worker 1 alone writes a different value to x[row 0, element 32]"
    )


def test_an_intermittent_fault_fails_the_stress_test(monkeypatch):
    run, run_stress_test = WorkStealingExecutor.run, parity.Baseline.run_stress_test
    remaining_steps = -1

    def arm_and_run_stress_test(self, backend):
        nonlocal remaining_steps
        remaining_steps = 20
        return run_stress_test(self, backend)

    def skip_one_stage_once(self, start, end):
        nonlocal remaining_steps
        remaining_steps -= 1
        run(self, start + (remaining_steps == 0), end)

    monkeypatch.setattr(WorkStealingExecutor, "run", skip_one_stage_once)
    monkeypatch.setattr(parity.Baseline, "run_stress_test", arm_and_run_stress_test)
    failures = find_failures("threaded")
    assert list(failures) == ["stress"]
    assert re.match(r"logits\[position \d+, element 0\] .* indicates a race", failures["stress"])


def test_stale_cache_entries_do_not_mask_a_missing_kv_write(monkeypatch):
    run_worker = ShuffledExecutor.run_worker

    def skip_kv_write(self, stage, worker):
        if not (self.row_count > 100 and get_op(self, stage).writes_cache and worker == 2):
            run_worker(self, stage, worker)

    monkeypatch.setattr(ShuffledExecutor, "run_worker", skip_kv_write)
    detail = find_failures("batched")["parity"]
    assert detail.startswith("layer 0, Attention of query: attn_output[position ")


@pytest.mark.parametrize("model_name", ["heads-8", "heads-96"])
def test_incorrect_rope_pairing_is_detected_only_by_the_reference(monkeypatch, model_name):
    run_items = SequentialExecutor.run_items

    def pair_adjacent_elements(self, stage, *arguments):
        op = get_op(self, stage)
        if isinstance(op, RopeKVCacheWrite) and op.location == "layer 1":
            for rows in (get_rows(self, op.query), get_rows(self, op.key)):
                pairs = rows.reshape(len(rows), -1, op.cache.head_dim // 2, 2)
                rows[:] = pairs.swapaxes(2, 3).reshape(rows.shape)
        run_items(self, stage, *arguments)

    monkeypatch.setattr(SequentialExecutor, "run_items", pair_adjacent_elements)
    failures = find_failures("sequential", model_name)
    assert set(failures) == {"operations", "reference"}
    pattern = r"layer 1, Attention of query: attn_output\[position [1-3], element \d+\]"
    for detail in failures.values():  # position 0 is not rotated
        assert re.match(pattern, detail)


def test_a_fault_below_the_logit_noise_is_detected_per_op(monkeypatch):
    checkpoint, open_backend = MODELS["heads-8"].checkpoint, suite.open_backend
    factors = {"layers.1.feed_forward_norm": 1.1, "layers.1.down": 0.8}
    scaled = {name: scale_tensor(checkpoint.weights[name], x) for name, x in factors.items()}
    graph = build_graph(checkpoint.replace_weights(scaled))
    monkeypatch.setattr(suite, "open_backend", lambda _, *rest: open_backend(graph, *rest))
    failures = find_failures("sequential")
    assert list(failures) == ["operations"]
    assert failures["operations"].startswith("layer 1, RMSNorm of x: normed[position 0, element ")


@pytest.mark.parametrize("model_name", MODELS)
def test_incorrect_logits_are_not_attributed_to_a_correct_op(monkeypatch, model_name):
    scale_logits(monkeypatch, 1.2)
    detail = find_failures("sequential", model_name)["reference"]
    assert detail.startswith("largest error at position")


def test_queries_and_keys_with_large_norms_are_within_tolerance(monkeypatch):
    """Each is large in a channel where the other is small, so int16 rounding affects the scores."""
    checkpoint = MODELS["heads-48"].checkpoint

    def skew_projection(name, large_channel, small_channel):
        weight, bias = checkpoint.weights[name], checkpoint.weights[f"{name}.bias"]
        channels = np.arange(weight.row_count) % 48
        factors = np.where(channels % 24 == small_channel, 0.002, 1).astype(np.float32)
        rows = weight.dequantize() * factors[:, None]
        bias_row = np.float32(500) * (channels == large_channel)[None]
        return {
            name: replace(weight, read=lambda start, stop: rows[start:stop]),
            f"{name}.bias": replace(bias, read=lambda *_: bias_row),
        }

    skewed = skew_projection("layers.0.query", 22, 23) | skew_projection("layers.0.key", 23, 22)
    graph = build_graph(checkpoint.replace_weights(skewed))
    reference = accuracy.Reference(graph, range(13))
    with tiny.create_backend(graph) as backend:
        reference.check_ops(backend)
        monkeypatch.setattr(attention, "_INT16_EPSILON", 0)
        with pytest.raises(MismatchError, match="layer 0, Attention"):
            reference.check_ops(backend)


def test_nan_logits_fail(monkeypatch):
    scale_logits(monkeypatch, np.nan)
    failures = find_failures("sequential", with_requests=True)
    assert {"reference", "requests: batching"} <= set(failures)


def test_an_incorrect_argmax_kernel_is_detected(monkeypatch):
    run_items = SequentialExecutor.run_items

    def return_token_0(self, stage, *arguments):
        run_items(self, stage, *arguments)
        if stage == len(self.backend.stages) - 1:
            get_rows(self, get_op(self, stage).out)[:] = 0

    monkeypatch.setattr(SequentialExecutor, "run_items", return_token_0)
    failures = find_failures("sequential", with_requests=True)
    assert set(failures) == {"parity", "operations", "requests: device argmax"}
    assert failures["parity"].startswith("the device argmax at position 0 is 0, not ")
    assert failures["operations"].startswith("output, ArgMax of logits: token[position 0, ")


@pytest.mark.parametrize("name", ["recurrent", "unfused"])
def test_first_reduction_check_separates_rounding_from_a_small_bias(monkeypatch, name):
    graph, run_items = GRAPHS[name](), SequentialExecutor.run_items

    def perturb_residual_matmul(self, stage, *arguments):
        run_items(self, stage, *arguments)
        op = get_op(self, stage)
        if self is backend.executor and isinstance(op, MatMul) and op.residual:
            get_rows(self, op.outs[0])[:] *= np.float32(1 + relative_error)

    monkeypatch.setattr(SequentialExecutor, "run_items", perturb_residual_matmul)
    with tiny.create_backend(graph) as backend:
        relative_error = 2.0**-23
        assert check_first_reduction(graph, backend, range(9)).startswith("largest error")
        relative_error = 1e-4
        with pytest.raises(MismatchError, match=r"MatMul of (linear|attn_output): x\["):
            check_first_reduction(graph, backend, range(9))
