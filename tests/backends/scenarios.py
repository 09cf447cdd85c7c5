"""Scenarios in which a backend must be bitwise identical to the sequential one.

Each takes `open_backend(graph, **config)`, which opens the backend under test.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from llmrun.core.batch import KV_BLOCK_SIZE, OutputKind, ScheduledSequence
from llmrun.core.tensor import Tensor
from llmrun.graph import GraphBuilder, Linear
from llmrun.graph.caches import AttentionGroup
from llmrun.verify.runner import compute_logits, split_into_chunks
from tests import graphs, tiny

CHUNK_SIZES = (1, 8, 9, 43, 2)  # a GPU uses dp4a for up to 8 rows, and one warp's mma for 40


def assert_bitwise_equal(actual, expected):
    np.testing.assert_array_equal(actual.view(np.int32), expected.view(np.int32), strict=True)


def build_with_origin(build_graph):
    """Return a graph that other MPI ranks can rebuild."""
    return replace(build_graph(), origin=partial(build_graph))


def compute_expected_logits(graph, token_ids):
    with tiny.create_backend(graph) as backend:
        logits = tiny.compute_logits(backend, token_ids)
    assert np.isfinite(logits).all() and logits.std() > 0
    return logits


def check_logits_and_tokens(build_graph, open_backend):
    graph, token_ids = build_with_origin(build_graph), tiny.generate_token_ids(sum(CHUNK_SIZES))
    expected = compute_expected_logits(graph, token_ids)
    with open_backend(graph) as backend:
        for chunk in split_into_chunks(backend.graph, token_ids, CHUNK_SIZES):
            result = backend.step([chunk], (OutputKind.LOGITS, OutputKind.TOKENS))
            assert_bitwise_equal(result.logits, expected[chunk.start : chunk.end])
            assert result.token_ids[:, 0].tolist() == result.logits.argmax(axis=1).tolist()


def check_embeddings(open_backend):
    """The first sequence spans two KV blocks, so its early rows attend to a later block."""
    graph, token_ids = (
        build_with_origin(graphs.build_encoder_graph),
        tiny.generate_token_ids(KV_BLOCK_SIZE + 9),
    )
    batch = [
        ScheduledSequence(token_ids, 0, [[0, 1]] * 2, len(token_ids)),
        ScheduledSequence(token_ids[:5], 0, [[2]] * 2, 2),
    ]
    with (
        tiny.create_backend(graph, max_batch_tokens=300) as cpu,
        open_backend(graph, max_batch_tokens=300) as backend,
    ):
        actual, expected = (
            b.step(batch, [OutputKind.EMBEDDINGS]).embeddings for b in (backend, cpu)
        )
        assert expected.shape == (len(token_ids) + 2, graphs.DIM) and expected.std() > 0
        assert_bitwise_equal(actual, expected)


def check_state_snapshot(open_backend):
    """The first step also saves the state after 7 tokens, and the second resumes from it."""
    graph = build_with_origin(graphs.build_hybrid_graph)
    token_ids, branch = tiny.generate_token_ids(20), tiny.generate_token_ids(5, seed=1)
    expected = compute_expected_logits(graph, token_ids[:7] + branch)
    with open_backend(graph) as backend:
        backend.step([ScheduledSequence(token_ids, 0, [[0], [0], {7: 0, 20: 1}], 1)])
        result = backend.step([ScheduledSequence(branch, 7, [[0], [0], {7: 0, 12: 2}], 5)])
        assert_bitwise_equal(result.logits, expected[7:])


def build_gated_graph():
    layers = graphs.SeededLayerBuilder()
    layers.add_attention(window=40)
    gate, up = (Linear(layers.create_weight(graphs.DIM, graphs.DIM)) for _ in range(2))
    hidden = layers.graph.gated_linear(layers.x, gate, up, "silu")
    return layers.graph.build(layers.project(hidden, graphs.VOCAB_SIZE))


def check_large_batch(open_backend):
    """A GPU stores int8 activations in tiles of 320 rows, so this batch spans three."""
    graph, token_ids = build_with_origin(build_gated_graph), tiny.generate_token_ids(650)
    with open_backend(graph, max_batch_tokens=700) as backend:
        actual = compute_logits(backend, token_ids, [700])
    assert_bitwise_equal(actual, compute_expected_logits(graph, token_ids))


def check_released_blocks(open_backend):
    """Blocks that leave a window are freed, and a later position reuses their id."""
    graph, freed_ids = build_with_origin(graphs.build_sinks_graph), []
    token_ids = tiny.generate_token_ids(2 * KV_BLOCK_SIZE + 20)
    expected = compute_expected_logits(graph, token_ids)
    with open_backend(graph) as backend:
        window_group, block_ids = backend.graph.cache_groups[1], {}
        assert isinstance(window_group, AttentionGroup) and window_group.window == 40
        for chunk in split_into_chunks(backend.graph, token_ids, [150]):
            keys = window_group.get_keys(chunk.start, chunk.end)
            for key in block_ids.keys() - keys:
                freed_ids.append(block_ids[key])
                backend.free_block(1, block_ids[key])
            block_ids = {key: key % 2 for key in keys}
            chunk = chunk._replace(block_tables=[chunk.block_tables[0], block_ids], output_count=3)
            assert_bitwise_equal(backend.step([chunk]).logits, expected[chunk.end - 3 : chunk.end])
    assert freed_ids == [0] and block_ids == {1: 1, 2: 0}


def build_argmax_graph():
    """Token i yields row i of `first + second`, each scaled so that a 1000 overflows."""
    first, second = np.zeros((2, 7, 2100), np.float32)  # two chunks of the kernel
    first[0, [2099, 70, 38, 2050]] = 1  # a tie within a lane, across lanes and across chunks
    first[1, 2099] = 1
    first[2], first[2, 2080] = -2, -1  # the zero padding of a row must not win
    first[3, 5], first[3, 2070], second[3, 2070] = 1, 1000, -1000  # NaN
    first[4, 9] = 1000  # infinity
    first[5, :64], first[5, 64] = -1000, 1  # minus infinity is an ordinary logit
    builder = GraphBuilder(first.shape[1], 16)

    def embed(table):
        tensor = Tensor("table", table.shape, "F32", None, lambda start, stop: table[start:stop])
        return builder.embed(tensor, 1e36)

    return builder.build(builder.add(embed(first), embed(second)))


def check_argmax(open_backend):
    with open_backend(build_with_origin(build_argmax_graph)) as backend:
        result = backend.step([ScheduledSequence(range(7), 0, [], 7)], [OutputKind.TOKENS])
        assert result.token_ids[:, 0].tolist() == [38, 2099, 2080, -1, -1, 64, 0]


SCENARIOS = {
    **{name: partial(check_logits_and_tokens, build) for name, build in graphs.GRAPHS.items()},
    "embeddings": check_embeddings,
    "state_snapshot": check_state_snapshot,
    "large_batch": check_large_batch,
    "released_blocks": check_released_blocks,
    "argmax": check_argmax,
}
