"""Speculation changes no reply, and pauses when drafts cost more than they save."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import llmrun
from llmrun import Error
from llmrun.core.batch import OutputKind
from llmrun.engine.spec_decode.cost_model import CostModel
from llmrun.graph.interpreter import evaluate_graph
from llmrun.loader import create_random_checkpoint, open_model
from llmrun.models import build_graph
from llmrun.verify.runner import split_into_chunks
from tests import tiny
from tests.engine.replies import generate_unbatched, get_comparable_fields
from tests.loader.models import FIXTURES

MODELS = Path(__file__).parents[2] / "models"


@pytest.mark.parametrize("temperature", [0, 1])
def test_most_tokens_of_an_identical_draft_model_are_accepted(zero_draft_cost, temperature):
    options = dict(max_tokens=100, temperature=temperature, seed=3, digest=True)
    with tiny.create_model(draft=create_random_checkpoint(tiny.create_config())) as model:
        reply = model.generate(tiny.generate_token_ids(300), **options)
    assert get_comparable_fields(reply) == get_comparable_fields(
        generate_unbatched(tiny.generate_token_ids(300), **options)
    )
    assert reply.timings.accepted_tokens > 60


def test_ngram_drafts_are_accepted_on_repetition_and_back_off_on_random_text():
    with tiny.create_model() as model:
        repeating = model.generate([7], max_tokens=300, logit_bias={7: 100}).timings
        few_tokens = dict.fromkeys(range(10), 100)
        noise = model.generate([7], max_tokens=1000, logit_bias=few_tokens, temperature=2, seed=0)
    assert repeating.accepted_tokens > 250
    assert noise.timings.guessed_tokens < 300


@pytest.mark.parametrize("failure", [None, Error, ValueError])
def test_a_failing_draft_model_only_stops_speculation(failure):
    options = dict(max_tokens=30, seed=1, digest=True)
    with tiny.create_model(draft=create_random_checkpoint(tiny.create_config())) as model:
        draft_backend = model._owned_backends[1]
        step = draft_backend.step

        def failing_step(batch):
            if failure:
                raise failure("the device failed")
            return (result := step(batch))._replace(logits=result.logits * np.nan)

        draft_backend.step = Mock(wraps=failing_step)
        replies = model.generate_many([[1], [2]], **options)
        assert draft_backend.step.call_count == 2
    for prompt, reply in zip([[1], [2]], replies):
        assert get_comparable_fields(reply) == get_comparable_fields(
            generate_unbatched(prompt, **options)
        )


def test_a_draft_model_neither_runs_nor_holds_blocks_beyond_its_context(zero_draft_cost):
    with tiny.create_model(
        draft=create_random_checkpoint(tiny.create_config(context=300))
    ) as model:
        model.generate(tiny.generate_token_ids(1500), max_tokens=5, seed=0)
        assert not model._owned_backends[1].workspace.block_stores[0]


def test_a_useless_draft_model_costs_under_3_percent():
    with tiny.create_model(
        draft=create_random_checkpoint(tiny.create_config(n_layers=1), seed=1)
    ) as model:
        draft_backend, costs = model._owned_backends[1], model._draft_costs
        draft_backend.step = step = Mock(wraps=draft_backend.step)
        timings = model.generate([1], max_tokens=1000, temperature=0.3, seed=0).timings
    overhead = step.call_count * costs.draft_step_cost
    overhead += timings.guessed_tokens * costs.get_verification_cost(1) - timings.accepted_tokens
    assert step.call_count > 10 and overhead < 0.03 * 1000


def test_short_replies_share_the_cost_of_trying_a_useless_draft_model():
    draft = create_random_checkpoint(tiny.create_config(n_layers=1), seed=1)
    with tiny.create_model(draft=draft) as model:
        replies = [model.generate([seed], max_tokens=6, seed=seed) for seed in range(20)]
    assert 1 <= sum(reply.timings.guessed_tokens > 0 for reply in replies) <= 5


def test_verifying_drafts_costs_more_with_experts():
    dense, experts = (
        CostModel(build_graph(open_model(MODELS / name, random_weights=True).checkpoint))
        for name in ("qwen3-0.6b.json", "qwen3-30b-a3b.json")
    )
    assert dense.get_verification_cost(3) < 0.15 and 1 < experts.get_verification_cost(3) < 3


def load_with_head(name, **options):
    return llmrun.load(FIXTURES / name / "model.gguf", threads=2, **options)


@pytest.mark.parametrize("backend", ["threaded", "cuda"])
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_mtp_head_drafts_by_default_and_changes_no_reply(
    zero_draft_cost, monkeypatch, name, backend
):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    options = dict(
        max_tokens=60 if backend == "threaded" else 8, seed=2, temperature=2, digest=True
    )
    prompts = [[5, 6, 7], [9], tiny.generate_token_ids(40)]
    with load_with_head(name, backend=backend) as model:
        head = model._owned_backends[1]
        lm_head_panels = head.workspace.weights.panels[model.files.checkpoint.lm_head]
        assert lm_head_panels.allocation is model.backend.workspace.weights.memory.allocation
        head.step = Mock(wraps=head.step)
        actual = model.generate_many(prompts, **options)
        assert head.step.call_count > 3
        expected = model.generate_many(prompts, **options, speculate=False)
    assert list(map(get_comparable_fields, actual)) == list(map(get_comparable_fields, expected))
    assert backend == "cuda" or sum(reply.timings.accepted_tokens for reply in actual) > 10


def test_mtp_head_gets_each_token_with_the_hidden_state_that_produced_it(zero_draft_cost):
    with load_with_head("qwen3.5") as model:
        target, head = model._owned_backends
        step, inputs, outputs = head.step, {}, {}

        def record_step(batch, kinds):
            (sequence,), result = batch, step(batch, kinds)
            rows = zip(sequence.token_ids, head.workspace.hidden_states, strict=True)
            inputs.update(enumerate(rows, sequence.start))  # a token replaces its draft
            outputs[sequence.end - 1] = result.logits[0].copy()
            outputs.update(dict.fromkeys(range(sequence.start, sequence.end - 1)))
            return result

        head.step = record_step
        reply = model.generate([5, 6, 7], max_tokens=40, seed=2, temperature=2, ignore_eos=True)
        chunks = split_into_chunks(target.graph, reply.prompt_tokens + reply.tokens)
        hidden_states = target.step(chunks, [OutputKind.EMBEDDINGS]).embeddings[2:32].copy()
    token_ids, rows = zip(*(inputs[position] for position in range(30)))
    assert list(token_ids) == reply.tokens[:30] and reply.timings.accepted_tokens
    np.testing.assert_array_equal(rows, hidden_states)
    expected = evaluate_graph(head.graph, token_ids, hidden_states=hidden_states)
    errors = [outputs[p] - expected[p] for p in range(30) if outputs[p] is not None]
    assert len(errors) > 5 and np.std(errors) < 0.05 * np.std(expected)


@pytest.mark.parametrize("backend", ["threaded", "cuda"])
def test_gemma_4_drafter_changes_no_reply(zero_draft_cost, monkeypatch, backend):
    """The longer reply passes a position at which the sliding window releases a block."""
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    options = dict(max_tokens=6 if backend == "cuda" else 500, seed=2, temperature=2, digest=True)
    draft = FIXTURES / "gemma4/assistant/hf"
    with load_with_head("gemma4", draft=draft, backend=backend, context=600) as model:
        head = model._owned_backends[1]
        head.step = Mock(wraps=head.step)
        actual, expected = (
            model.generate([5, 6, 7], **options, ignore_eos=True, speculate=speculate)
            for speculate in (True, False)
        )
        assert head.step.call_count > options["max_tokens"] / 2
    assert get_comparable_fields(actual) == get_comparable_fields(expected)


def test_consecutive_gemma_4_drafts_match_transformers():
    recording = np.load(FIXTURES / "gemma4/expected.npz")
    *prompt, token_id = recording["tokens"][: recording["draft_prompt_length"] + 1].tolist()
    expected = recording["draft_chain_logits"]
    with load_with_head("gemma4", draft=FIXTURES / "gemma4/assistant/hf") as model:
        stream = model.stream(prompt, logit_bias={token_id: 100}, ignore_eos=True)
        model.advance()
        request = stream._request
        drafter = request._proposer.drafter
        actual = [drafter.start_draft(request.token_ids, request.block_table).copy()]
        actual += [drafter.continue_draft(int(row.argmax())).copy() for row in expected[:-1]]
    assert (np.std(actual - expected, axis=1) < 0.05 * np.std(expected)).all()


@pytest.mark.parametrize(
    ("target", "message"), [("gemma4-moe", "head size"), ("gemma3", "Gemma 4")]
)
def test_drafter_for_another_model_is_rejected(target, message):
    with pytest.raises(Error, match=message):
        llmrun.load(FIXTURES / target / "hf", draft=FIXTURES / "gemma4/assistant/hf")
