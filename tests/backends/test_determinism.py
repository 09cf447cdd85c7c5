"""Each model has one digest on every machine. Only a change of arithmetic may change these."""

import numpy as np
import pytest

from llmrun import Error
from llmrun.core import quant_types
from llmrun.core.batch import KV_BLOCK_SIZE, ScheduledSequence
from llmrun.loader import create_random_checkpoint
from tests import tiny
from tests.graphs import GRAPHS

MODELS = {
    "floats": (dict(dim=172, hidden_dim=1376, head_dim=48), dict(quant_type=None, tied=True)),
    "extras": (
        dict(head_dim=8, window=70, activation="gelu", logit_cap=3.0, embedding_scale=8.0),
        dict(biases=True, head_norms=True, post_norms=True),
    ),
    "Q4_K": (dict(dim=256, hidden_dim=256, head_dim=64), dict(quant_type=quant_types.Q4_K)),
    "Q6_K": (dict(dim=256, hidden_dim=256, head_dim=128), dict(quant_type=quant_types.Q6_K)),
    "IQ4_NL": (dict(head_dim=96, rope_dims=48), dict(quant_type=quant_types.IQ4_NL)),
}
GOLDEN_DIGESTS = {
    "floats": "aabfddcc1b041128",
    "extras": "1c6e28776e099491",
    "Q4_K": "bb8e4c5187293c73",
    "Q6_K": "66aa69eb4c8dfaeb",
    "IQ4_NL": "9211f0301e3ccc30",
}
# (backend, thread count, chunk size)
RUNS = [("sequential", 1, 258), ("batched", 7, 7), ("threaded", 2, 1), ("threaded", 37, 100)]


def create_checkpoint(name):
    shape, options = MODELS[name]
    return create_random_checkpoint(tiny.create_config(**shape), **options)


@pytest.mark.parametrize("isa", tiny.HOST_ISAS)
@pytest.mark.parametrize("name", MODELS)
def test_every_backend_and_chunk_size_gives_the_golden_digest(name, isa):
    for backend_name, thread_count, chunk_size in RUNS:
        with tiny.create_backend(
            create_checkpoint(name), backend_name, thread_count, isa
        ) as backend:
            logits = tiny.compute_logits(backend, tiny.generate_token_ids(300), chunk_size)
        assert tiny.compute_digest(logits) == GOLDEN_DIGESTS[name]


@pytest.mark.parametrize("name", GRAPHS)
def test_logits_are_independent_of_backend_isa_and_chunk_size(name):
    digests = set()
    for index, (backend_name, thread_count, chunk_size) in enumerate(RUNS):
        isa = tiny.HOST_ISAS[-(index % 2)]
        with tiny.create_backend(GRAPHS[name](), backend_name, thread_count, isa) as backend:
            digests.add(
                tiny.compute_digest(
                    tiny.compute_logits(backend, tiny.generate_token_ids(600), chunk_size)
                )
            )
    with tiny.create_backend(GRAPHS[name](), "threaded", 2, max_batch_tokens=600) as backend:
        digests.add(
            tiny.compute_digest(tiny.compute_logits(backend, tiny.generate_token_ids(600), 600))
        )
    assert len(digests) == 1


@pytest.mark.parametrize("max_batch_tokens", [1, 7, 1000])
def test_max_batch_tokens_does_not_change_logits(max_batch_tokens):
    checkpoint = create_checkpoint("extras")
    with tiny.create_backend(
        checkpoint, "threaded", 2, max_batch_tokens=max_batch_tokens
    ) as backend:
        logits = tiny.compute_logits(backend, tiny.generate_token_ids(300), max_batch_tokens)
    assert tiny.compute_digest(logits) == GOLDEN_DIGESTS["extras"]


def test_logits_are_independent_of_other_sequences_output_rows_and_stale_blocks():
    rng, sequences = (
        np.random.default_rng(0),
        [tiny.generate_token_ids(400, seed) for seed in range(3)],
    )
    with tiny.create_backend(create_checkpoint("extras"), "threaded", 3) as backend:
        unbatched = [tiny.compute_logits(backend, token_ids) for token_ids in sequences]
        positions = [0, 0, 0]
        while min(positions) < 400:
            batch, expected = [], []
            for index in rng.permutation([i for i in range(3) if positions[i] < 400]):
                start = positions[index]
                end = positions[index] = min(400, start + int(rng.integers(1, 60)))
                output_count, tables = int(rng.integers(0, end - start + 1)), [[index, 5 - index]]
                batch.append(
                    ScheduledSequence(sequences[index][start:end], start, tables, output_count)
                )
                expected.append(unbatched[index][end - output_count : end])
            np.testing.assert_array_equal(backend.step(batch).logits, np.concatenate(expected))


def test_scratch_grows_with_the_sequence_length_and_not_with_the_context():
    config = tiny.create_config(context=1 << 20, n_layers=1, n_heads=1, n_kv_heads=1, window=300)
    token_ids = tiny.generate_token_ids(8500)
    with tiny.create_backend(create_random_checkpoint(config), "threaded", 2) as backend:
        assert backend.workspace.scratch_block_count * KV_BLOCK_SIZE < len(token_ids)
        expected = tiny.compute_logits(backend, token_ids)
        assert 1 <= backend.workspace.scratch_block_count * KV_BLOCK_SIZE / len(token_ids) <= 2
        np.testing.assert_array_equal(tiny.compute_logits(backend, token_ids, 200), expected)


@pytest.mark.parametrize(
    ("sequence", "error_type"),
    [
        (ScheduledSequence([101], 0, [[0]], 1), Error),
        (ScheduledSequence([-1], 0, [[0]], 1), Error),
        (ScheduledSequence([1, 2], 2047, [range(9)], 1), Error),
        (ScheduledSequence([1], 256, [[0]], 1), ValueError),
        (ScheduledSequence([1], 256, [{1: 0}], 1), ValueError),
        (ScheduledSequence([1], 0, [], 1), ValueError),
        (ScheduledSequence([1], 0, [[0]], 2), ValueError),
        (ScheduledSequence([1] * 259, 0, [[0, 1]], 0), ValueError),
    ],
)
def test_out_of_bounds_batch_is_rejected(sequence, error_type):
    with (
        tiny.create_backend(create_random_checkpoint(tiny.create_config())) as backend,
        pytest.raises(error_type),
    ):
        backend.step([sequence])
