"""Under any scheduling, each reply equals that of its request unbatched and uncached."""

import itertools
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest

from llmrun import Error
from llmrun.core.batch import OutputKind
from llmrun.loader import create_random_checkpoint
from llmrun.runtime import device
from tests import tiny
from tests.engine.replies import generate_unbatched, get_comparable_fields
from tests.graphs import GRAPHS

pytestmark = pytest.mark.usefixtures("zero_draft_cost")


@pytest.fixture(scope="module")
def requests():
    rng, prefix, cases = random.Random(0), tiny.generate_token_ids(600), []
    for seed in range(24):
        prompt = prefix[: rng.choice([0, 40, 256, 500])] + tiny.generate_token_ids(
            rng.randint(1, 30), seed
        )
        options = dict(
            seed=seed, digest=True, max_tokens=rng.choice([0, 1, 30, 200]),
            temperature=rng.choice([0, 0.1, 1]), repeat_penalty=rng.choice([1, 1.2]),
            logprobs=rng.choice([None, 2]), echo=rng.random() < 0.3,
        )  # fmt: skip
        cases.append(
            (prompt, options, get_comparable_fields(generate_unbatched(prompt, **options)))
        )
    return cases


@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.parametrize(("capacity", "max_streams"), [(200, 18), (200, 2), (5, 18), (3, 18)])
def test_overlapping_requests_under_any_memory_budget(requests, capacity, max_streams, has_draft):
    draft = create_random_checkpoint(tiny.create_config(n_layers=1)) if has_draft else None
    with tiny.create_model(capacity=capacity, max_streams=max_streams, draft=draft) as model:
        streams = []
        for prompt, options, _ in requests:
            streams.append(model.stream(prompt, **options))
            aborted = model.stream(prompt, max_tokens=100)
            model.advance()
            aborted.close()
        assert [get_comparable_fields(stream.finish()) for stream in streams] == [
            r[2] for r in requests
        ]
        backends = model._owned_backends
        stores = [backend.workspace.block_stores[0] for backend in backends]
        allocated_bytes = sum(block.size for store in stores for block in store.values())
        assert allocated_bytes <= capacity * sum(each.compute_cache_bytes(1) for each in backends)


def test_many_threads_share_one_model(requests):
    with tiny.create_model(threads=2) as model, ThreadPoolExecutor(8) as executor:
        replies = executor.map(lambda request: model.generate(request[0], **request[1]), requests)
        assert [get_comparable_fields(reply) for reply in replies] == [
            request[2] for request in requests
        ]


def test_a_shared_prefix_is_never_computed_again():
    with tiny.create_model() as model:
        first = model.generate(tiny.generate_token_ids(700), max_tokens=20)
        second = model.generate([*first.prompt_tokens, *first.tokens, 1, 2], max_tokens=1)
    assert (first.timings.cached_tokens, second.timings.cached_tokens) == (0, 719)


def test_a_long_prefill_blocks_neither_decoding_nor_a_short_prefill():
    with tiny.create_model() as model:
        decoding = model.stream([1], speculate=False)
        model.advance()
        long, short = model.stream(tiny.generate_token_ids(2000)), model.stream([2, 3])
        for _ in range(5):
            model.advance()
        assert (len(decoding.poll()), len(long.poll())) == (6, 0)
        assert short.poll()


def test_a_dropped_stream_stops_and_a_closed_model_fails_its_streams():
    with tiny.create_model() as model:
        next(model.stream([1]))
        assert not model.advance()
        unfinished = model.stream([1])
    with pytest.raises(Error, match="closed"):
        unfinished.finish()
    with pytest.raises(Error, match="closed"):
        model.generate([1])


@pytest.mark.parametrize("name", ["windows", "shared_kv", "recurrent", "hybrid"])
@pytest.mark.parametrize(("capacity", "max_batch_tokens"), [(200, 258), (4, 100)])
def test_window_and_recurrent_caches_give_unbatched_replies(name, capacity, max_batch_tokens):
    graph, rng, prefix = GRAPHS[name](), random.Random(0), tiny.generate_token_ids(900)
    options = dict(max_tokens=40, seed=1, digest=True, logit_bias={1: 9, 2: 9})
    prompts = [prefix[: rng.choice([0, 300, 512, 900])] + [1, 2] * n for n in range(1, 9)]
    with tiny.create_model(graph) as model:
        uncached = dict(speculate=False, cache_prompt=False)
        expected = [
            get_comparable_fields(model.generate(p, **options, **uncached)) for p in prompts
        ]
    with tiny.create_model(graph, capacity, graph, max_batch_tokens=max_batch_tokens) as model:
        replies = model.generate_many(prompts, **options)
        replies += [model.generate(prompt, **options) for prompt in prompts]
    assert [get_comparable_fields(reply) for reply in replies] == expected * 2
    draft_count = sum(reply.timings.guessed_tokens for reply in replies)
    assert 0 < sum(reply.timings.accepted_tokens for reply in replies) < draft_count
    assert any(reply.timings.cached_tokens for reply in replies)


def test_cache_prompt_and_cache_salt_control_reuse():
    with tiny.create_model() as model:
        all_options = {}, {"cache_prompt": False}, {"cache_salt": "a"}, {"cache_salt": "a"}, {}
        replies = [
            model.generate(tiny.generate_token_ids(300), max_tokens=1, **each)
            for each in all_options
        ]
    assert [reply.timings.cached_tokens for reply in replies] == [0, 0, 0, 299, 299]


def test_greedy_decoding_on_the_device_equals_the_argmax_of_the_logits():
    with tiny.create_model() as model:
        model.backend.step = step = Mock(wraps=model.backend.step)
        reply = model.generate([1, 2, 3], max_tokens=50, temperature=0)
        assert step.call_args.args[1] == {OutputKind.TOKENS}
        assert model.logits([1, 2, 3, *reply.tokens]).argmax(axis=1)[2:-1].tolist() == reply.tokens


def test_a_request_with_many_choices_does_not_delay_a_later_request():
    with tiny.create_model(max_streams=2) as model:
        choices = model.stream_choices([1], 20, max_tokens=10, speculate=False)
        model.generate([2], max_tokens=10)
        assert sum(bool(choice.poll()) for choice in choices) <= 3


@pytest.mark.parametrize("name", ["windows", "hybrid"])
def test_choices_compute_their_prompt_once(name):
    with tiny.create_model(GRAPHS[name]()) as model:
        choices = model.stream_choices(tiny.generate_token_ids(1000), 3, max_tokens=2)
        assert [choice.finish().timings.cached_tokens for choice in choices] == [0, 999, 999]


def test_scoring_returns_a_bounded_number_of_rows_from_a_large_batch():
    token_ids, chunks = tiny.generate_token_ids(2000), []
    with tiny.create_model(max_batch_tokens=4096) as model:
        model.score(token_ids, lambda _, rows: chunks.append(rows.copy()), start=1000)
        expected = tiny.compute_logits(model.backend, token_ids)[1000:]
    assert list(map(len, chunks)) == [258, 258, 258, 226]
    np.testing.assert_array_equal(np.concatenate(chunks), expected)


def test_scoring_a_long_prompt_does_not_delay_a_short_prefill():
    with tiny.create_model(max_batch_tokens=1032) as model:
        scored = model.stream(tiny.generate_token_ids(2000), max_tokens=1, echo=True, logprobs=0)
        short = model.stream([1, 2], max_tokens=1)
        model.advance()
        assert short.poll() and not scored.poll()


def test_an_exception_in_a_step_fails_only_its_batch():
    with tiny.create_model(max_streams=1) as model:
        step = model.backend.step
        failing, waiting = (model.stream([n], max_tokens=5) for n in (1, 2))
        model.backend.step = Mock(side_effect=ZeroDivisionError)
        with pytest.raises(ZeroDivisionError):
            failing.finish()
        model.backend.step = step
        assert len(waiting.finish().tokens) == 5


def test_a_nan_or_an_interrupt_in_one_request_does_not_affect_another(monkeypatch):
    options = dict(max_tokens=10, seed=1, digest=True)
    with tiny.create_model() as model:
        step, faults = model.backend.step, ["nan", "interrupt"]

        def faulty_step(batch, kinds):
            result = step(batch, kinds)
            if faults and faults.pop() == "interrupt":
                raise KeyboardInterrupt
            if batch[0].token_ids == [2]:
                result.logits[0, 5] = np.nan
            return result

        monkeypatch.setattr(model.backend, "step", faulty_step)
        interrupted, failed, unaffected = (model.stream([n], **options) for n in (1, 2, 3))
        with pytest.raises(KeyboardInterrupt):
            next(interrupted)
        with pytest.raises(Error, match="NaN"):
            next(failed)
        assert get_comparable_fields(unaffected.finish()) == get_comparable_fields(
            generate_unbatched([3], **options)
        )


def create_sigint_profiler(event_count):
    """Return a profile function that sends SIGINT after `event_count` events within a step."""
    counter = itertools.count()

    def profile(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("llmrun.engine", "llmrun.runtime")) and next(counter) == event_count:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    return profile


@pytest.mark.parametrize("name", ["windows", "hybrid"])
def test_sigint_at_any_point_corrupts_neither_a_stream_nor_the_cache(name):
    options, text, graph = (
        dict(max_tokens=4, seed=1, digest=True),
        tiny.generate_token_ids(760),
        GRAPHS[name](),
    )
    prompts = text[:255], [*text[:200], 1], text
    expected = [
        get_comparable_fields(generate_unbatched(prompt, graph, **options)) for prompt in prompts
    ]
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with tiny.create_model(graph, capacity=3, draft=graph) as model:
        for event_count in range(0, 4000, 97):
            streams = [model.stream(prompt, **options) for prompt in prompts]
            with pytest.raises(KeyboardInterrupt):
                sys.setprofile(create_sigint_profiler(event_count))
                while model.advance():
                    pass
            assert not all(model.advance() for _ in range(100))
            assert [get_comparable_fields(stream.reply) for stream in streams] == expected
    signal.signal(signal.SIGINT, previous_handler)


def test_an_interrupt_aborts_generate_many_while_its_traceback_is_referenced(monkeypatch):
    with tiny.create_model() as model:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as exception_info:
            patch.setattr(model.backend, "step", Mock(side_effect=KeyboardInterrupt))
            model.generate_many([[1]] * 5)
        assert exception_info.tb and not model.advance()


@pytest.mark.parametrize("success_count", range(2))
def test_a_failure_while_scratch_grows_changes_no_later_reply(monkeypatch, success_count):
    options = dict(max_tokens=5, seed=1, digest=True)
    with tiny.create_model(
        create_random_checkpoint(tiny.create_config(context=1 << 15)), capacity=400
    ) as model:
        expected = get_comparable_fields(model.generate([1, 2], **options))
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            outcomes = [DEFAULT] * success_count + [MemoryError]
            patch.setattr(
                device,
                "allocate_host_array",
                Mock(wraps=device.allocate_host_array, side_effect=outcomes),
            )
            model.backend.workspace._extend_context_arrays(1 << 15)
        assert get_comparable_fields(model.generate([1, 2], **options)) == expected


def test_a_callback_that_uses_the_model_gets_an_error_and_no_deadlock():
    with tiny.create_model() as model:
        with pytest.raises(Error, match="from a callback"):
            model.score([1, 2], lambda *_: model.logits([3]))
        assert len(model.logits([3])) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_another_threads_step_gets_an_error_and_no_deadlock():
    barrier = threading.Barrier(2)
    with tiny.create_model() as model, ThreadPoolExecutor(1) as executor:
        executor.submit(model.score, [1], lambda *_: (barrier.wait(), barrier.wait()))
        barrier.wait()
        if (child := os.fork()) == 0:
            try:
                signal.alarm(30)
                with pytest.raises(Error, match="forked"):
                    model.logits([1])
                os._exit(0)
            finally:
                os._exit(1)
        barrier.wait()
        assert os.waitpid(child, 0)[1] == 0


def test_logprobs_are_the_log_softmax_of_the_logits_also_for_a_cached_prompt():
    with tiny.create_model() as model:
        model.generate(tiny.generate_token_ids(300), max_tokens=1)
        reply = model.generate(tiny.generate_token_ids(300), max_tokens=5, echo=True, logprobs=3)
        ids = reply.prompt_tokens + reply.tokens
        logits = model.logits(ids).astype(np.float64)[:-1]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    first, *rest = reply.logprobs
    assert first.logprob is None
    assert [entry.token for entry in reply.logprobs] == ids
    np.testing.assert_allclose([e.logprob for e in rest], expected[range(304), ids[1:]], atol=1e-5)
    assert [[token for token, _ in e.top] for e in rest] == np.argsort(-expected)[:, :3].tolist()


@pytest.mark.parametrize(
    ("capacity", "limit", "cause"), [(64, 2048, "context"), (2, 512, "budget")]
)
def test_generation_ends_at_the_context_limit(capacity, limit, cause):
    with tiny.create_model(capacity=capacity) as model:
        reply = model.generate([7] * (limit - 9), logit_bias={7: 100})
        assert (len(reply.tokens), reply.finish_reason) == (9, "length")
        with pytest.raises(Error, match=f"{limit + 1} tokens.*{cause} holds {limit}"):
            model.generate([7] * (limit + 1))
