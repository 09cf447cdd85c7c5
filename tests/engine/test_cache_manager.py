"""The cache manager over a fake backend, whose blocks hold a hash of each position's prefix."""

import random
from itertools import accumulate
from pathlib import Path

import pytest

from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.engine.cache.manager import MAX_IDLE_SEQUENCES, CacheManager
from llmrun.engine.memory_budget import MemoryBudget, MemoryQuota
from llmrun.graph.caches import AttentionGroup
from llmrun.loader import create_random_checkpoint, open_model
from llmrun.models import build_graph
from llmrun.runtime.backend import Backend
from llmrun.runtime.cache_layout import compute_block_bytes
from tests import tiny
from tests.graphs import GRAPHS

MODELS = Path(__file__).parents[2] / "models"
CHUNK_SIZE = 258


def build_test_graph(name):
    return (
        build_graph(create_random_checkpoint(tiny.create_config()))
        if name == "dense"
        else GRAPHS[name]()
    )


class FakeBackend:
    compute_cache_bytes, is_low_on_memory = Backend.compute_cache_bytes, Backend.is_low_on_memory

    def __init__(self, graph):
        self.graph, self.config = graph, BackendConfig(max_batch_tokens=CHUNK_SIZE)
        self.blocks, self.sizes, self.copy_count, self.peak_bytes = {}, {}, 0, 0

    def allocate_block(self, group_index, block_id):
        self.blocks[block_id] = {}
        self.sizes[block_id] = compute_block_bytes(self.graph.cache_groups[group_index])
        self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))

    def free_block(self, group_index, block_id):
        del self.blocks[block_id], self.sizes[block_id]

    def copy_block(self, group_index, source_id, target_id):
        self.blocks[target_id], self.copy_count = dict(self.blocks[source_id]), self.copy_count + 1

    def step(self, table, prefix_hashes, start, end):
        """Assert that the state which these positions read is theirs, and write the new state."""
        for group, block_ids in zip(self.graph.cache_groups, table.block_ids, strict=True):
            if isinstance(group, AttentionGroup):
                first_visible = max(0, start + 1 - (group.window or end))
                for position in range(first_visible, end):
                    block = self.blocks[block_ids[position // KV_BLOCK_SIZE]]
                    if position < start:
                        assert block[position % KV_BLOCK_SIZE] == prefix_hashes[position]
                    block[position % KV_BLOCK_SIZE] = prefix_hashes[position]
            else:
                assert not start or self.blocks[block_ids[start]][0] == prefix_hashes[start - 1]
                assert end in block_ids
                for key in (key for key in block_ids if start < key <= end):
                    self.blocks[block_ids[key]][0] = prefix_hashes[key - 1]


class Cache:
    def __init__(self, graph, max_bytes=1 << 40):
        self.backend, self.max_bytes = FakeBackend(graph), max_bytes
        self.quota = MemoryQuota(MemoryBudget(), 0, 0, max_bytes)
        self.quota.budget.quotas.add(self.quota)
        self.manager = CacheManager(self.backend, self.quota)

    def compute(self, table, token_ids, rejected_ids=()):
        """Compute the remaining tokens in chunks, the last of them with rejected draft tokens."""
        all_ids = [*token_ids, *rejected_ids]
        prefix_hashes = list(accumulate(all_ids, lambda *pair: hash(pair)))
        while (start := table.computed_token_count) < len(token_ids):
            end = min(start + CHUNK_SIZE - len(rejected_ids), len(token_ids))
            draft_count = len(rejected_ids) if end == len(token_ids) else 0
            if not self.manager.extend(table, start, end + draft_count, draft_count):
                return False
            self.backend.step(table, prefix_hashes, start, end + draft_count)
            self.manager.commit(table, token_ids, end)
        return True

    def run_request(self, token_ids, salt=None, checkpoints=(), priority_checkpoints=()):
        """Return the number of cached tokens."""
        table = self.manager.allocate_blocks(
            token_ids, len(token_ids) - 1, salt, checkpoints, priority_checkpoints
        )
        cached_count = table.computed_token_count
        assert self.compute(table, token_ids)
        self.manager.free(table)
        return cached_count


def create_cache(name, position_count=None):
    graph = build_test_graph(name)
    if position_count is None:
        return Cache(graph)
    return Cache(graph, FakeBackend(graph).compute_cache_bytes(position_count))


def test_a_continuation_reuses_blocks_in_place_and_a_fork_copies_one():
    cache, text = create_cache("dense"), list(range(1000))
    assert [cache.run_request(text[:end]) for end in (300, 600, 1000)] == [0, 300, 600]
    assert cache.backend.copy_count == 0
    assert cache.run_request([*text[:700], -1, -2]) == 700
    assert cache.backend.copy_count == 1
    assert cache.run_request(text) == 999


def test_eviction_is_least_recently_used_first():
    cache, (a, b, c) = create_cache("dense", 512), ([n] * 10 for n in range(3))
    prompts = a, b, [*a, 7], c, [*a, 7, 8], b
    assert [cache.run_request(prompt) for prompt in prompts] == [0, 0, 10, 0, 11, 0]


@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_only_equal_salts_share_a_prefix(name):
    cache, text = create_cache(name), list(range(600))
    salts = "a", "b", None, "a", None
    assert [cache.run_request(text, salt) for salt in salts] == [0, 0, 0, 599, 599]


@pytest.mark.parametrize("name", ["dense", "windows", "recurrent", "hybrid"])
def test_finished_sequences_retain_bounded_memory(name):
    cache, peaks = create_cache(name), []
    for index in range(10 * MAX_IDLE_SEQUENCES):
        cache.run_request([0, index, index], salt=index % 50)
        peaks.append(cache.backend.peak_bytes)
    assert peaks[-1] == peaks[3 * MAX_IDLE_SEQUENCES]
    assert len(cache.manager._roots) <= MAX_IDLE_SEQUENCES


@pytest.mark.parametrize("name", ["windows", "recurrent", "hybrid"])
def test_next_turn_and_edited_prompt_resume_from_checkpoints(name):
    cache, text = create_cache(name), list(range(2000))
    cache.run_request(text[:1500], checkpoints=[100, 1400])
    assert cache.run_request(text[:1700], checkpoints=[100, 1400]) == 1500
    assert cache.run_request([*text[:1400], -1, -2]) == 1400
    assert cache.run_request([*text[:100], -1, -2]) == 100
    cache.run_request([*text[:900], -1, -2])  # leaves a checkpoint where it diverges
    assert cache.run_request([*text[:900], -3, -4]) == 900


@pytest.mark.parametrize("name", ["windows", "recurrent", "hybrid"])
def test_priority_checkpoint_outlives_later_checkpoints(name):
    cache, text = create_cache(name), list(range(12000))
    cache.run_request([*text[:1100], -1, -2], priority_checkpoints=[1100])
    for end in range(1500, len(text), 300):
        cached_count = cache.run_request(text[:end], priority_checkpoints=[1100])
        assert cached_count == (1100 if end == 1500 else end - 300)
    assert cache.run_request([*text[:1100], -3, -4]) == 1100


def test_recurrent_state_resumes_from_a_nearby_snapshot_after_an_edit():
    cache, text = create_cache("recurrent"), list(range(2000))
    cache.run_request(text)
    assert cache.run_request([*text[:1100], -1]) == 1024


def test_gemma_3_1b_holds_under_200_mb_at_32k_tokens_and_reuses_its_prefix():
    checkpoint = open_model(MODELS / "gemma-3-1b.json", random_weights=True).checkpoint
    cache, text = Cache(build_graph(checkpoint)), list(range(32768))
    cache.run_request(text[:32000])
    assert cache.run_request(text) == 32000
    assert cache.backend.peak_bytes < 200e6


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["dense", "windows", "recurrent", "hybrid"])
def test_random_requests_read_only_their_own_state_and_leak_no_block(name, seed):
    rng, graph = random.Random(seed), build_test_graph(name)
    sequence_bytes = FakeBackend(graph).compute_cache_bytes(768)
    cache, running, prompts = Cache(graph, sequence_bytes * (2 + seed * seed) // 2), [], [[0]]
    manager, cached_count = cache.manager, 0
    for _ in range(300):
        suffix = [rng.randrange(2)] * rng.choice([1, 5, 250, 256])
        if running and rng.random() < 0.35:
            manager.free(running.pop(rng.randrange(len(running)))[0])
        elif running and rng.random() < 0.5:
            table, token_ids = entry = rng.choice(running)
            token_ids += suffix
            if not cache.compute(table, token_ids, [7] * rng.randrange(4)):
                running.remove(entry)
                manager.free(table)
        else:
            token_ids = rng.choice(prompts[-6:])[: rng.choice([3, 255, 256, 512, 700])] + suffix
            checkpoints = [rng.randrange(len(token_ids))], [len(token_ids) // 2]
            if table := manager.allocate_blocks(token_ids, len(token_ids) - 1, None, *checkpoints):
                cached_count += table.computed_token_count
                if cache.compute(table, token_ids):
                    running.append((table, token_ids))
                    prompts.append(token_ids)
                else:
                    manager.free(table)
    for table, _ in running:
        manager.free(table)
    assert cached_count > 0 and cache.backend.peak_bytes <= cache.max_bytes
    assert cache.run_request([9] * 768) == 0
    cache.quota.free_unused_blocks()
    assert not cache.backend.blocks and not manager._roots
