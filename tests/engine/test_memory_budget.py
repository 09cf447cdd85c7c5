"""Models of one process share a memory budget, and survive the system's own limits."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llmrun import Error, api
from llmrun.backends.cpu.backend import CpuBackend
from llmrun.core.errors import OutOfMemoryError
from llmrun.engine.engine import Engine
from llmrun.loader import create_random_checkpoint
from llmrun.runtime import device, machine
from tests import tiny

OPTIONS = dict(max_tokens=20, seed=1, digest=True)


def count_allocated_blocks(*models):
    return sum(len(store) for m in models for store in m.backend.workspace.block_stores)


@pytest.fixture
def limit_budget(monkeypatch):
    """Return a function that gives the default budget space for a number of `tiny` blocks."""
    monkeypatch.setattr(api, "ENGINE", Engine())
    monkeypatch.setattr(CpuBackend, "is_low_on_memory", lambda _: False)

    def set_block_count(block_count):
        with tiny.create_backend(create_random_checkpoint(tiny.create_config())) as backend:
            available_bytes = 2 * block_count * backend.compute_cache_bytes(1)
        monkeypatch.setattr(machine, "get_available_memory", lambda: available_bytes)

    return set_block_count


def test_two_models_evict_each_others_idle_blocks_within_one_budget(limit_budget):
    limit_budget(8)
    with tiny.create_model(capacity=None) as first, tiny.create_model(capacity=None) as second:
        first.generate(tiny.generate_token_ids(2000), max_tokens=1)
        assert count_allocated_blocks(first) == 8
        second.generate(tiny.generate_token_ids(700), max_tokens=1)
        assert (count_allocated_blocks(first), count_allocated_blocks(second)) == (5, 3)
        assert (
            first.generate(tiny.generate_token_ids(2000), max_tokens=1).timings.cached_tokens
            == 5 * 256
        )


def test_a_model_steps_another_whose_unattended_stream_holds_the_budget(limit_budget):
    limit_budget(8)
    with tiny.create_model(capacity=None) as first, tiny.create_model(capacity=None) as second:
        unattended = first.stream(tiny.generate_token_ids(1900), **OPTIONS)
        next(unattended)
        reply = second.generate(tiny.generate_token_ids(1900), **OPTIONS)
        assert unattended.finish().logits_digest == reply.logits_digest


def test_threads_on_two_models_stay_within_the_budget_and_get_unbatched_replies(limit_budget):
    prompts = [tiny.generate_token_ids(200 + 70 * seed, seed % 3) for seed in range(12)]
    with tiny.create_model() as model:
        expected = [model.generate(prompt, **OPTIONS).logits_digest for prompt in prompts]
    limit_budget(8)
    with tiny.create_model(capacity=None) as a, tiny.create_model(capacity=None, threads=2) as b:

        def generate(model, prompt):
            return model.generate(prompt, **OPTIONS).logits_digest

        with ThreadPoolExecutor(6) as executor:
            assert list(executor.map(generate, [a, b] * 6, prompts)) == expected
        assert count_allocated_blocks(a, b) <= 8


def test_attention_scratch_counts_toward_the_budget():
    checkpoint = create_random_checkpoint(tiny.create_config(context=1 << 17))
    with tiny.create_model(checkpoint, capacity=1000) as model:
        backend, context = model.backend, model.context
        budget_bytes = 1000 * backend.compute_cache_bytes(1)
        assert backend.compute_cache_bytes(1 << 17) < budget_bytes and context < 1 << 17
        initial_bytes = sum(allocation.size for allocation in backend.device.allocations)
        backend.workspace._extend_context_arrays(context)
        grown_bytes = sum(allocation.size for allocation in backend.device.allocations)
        assert (
            0 < grown_bytes - initial_bytes <= budget_bytes - backend.compute_cache_bytes(context)
        )


def test_failed_allocation_evicts_idle_blocks_and_fails_only_what_cannot_fit(monkeypatch):
    with tiny.create_model() as model:
        expected = model.generate(tiny.generate_token_ids(700, 5), **OPTIONS).logits_digest
    with tiny.create_model() as model:
        allocate = device.allocate_host_array

        def allocate_at_most_four_blocks(*arguments):
            if count_allocated_blocks(model) >= 4:
                raise OutOfMemoryError("cannot allocate a block")
            return allocate(*arguments)

        monkeypatch.setattr(device, "allocate_host_array", allocate_at_most_four_blocks)
        streams = [model.stream(tiny.generate_token_ids(700, seed), **OPTIONS) for seed in range(6)]
        too_long, last = model.stream(tiny.generate_token_ids(1500)), model.stream([1], **OPTIONS)
        assert [stream.finish() for stream in streams][-1].logits_digest == expected
        with pytest.raises(Error, match="cannot allocate a block"):
            too_long.finish()
        assert len(last.finish().tokens) == 20


def test_idle_blocks_are_reused_once_the_system_is_low_on_memory(monkeypatch):
    with tiny.create_model() as model:
        model.generate(tiny.generate_token_ids(700), max_tokens=1)
        monkeypatch.setattr(machine, "get_available_memory", lambda: 50_000_000)
        model.generate(tiny.generate_token_ids(1000, seed=1), max_tokens=1)
        assert count_allocated_blocks(model) == 4


_ADDRESS_SPACE_PROGRAM = """
import resource, psutil
from llmrun.loader import create_random_checkpoint
from tests import tiny

config = tiny.create_config(n_layers=8, n_heads=4, n_kv_heads=4, head_dim=128)
checkpoint = create_random_checkpoint(config)
tiny.create_model(checkpoint).generate([1], max_tokens=2)
limit = psutil.Process().memory_info().vms + 150_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
with tiny.create_model(checkpoint, capacity=None) as model:
    for seed in range(19):  # each needs 13 MB
        model.generate(tiny.generate_token_ids(700, seed), max_tokens=2)
    print(model.generate(tiny.generate_token_ids(700, 18), max_tokens=2).timings.cached_tokens)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_address_space_limit_bounds_the_budget():
    command, root = [sys.executable, "-c", _ADDRESS_SPACE_PROGRAM], Path(__file__).parents[2]
    assert subprocess.check_output(command, cwd=root, text=True) == "699\n"


def test_close_frees_all_device_memory_while_the_model_is_still_referenced():
    gc.collect()
    with tiny.create_model(draft=create_random_checkpoint(tiny.create_config(n_layers=1))) as model:
        model.generate(tiny.generate_token_ids(300), max_tokens=5)
        devices = [backend.device for backend in model._owned_backends]
        arrays = [weakref.ref(d.get_bytes(each)) for d in devices for each in d.allocations]
    assert arrays and not any(array() is not None for array in arrays)
