"""The GPU's kernels, run by the simulator, against the sequential backend."""

import numpy as np
import pytest

import llmrun
from llmrun import Error
from llmrun.backends.cuda.simulator.device import Simulator
from llmrun.core.batch import ScheduledSequence
from llmrun.core.quant_types import Q4_K, Q6_K, QUANT_TYPES
from llmrun.core.sweep import Sweep
from llmrun.loader import create_random_checkpoint, open_model
from llmrun.verify import checks
from llmrun.verify.models import create_built_in_models
from llmrun.verify.requests import RequestChecks
from llmrun.verify.runner import compute_logits, split_into_chunks
from llmrun.verify.suite import Suite
from tests import tiny
from tests.backends.cuda.simulation import open_simulator
from tests.backends.scenarios import (
    CHUNK_SIZES,
    SCENARIOS,
    assert_bitwise_equal,
    compute_expected_logits,
)
from tests.loader.models import FIXTURE_NAMES, FIXTURES

UNALIGNED = {
    files.name: files.checkpoint for files in create_built_in_models() if "heads" in files.name
}


def assert_parity(checkpoint, chunk_sizes=CHUNK_SIZES, **kwargs):
    token_ids = tiny.generate_token_ids(sum(chunk_sizes), vocab_size=checkpoint.config.vocab_size)
    with open_simulator(checkpoint, **kwargs) as gpu:
        actual = compute_logits(gpu, token_ids, chunk_sizes)
    assert_bitwise_equal(actual, compute_expected_logits(checkpoint, token_ids))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name):
    SCENARIOS[name](open_simulator)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_architecture(name):
    assert_parity(open_model(FIXTURES / name / "hf").checkpoint)


@pytest.mark.parametrize("quant_type", QUANT_TYPES, ids=lambda quant_type: quant_type.name)
def test_quant_type(quant_type):
    """40 groups in a row are more than a thread block has in flight."""
    config = tiny.create_config(dim=256, hidden_dim=1280, n_layers=1)
    assert_parity(create_random_checkpoint(config, quant_type=quant_type), (1, 3, 10))


def test_mixed_quant_types_in_one_matmul():
    config = tiny.create_config(dim=256, hidden_dim=256, head_dim=64, n_layers=1)
    q4, q6 = (
        create_random_checkpoint(config, quant_type=quant_type) for quant_type in (Q4_K, Q6_K)
    )
    replacements = {name: q6.weights[name] for name in ("layers.0.value", "layers.0.up")}
    assert_parity(q4.replace_weights(replacements))


def test_gemma4_heads_of_512():
    (files,) = (files for files in create_built_in_models() if files.name == "gemma4")
    assert_parity(files.checkpoint, (10, 1, 3))


@pytest.mark.parametrize("name", UNALIGNED)
def test_unaligned_shapes_and_windows_across_kv_blocks(name):
    assert_parity(UNALIGNED[name], (258, 1, 5, 40))


@pytest.mark.parametrize("block_count", [1, 2, 29])
def test_grid_size(block_count):
    assert_parity(
        create_random_checkpoint(tiny.create_config()), block_count=block_count, seed=block_count
    )


@pytest.mark.parametrize("window", [None, 300])
def test_long_sequence_that_reallocates_context_arrays(window, monkeypatch):
    """It also has more KV blocks than the merge kernel unrolls."""
    monkeypatch.setattr("llmrun.runtime.workspace._GROWTH_BLOCK_COUNT", 4)
    config = tiny.create_config(n_layers=1, n_heads=1, n_kv_heads=1, window=window, context=4096)
    checkpoint = create_random_checkpoint(config)
    with tiny.create_backend(checkpoint) as cpu, open_simulator(checkpoint) as gpu:
        initial_version = gpu.device.layout_version
        for chunk in split_into_chunks(cpu.graph, tiny.generate_token_ids(2400)):
            batch = [chunk._replace(output_count=3)]
            assert_bitwise_equal(gpu.step(batch).logits, cpu.step(batch).logits)
        assert gpu.device.layout_version > initial_version


def test_multiple_sequences_partial_outputs_and_copied_blocks():
    checkpoint, rng = (
        create_random_checkpoint(tiny.create_config(window=70)),
        np.random.default_rng(0),
    )
    with tiny.create_backend(checkpoint) as cpu, open_simulator(checkpoint) as gpu:
        lengths = [0, 0, 0]
        for step in range(12):
            batch = []
            for index in rng.permutation(3)[: step % 3 + 1].tolist():
                token_ids = tiny.generate_token_ids(int(rng.integers(1, 30)), seed=step)
                output_count = int(rng.integers(0, len(token_ids) + 1)) if step % 4 else 0
                tables = [[index, index + 3]]
                batch.append(ScheduledSequence(token_ids, lengths[index], tables, output_count))
                lengths[index] += len(token_ids)
            assert_bitwise_equal(gpu.step(batch).logits, cpu.step(batch).logits)
            if step == 5:
                lengths[2] = lengths[0]
                for backend in (cpu, gpu):
                    backend.copy_block(0, 0, 2)


def test_intermediates_of_every_op():
    checkpoint = create_random_checkpoint(
        tiny.create_config(n_layers=1), biases=True, post_norms=True
    )
    with tiny.create_backend(checkpoint) as cpu, open_simulator(checkpoint) as gpu:
        batch = split_into_chunks(cpu.graph, tiny.generate_token_ids(3))
        for index in range(len(cpu.graph.ops)):
            actual, expected = (backend.read_intermediates(batch, index) for backend in (gpu, cpu))
            np.testing.assert_equal(actual, expected)


def test_generation_with_speculation_and_prefix_cache_then_closed_model(monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    path, prompts = FIXTURES / "llama" / "hf", [[5, 6] * 6, [5, 6] * 5 + [7], [9]]
    params = dict(max_tokens=8, seed=1, digest=True, logit_bias={5: 20, 6: 20})
    with llmrun.load(path, backend="sequential") as cpu, llmrun.load(path, backend="cuda") as gpu:
        for prompt in prompts:
            actual, expected = (model.generate(prompt, **params) for model in (gpu, cpu))
            assert actual.tokens == expected.tokens
            assert actual.logits_digest == expected.logits_digest
    with pytest.raises(Error, match="closed"):
        gpu.logits([1])


def test_out_of_memory_in_a_step_raises_and_leaves_the_backend_usable():
    batch = [ScheduledSequence([1, 2], 0, [[0]], 2)]
    with open_simulator(
        create_random_checkpoint(tiny.create_config()), memory_bytes=6 << 20
    ) as gpu:
        expected = gpu.step(batch).logits.copy()
        with pytest.raises(Error, match=r"out of memory: another .* is needed"):
            gpu.step([ScheduledSequence([1], 0, [[block_id]], 1) for block_id in range(1, 100)])
        assert_bitwise_equal(gpu.step(batch).logits, expected)


def test_verify_never_reports_a_simulated_check_as_passed(monkeypatch):
    """Which checks used the simulator is observed from its launches, not from their names."""
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    launch, run_check, launches, simulated_names = Simulator._launch, checks.run_check, [], set()

    def record_launch(*arguments):
        launches.append(None)
        launch(*arguments)

    def record_check(name, check):
        launches.clear()
        result = run_check(name, check)
        if launches:
            simulated_names.add(name)
        return result

    def get_short_request_checks(self):  # the real ones skip in such a short context
        return {"one step": lambda: str(tiny.compute_logits(self._backend, [1]))}

    monkeypatch.setattr(Simulator, "_launch", record_launch)
    for module in ("gpu", "suite"):
        monkeypatch.setattr(f"llmrun.verify.{module}.run_check", record_check)
    monkeypatch.setattr(RequestChecks, "get_checks", get_short_request_checks)
    files = open_model(FIXTURES / "llama" / "hf", context=12)
    results = Suite(Sweep(backends=["cuda"])).run([files])
    assert {name.split(":")[0] for name in simulated_names} == {"parity", "stress", "requests"}
    assert {check.name for check in results if check.status == "simulated"} == simulated_names
