"""Run by mpiexec: compares the mpi backend with `sequential`, on models with unaligned shapes."""

import signal
import tracemalloc
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

from llmrun.backends import mpi
from llmrun.core.batch import ScheduledSequence
from llmrun.core.errors import Error, OutOfMemoryError
from llmrun.core.quant_types import Q4_K
from llmrun.graph.ops import AllReduce, Attention, MatMul
from llmrun.loader import create_random_checkpoint
from llmrun.verify.runner import compute_logits
from tests import graphs, tiny
from tests.backends.scenarios import SCENARIOS, assert_bitwise_equal, build_with_origin

open_mpi_backend = partial(tiny.create_backend, name="mpi", threads=1)


def create_checkpoint(sizes, logit_cap=None, window=None, **kwargs):
    names = "dim", "hidden_dim", "n_heads", "n_kv_heads", "head_dim", "vocab_size"
    config = tiny.create_config(**dict(zip(names, sizes)), context=512, logit_cap=logit_cap)
    config = replace(config, windows=(window, None), attention_scale=config.head_dim**-0.5)
    return create_random_checkpoint(config, **kwargs)


CHECKPOINTS = [
    create_checkpoint((100, 172, 7, 7, 24, 203), tied=True, biases=True),  # heads end inside groups
    create_checkpoint((64, 40, 4, 1, 16, 50), 5.0, window=9, post_norms=True, biases=True),
    create_checkpoint((256, 768, 8, 4, 64, 130), quant_type=Q4_K),  # has super-blocks
]


def create_sequence(backend, token_ids, start, block_ids, output_count):
    block_tables = [block_ids] * len(backend.graph.cache_groups)
    return ScheduledSequence(token_ids, start, block_tables, output_count)


def run_batches(backend):
    """Return the logits of long and short batches, with outputs for no, some and all rows."""
    ids = np.random.default_rng(0).integers(backend.graph.vocab_size, size=280).tolist()
    create = partial(create_sequence, backend)
    backend.step([create(ids[:20], 0, [0], 0)])
    for group_index in range(len(backend.graph.cache_groups)):
        backend.copy_block(group_index, 0, 2)
    batches = [
        [create(ids[20:278], 20, [0, 1], 258)],
        [create(ids[278:279], 278, [0, 1], 1)],
        [create(ids[279:], 279, [0, 1], 1), create(ids[30:34], 20, [2], 2)],
        [create(ids[:7], 0, [3], 7)],
    ]
    return np.concatenate([backend.step(batch).logits.copy() for batch in batches])


def read_op_outputs(backend, op_count):
    batch = [create_sequence(backend, [3, 49, 0, 17, 33, 40, 8], 0, [4], 7)]
    for index in range(op_count):
        yield from (out for out in backend.read_intermediates(batch, index) if out is not None)


def pair_op_outputs(backend, baseline, op_count):
    return zip(*(read_op_outputs(each, op_count) for each in (backend, baseline)), strict=True)


def check_row_split(checkpoint, baseline, op_count, **config):
    with open_mpi_backend(checkpoint, **config) as backend:
        assert_bitwise_equal(run_batches(backend), run_batches(baseline))
        for actual, expected in pair_op_outputs(backend, baseline, op_count):
            assert_bitwise_equal(actual, expected)


def assert_within_int8_rounding(actual, expected, rank_count):
    """After a reordered sum, an int8 rounding may go the other way, which is an error of 1/127."""
    assert np.std(actual - expected) <= (np.std(expected) / 127 if rank_count > 1 else 0)


def check_column_split(checkpoint, baseline, rank_count, **config):
    with open_mpi_backend(checkpoint, split="columns", **config) as backend:
        # Up to the first sum, only the order of a few float32 additions differs. A bias or a
        # residual that is not added exactly once exceeds this tolerance.
        ops = baseline.graph.ops
        index = 1 + next(index for index, op in enumerate(ops) if isinstance(op, Attention))
        assert isinstance(ops[index], MatMul)
        assert checkpoint is not CHECKPOINTS[0] or (
            ops[index].residual and ops[index].linears[0].bias
        )
        for actual, expected in pair_op_outputs(backend, baseline, index + 1):
            tolerance = 2**-20 * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)

        assert_within_int8_rounding(run_batches(backend), run_batches(baseline), rank_count)
        if config["reduce"] == "ordered":  # the one-hop and two-hop sums must be equal
            token_ids = list(range(50)) * 5
            assert_bitwise_equal(*(compute_logits(backend, token_ids, [n]) for n in (250, 50)))
        backend.call_on_each_rank(partial(check_all_reduce, config["reduce"] == "ordered"))


def check_all_reduce(is_ordered, local_backend):
    """Run on every rank. The sum is in rank order, and a repeated one allocates no array."""
    from llmrun.backends.mpi.collectives import CollectiveFactory
    from llmrun.backends.mpi.world import RANK, all_gather_object

    workspace, rng = local_backend.workspace, np.random.default_rng(RANK)
    op = [op for op in local_backend.graph.ops if isinstance(op, AllReduce)][1]
    factory = CollectiveFactory(workspace, is_ordered)
    collective = factory.prepare(op)
    for row_count in (1, 250):
        term, total = (workspace.download(buffer, row_count) for buffer in (op.partial, op.out))
        term[:] = rng.normal(size=term.shape)
        collective.run(row_count)
        total[:] = 0
        tracemalloc.start()
        collective.run(row_count)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 2048  # a few Python objects
        expected = sum(all_gather_object(term))
        np.testing.assert_allclose(total, expected, rtol=0, atol=0 if is_ordered else 2e-6)
    factory.close()


def check_graphs(rank_count):
    for check_scenario in SCENARIOS.values():
        check_scenario(open_mpi_backend)
    for name in ("sinks", "shared_kv", "state_snapshot"):  # rank 0 has no KV head
        SCENARIOS[name](partial(open_mpi_backend, shares=(0, 1)))
    token_ids = tiny.generate_token_ids(50)
    for graph in map(build_with_origin, graphs.GRAPHS.values()):
        with (
            tiny.create_backend(graph) as baseline,
            open_mpi_backend(graph, split="columns") as backend,
        ):
            actual, expected = (
                tiny.compute_logits(each, token_ids, 30) for each in (backend, baseline)
            )
        assert_within_int8_rounding(actual, expected, rank_count)


def exhaust_memory_of_last_rank(local_backend):
    from llmrun.backends.mpi.world import RANK, SIZE

    if RANK == SIZE - 1:
        local_backend.allocate_block = Mock(side_effect=OutOfMemoryError("cannot allocate"))


def check_error_recovery(checkpoint, rank_count):
    """Errors and `KeyboardInterrupt` reach the caller, and leave the ranks synchronized."""
    with pytest.raises(Error, match=f"each rank: {rank_count}, not {rank_count + 1}"):
        open_mpi_backend(checkpoint, shares=(1.0,) * (rank_count + 1))
    with open_mpi_backend(checkpoint) as backend:
        batch = [ScheduledSequence([1, 2, 3], 0, [[0]], 1)]
        expected = backend.step(batch).logits.copy()
        with pytest.raises(Error, match="token ids"):
            backend.step([ScheduledSequence([-1], 0, [[0]], 1)])
        backend.call_on_each_rank(exhaust_memory_of_last_rank)
        with pytest.raises(OutOfMemoryError, match="cannot allocate"):
            backend.allocate_block(0, 1)
        backend.free_block(0, 1)

        class InterruptingBatch(list):
            def __reduce__(self):  # called while the batch is broadcast
                signal.raise_signal(signal.SIGINT)
                return list, (list(self),)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            backend.step(InterruptingBatch(batch))
        assert_bitwise_equal(backend.step(batch).logits, expected)
        costs = backend.take_rank_costs()
        assert len(costs) == rank_count and (costs[0].bytes_sent > 0) == (rank_count > 1)
    with pytest.raises(Error, match="closed"):
        backend.step(batch)
    backend.free_block(0, 0)  # another model's eviction may race with `close`


def main():
    mpi.join_process_group({})
    from llmrun.backends.mpi.world import SIZE

    shares = (0.0, 3.0, 1.0, 0.0, 2.0)[:SIZE] if SIZE > 1 else None  # rank 0's shard is empty
    for checkpoint in CHECKPOINTS:
        with tiny.create_backend(checkpoint) as baseline:
            check_row_split(checkpoint, baseline, len(baseline.graph.ops) if SIZE == 2 else 9)
            check_row_split(checkpoint, baseline, 9, threads=2 if SIZE < 3 else 1, shares=shares)
            check_column_split(checkpoint, baseline, SIZE, reduce="native")
            check_column_split(checkpoint, baseline, SIZE, reduce="ordered", shares=shares)
    if SIZE == 2:
        check_graphs(SIZE)
    check_error_recovery(CHECKPOINTS[0], SIZE)
    print(f"checked on {SIZE} ranks")


if __name__ == "__main__":
    main()
