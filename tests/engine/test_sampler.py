import numpy as np
import pytest

from llmrun import Error
from llmrun.core.sampling_params import SamplingParams
from llmrun.engine.sampler import Penalties, Sampler, build_logit_bias, find_top_tokens
from tests import tiny

SAMPLE_COUNT = 20_000


def sample_tokens(logits, count=SAMPLE_COUNT, **options):
    sampler = Sampler(SamplingParams(**{"temperature": 1, "top_p": 1, "seed": 0, **options}))
    return [sampler.sample_token(np.float32(logits), position) for position in range(count)]


def compute_reference_probabilities(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[:top_k]
    p = np.exp((logits[order] - logits.max()) / temperature)
    p /= p.sum()
    p *= (np.cumsum(p) - p < top_p) & (p >= min_p * p[0])
    return np.bincount(order, p / p.sum(), len(logits))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_p": 0.6},
        {"top_p": 0.05, "temperature": 2},
        {"top_k": 7},
        {"min_p": 0.1},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05, "temperature": 1.5},
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(options):
    logits = np.float32(np.round(np.random.default_rng(1).normal(0, 2, 1500), 1))  # with ties
    expected = compute_reference_probabilities(logits.astype(np.float64), **options) * SAMPLE_COUNT
    counts = np.bincount(sample_tokens(logits, **options), minlength=len(logits))
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 5 * np.sqrt(expected) + 3).all()


def test_top_p_keeps_the_token_that_crosses_it():
    assert set(sample_tokens(np.log([0.2, 0.5, 0.3]), 200, top_p=0.6)) == {1, 2}


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0}],
)
def test_extreme_parameters_select_the_argmax(options):
    assert set(sample_tokens([0, 1.01, 1, -np.inf, 1.01], 200, **options)) == {1}


def test_combined_filters_keep_the_argmax():
    assert set(sample_tokens([0, 2, -np.inf], 50, min_p=1, top_p=1e-9, top_k=2)) == {1}


@pytest.mark.parametrize("top_k", [0, 4, 10**9])
def test_a_top_k_of_zero_or_above_the_vocabulary_size_disables_the_filter(top_k):
    assert sample_tokens([0, 1, 2, 1], 100, top_k=top_k) == sample_tokens([0, 1, 2, 1], 100)


def test_a_seed_gives_the_same_tokens_on_every_machine():
    logits = np.array(tiny.generate_token_ids(5000, vocab_size=64)) / 8
    assert sample_tokens(logits, 6, top_p=0.9) == [4946, 1844, 1582, 3668, 2882, 4765]
    sequences = [
        sample_tokens(logits, 6, top_p=0.9, **other) for other in ({}, {"seed": 1}, {"choice": 1})
    ]
    assert len({tuple(each) for each in sequences}) == 3


def test_similar_logits_mostly_give_the_same_token():
    """Draft tokens are accepted at nonzero temperatures only because of this."""
    rng = np.random.default_rng(2)
    logits = rng.normal(0, 1, 1500)
    perturbed = logits + rng.normal(0, 0.2, 1500)
    assert np.mean(np.equal(sample_tokens(logits, 1000), sample_tokens(perturbed, 1000))) > 0.75


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf], [-np.inf, -np.inf]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_non_finite_logits_raise_an_error(logits, temperature):
    with pytest.raises(Error, match="NaN or infinite"):
        sample_tokens(logits, 1, temperature=temperature)


@pytest.mark.parametrize(("size", "count"), [(5, 3), (5, 9), (3000, 1), (3000, 2000), (50001, 40)])
def test_top_tokens_match_a_full_sort(size, count):
    logits = np.float32(np.round(np.random.default_rng(size).normal(size=size), 2))
    assert (
        find_top_tokens(logits, count).tolist()
        == np.argsort(-logits, kind="stable")[:count].tolist()
    )


def test_penalties_and_logit_bias_are_applied():
    assert Penalties.from_params(SamplingParams(), [0], None, 5) is None
    options = SamplingParams(
        repeat_penalty=2, presence_penalty=1, frequency_penalty=0.5, logit_bias={4: 9}
    )
    penalties = Penalties.from_params(options, [0, 1], build_logit_bias({4: 9}, (), 5), 5)
    penalties.record_token(2)
    penalties.record_token(2)
    logits = np.float32([4, -4, 4, 4, 4])
    penalties.apply(logits)
    assert logits.tolist() == [2, -8, 0, 4, 13]


def test_frequency_penalties_do_not_modify_a_shared_logit_bias():
    logit_bias = build_logit_bias({1: 2}, (), 3)
    for params in (SamplingParams(frequency_penalty=1), SamplingParams(repeat_penalty=2)):
        Penalties.from_params(params, [0], logit_bias, 3).record_token(1)
    assert logit_bias.tolist() == [0, 2, 0]
