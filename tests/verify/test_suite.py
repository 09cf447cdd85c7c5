"""The suite covers its configurations, and passes on the unmodified engine."""

from itertools import product

import pytest

from llmrun.compiler.targets import get_host_targets
from llmrun.core.quant_types import QUANT_TYPES
from llmrun.core.sweep import Sweep
from llmrun.loader import ModelFiles, create_random_checkpoint, open_model
from llmrun.models import build_graph
from llmrun.verify import suite
from llmrun.verify.suite import Suite
from tests import tiny
from tests.graphs import GRAPHS
from tests.verify.harness import HOST_ISA, MODELS

WINDOW_CHECKS = {"requests: sliding window, prefix reuse", "requests: sliding window, eviction"}


def test_every_built_in_model_passes():
    checks = Suite(Sweep([3], suite.BACKENDS, [HOST_ISA])).run(list(MODELS.values()))
    assert [check for check in checks if check.status != "passed"] == []
    categories = {check.name.split(":")[0] for check in checks}
    assert categories == {"parity", "races", "stress", "requests", "operations", "reference"}
    assert {check.name for check in checks} >= WINDOW_CHECKS | {"requests: device argmax"}


@pytest.mark.parametrize("name", ["recurrent", "hybrid", "sinks", "shared_kv", "unfused"])
def test_graphs_with_other_ops_and_cache_groups_pass(monkeypatch, name):
    monkeypatch.setattr(suite, "build_graph", lambda _: GRAPHS[name]())
    monkeypatch.setattr(suite, "CHUNK_SIZES", [7])
    files = ModelFiles(name, create_random_checkpoint(tiny.create_config()), (), lambda: None)
    checks = Suite(Sweep([3], ["batched"], [HOST_ISA])).run([files])
    assert [check for check in checks if check.status != "passed"] == []
    has_window = name not in ("recurrent", "unfused")
    assert ({check.name for check in checks} >= WINDOW_CHECKS) == has_window


@pytest.mark.parametrize(
    ("window", "context", "reason"),
    [(19, 555, "needs a context of 556"), (1025, 2048, "1025 tokens is longer than 1024")],
)
def test_window_checks_are_skipped_if_no_block_is_released(monkeypatch, window, context, reason):
    monkeypatch.setattr(suite, "CHUNK_SIZES", suite.CHUNK_SIZES[:1])
    checkpoint = create_random_checkpoint(
        tiny.create_config(n_layers=1, window=window, context=context)
    )
    files = ModelFiles("tiny", checkpoint, (), lambda: None)
    checks = Suite(Sweep([1], ["sequential"], [HOST_ISA])).run([files])
    details = {check.name: check.detail for check in checks if check.status != "passed"}
    assert details.keys() == WINDOW_CHECKS
    assert all(reason in detail for detail in details.values())


def test_default_sweep_covers_every_value_of_every_list():
    checks = Suite(Sweep()).run([MODELS["heads-8"]])
    assert "failed" not in {check.status for check in checks}
    names = "\n".join(check.name + "." for check in checks if check.name.startswith("parity"))
    expected = [f"{name} x{n}," for name in ("batched", "threaded") for n in suite.THREAD_COUNTS]
    expected += [f" {target.name}," for target in get_host_targets()]
    expected += ["sequential", *(f"and {size}." for size in suite.CHUNK_SIZES)]
    assert [text for text in expected if text not in names] == []


def test_explicit_instruction_sets_run_on_every_executor():
    cases = Suite(Sweep([2, 3], ["batched", "threaded"], tiny.HOST_ISAS)).list_cases()
    actual = {(config.backend, config.threads, config.isa) for config, _ in cases}
    assert actual == set(product(["batched", "threaded"], [2, 3], tiny.HOST_ISAS))


def test_a_built_in_model_multiplies_every_quant_type():
    ops = build_graph(MODELS["quant-types"].checkpoint).ops
    matrices = [m for op in ops if op.reads_int8 for group in op.matrices for m in group]
    assert {matrix.quant_type for matrix in matrices} == set(QUANT_TYPES)


def test_a_trained_model_passes(samples):
    files = open_model(samples / "stories260K.bin")
    checks = Suite(Sweep([2], suite.BACKENDS, [HOST_ISA])).run([files])
    assert {check.status for check in checks} == {"passed"}
