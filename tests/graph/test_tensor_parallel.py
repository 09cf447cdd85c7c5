"""The partitioned graph, which can be inspected without MPI."""

import random
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from llmrun.core.backend_config import BackendConfig, parse_shares
from llmrun.core.errors import Error
from llmrun.core.quant_types import QUANT_TYPES
from llmrun.graph import Linear
from llmrun.graph.ops import AllGather, AllReduce, GatedMatMul, MatMul
from llmrun.graph.passes import optimize
from llmrun.graph.tensor_parallel import GraphPartitioner, compute_shard_offsets
from llmrun.loader import create_random_checkpoint, open_model
from llmrun.models import build_graph
from llmrun.runtime.cache_layout import compute_cache_bytes
from llmrun.runtime.weight_loader import compute_weight_bytes
from tests import tiny

CONFIG_PATH = Path(__file__).parents[2] / "models" / "smollm2-1.7b.json"
LAYER_COUNT = 24


@pytest.fixture(scope="module")
def graph():
    return optimize(build_graph(open_model(CONFIG_PATH, random_weights=True).checkpoint))


def test_shard_offsets_are_complete_aligned_and_proportional():
    rng = random.Random(0)
    for _ in range(500):
        count, alignment = rng.randint(1, 3000), rng.choice([1, 32, 256])
        shares = [rng.choice([0, 0.1, 1, 3]) for _ in range(rng.randint(0, 6))] + [1]
        offsets = compute_shard_offsets(count, alignment, shares)
        assert (offsets[0], offsets[-1]) == (0, count)
        assert all(offset % alignment == 0 or offset == count for offset in offsets)
        for (start, end), share in zip(pairwise(offsets), shares, strict=True):
            assert start <= end and (share or start == end)
            assert abs(end - start - count * share / sum(shares)) <= 2 * alignment


@pytest.mark.parametrize("reduces_columns", [False, True])
@pytest.mark.parametrize("shares", [(1, 1), (3, 1)])
def test_rank_holds_exactly_its_share_of_weights_and_cache(graph, shares, reduces_columns):
    for rank, share in enumerate(shares):
        local = GraphPartitioner(graph, shares, rank, reduces_columns).local_graph
        fraction = share / sum(shares)
        assert compute_weight_bytes(local.ops) / compute_weight_bytes(graph.ops) == fraction
        assert compute_cache_bytes(local, 1, 1) / compute_cache_bytes(graph, 1, 1) == fraction


@pytest.mark.parametrize(("reduces_columns", "count_per_layer"), [(False, 4), (True, 2)])
def test_collective_count_and_matmul_fusion(graph, reduces_columns, count_per_layer):
    ops = GraphPartitioner(graph, (1, 1, 1), 1, reduces_columns).local_graph.ops
    collective_count = sum(isinstance(op, AllGather | AllReduce) for op in ops)
    assert collective_count == count_per_layer * LAYER_COUNT + 2
    assert sum(isinstance(op, MatMul) and len(op.linears) == 3 for op in ops) == LAYER_COUNT
    assert sum(isinstance(op, GatedMatMul) for op in ops) == LAYER_COUNT


@pytest.mark.parametrize("rank", [0, 1])
def test_only_rank_0_adds_the_bias_and_residual_before_a_sum(rank):
    graph = optimize(build_graph(create_random_checkpoint(tiny.create_config(), biases=True)))
    ops = GraphPartitioner(graph, (0, 1), rank, reduces_columns=True).local_graph.ops
    matmuls = [a for a, b in pairwise(ops) if isinstance(a, MatMul) and isinstance(b, AllReduce)]
    terms = [(bool(op.linears[0].bias), bool(op.residual)) for op in matmuls]
    assert terms == [(rank == 0, rank == 0)] * 4


def test_matmul_rejects_shards_with_mismatched_shapes(graph):
    op = next(op for op in graph.ops if isinstance(op, MatMul) and op.residual)
    weight = op.linears[0].weight
    for changes in [
        {"x": op.x.slice_columns(0, 64)},
        {"linears": (Linear(weight, bias=weight),)},
        {"outs": (op.outs[0].slice_columns(0, 32),)},
        {"residual": op.residual.slice_columns(0, 32)},
    ]:
        with pytest.raises(ValueError, match="must have"):
            replace(op, **changes)


@pytest.mark.parametrize("quant_type", [None, *QUANT_TYPES], ids=lambda each: each and each.name)
def test_column_slice_has_the_same_weights(quant_type):
    tensor = create_random_checkpoint(tiny.create_config(dim=1024), quant_type=quant_type).embedding
    assert tensor.quant_type is quant_type
    actual = tensor.slice_columns(256, 768).dequantize(3, 9)
    np.testing.assert_array_equal(actual, tensor.dequantize(3, 9)[:, 256:768])


def test_invalid_sharding_options_are_rejected():
    assert parse_shares("3, 0.5,0") == parse_shares([3, 0.5, 0]) == (3, 0.5, 0)
    for shares in ("", "1,", "a", "0,0", "1,-1", "nan", "inf", [], 3, [None]):
        with pytest.raises(Error, match="shares must be"):
            parse_shares(shares)
    with pytest.raises(Error, match="need the mpi backend"):
        BackendConfig("threaded", split="columns")
    with pytest.raises(Error, match="needs the split by columns"):
        BackendConfig("mpi", reduce="native")
