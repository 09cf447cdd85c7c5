import json

import pytest

from llmrun.backends.cpu.executor import serial
from llmrun.compiler.targets import TARGETS, get_host_targets
from llmrun.runtime.stages import partition_range
from llmrun.verify import suite

SINGLE_CONFIG = ("--backend", "batched", "--threads", 2, "--isa", get_host_targets()[0].name)


@pytest.fixture(autouse=True)
def use_one_chunk_size(monkeypatch):
    monkeypatch.setattr(suite, "CHUNK_SIZES", suite.CHUNK_SIZES[:1])


def test_built_in_models_are_the_default(run_cli):
    report = run_cli("verify", "--backend", "sequential", *SINGLE_CONFIG[-2:], "--json").json()
    assert report["ok"] is True
    assert all(check.keys() == {"name", "status", "detail"} for check in report["checks"])
    assert "reference: heads-256" in [check["name"] for check in report["checks"]]


def test_a_failure_is_located_and_exits_1(run_cli, base_model, monkeypatch):
    def partition_without_last_item(item_count, worker, worker_count):
        return partition_range(max(item_count - 1, 0), worker, worker_count)

    monkeypatch.setattr(serial, "partition_range", partition_without_last_item)
    code, out, _ = run_cli("verify", base_model, *SINGLE_CONFIG)
    assert code == 1
    assert "input, Embedding: x[position 0, element 0] is " in out
    code, out, _ = run_cli("verify", base_model, *SINGLE_CONFIG, "--json")
    assert (code, json.loads(out)["ok"]) == (1, False)


@pytest.mark.parametrize("context", [1, 20, 100, 256])
def test_a_short_context_skips_only_what_cannot_run(run_cli, base_model, context):
    checks = run_cli("verify", base_model, *SINGLE_CONFIG, "--context", context, "--json").json()[
        "checks"
    ]
    skipped = [check["name"] for check in checks if check["status"] == "skipped"]
    assert len(skipped) == (5 if context < 100 else 0)


def test_unsupported_instruction_set_is_rejected(run_cli, base_model):
    unsupported_isa = next(
        name for name, target in TARGETS.items() if target not in get_host_targets()
    )
    code, _, err = run_cli("verify", base_model, "--isa", unsupported_isa)
    assert code == 1 and f"lacks the instruction set {unsupported_isa!r}" in err
