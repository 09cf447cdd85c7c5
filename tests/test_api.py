"""End-to-end tests of the Python API on real checkpoints."""

import json

import pytest

import llmrun
from llmrun.core.errors import ContextLengthError


@pytest.fixture(scope="module")
def stories_model(samples):
    with llmrun.load(samples / "stories260K.bin", tokenizer=samples / "tok512.bin") as model:
        yield model


@pytest.fixture(scope="module")
def chat_model(smollm):
    with llmrun.load(smollm, threads=2) as model:
        yield model


def test_int8_generation_matches_runq(samples, sample_outputs):
    with llmrun.load(samples / "random-gqa-v2.bin", tokenizer=samples / "tok512.bin") as model:
        for run in sample_outputs["random-gqa-v2"]:
            reply = model.generate(
                run["prompt"], temperature=0, max_tokens=len(run["generated_ids"])
            )
            assert (reply.prompt_tokens, reply.tokens) == (run["prompt_ids"], run["generated_ids"])


def test_quantization_groups_that_span_rows_match_the_reference(samples, sample_outputs):
    with llmrun.load(samples / "stories260K-v2.bin", tokenizer=samples / "tok512.bin") as model:
        reply = model.generate("", temperature=0, max_tokens=40)
    assert reply.tokens == sample_outputs["stories260K"][0]["generated_ids"][:40]


def test_a_random_seed_is_reported_and_reproduces_the_reply(stories_model):
    first, second = (stories_model.generate("Once", max_tokens=60, temperature=1.5) for _ in "ab")
    assert first.seed != second.seed
    assert (
        stories_model.generate("Once", max_tokens=60, temperature=1.5, seed=first.seed).text
        == first.text
    )


def test_prompt_and_pieces_concatenate_to_the_decoded_ids(stories_model):
    stream = stories_model.stream("Once upon a", max_tokens=30, seed=0)
    text = "".join(piece.text for piece in stream)
    reply = stream.reply
    assert text == reply.text
    assert "Once upon a" + text == stories_model.tokenizer.decode(
        reply.prompt_tokens + reply.tokens
    )
    assert (
        stories_model.generate("Once upon a", max_tokens=30, seed=0, echo=True).text
        == "Once upon a" + text
    )


def test_stop_strings_truncate_the_text(stories_model):
    def generate_until(stop):
        reply = stories_model.generate("", temperature=0, max_tokens=12, stop=stop)
        return reply.text, reply.finish_reason

    full_text, reason = generate_until(())
    assert reason == "length"
    assert generate_until("pon a ti") == ("Once u", "stop")
    assert generate_until([full_text[-3:] + "!"]) == (full_text, "length")


def test_an_end_token_stops_generation_unless_ignore_eos_is_set(stories_model):
    stopped = stories_model.generate("They lived happily ever after. The end.", temperature=0)
    assert stopped.finish_reason == "stop"
    count = len(stopped.tokens) + 5
    continued = stories_model.generate(
        stopped.prompt_tokens, temperature=0, max_tokens=count, ignore_eos=True
    )
    assert (len(continued.tokens), continued.finish_reason) == (count, "length")


@pytest.mark.parametrize("prompt", [[], [512], [-1], [1.5], None, b"hi", [{"role": "user"}]])
def test_an_invalid_prompt_raises_and_leaves_the_model_usable(stories_model, prompt):
    with pytest.raises(llmrun.Error):
        stories_model.generate(prompt)
    assert stories_model.generate("", temperature=0, max_tokens=2).text == "Once upon"


def test_a_context_above_the_kv_budget_is_rejected_with_the_required_size(samples):
    with pytest.raises(llmrun.Error, match=r"512 tokens needs 1\.4 MB .* budget is 1\.0 MB"):
        llmrun.load(
            samples / "stories260K.bin",
            tokenizer=samples / "tok512.bin",
            context=512,
            kv_memory="1M",
        )


def test_the_default_model_answers_and_stops(chat_model):
    question = "What is the capital of France?"
    reply = chat_model.generate(
        [{"role": "user", "content": question}], temperature=0, max_tokens=200
    )
    assert "Paris" in reply.text and "<|" not in reply.text
    assert reply.finish_reason == "stop"
    assert chat_model.generate_many([question] * 2, temperature=0)[1].text == reply.text


def test_a_reply_matches_its_schema_with_or_without_speculation(chat_model):
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
    item = city | {"required": ["city"], "additionalProperties": False}
    options = dict(schema={"type": "array", "items": item, "minItems": 6, "maxItems": 6}, seed=1)
    speculative, plain = (
        chat_model.generate("List cities.", speculate=on, **options) for on in (True, False)
    )
    assert speculative.text == plain.text and speculative.timings.accepted_tokens
    assert [set(entry) for entry in json.loads(speculative.text)] == [{"city"}] * 6


def test_a_draft_model_with_another_vocabulary_is_rejected(smollm, samples, tmp_path):
    (tmp_path / "draft.bin").symlink_to(samples / "stories260K.bin")
    (tmp_path / "tokenizer.bin").symlink_to(samples / "tok512.bin")
    with pytest.raises(llmrun.Error, match="cannot draft"):
        llmrun.load(smollm, draft=tmp_path / "draft.bin")


def test_echo_leaves_an_incomplete_last_character_to_the_reply(chat_model):
    *prompt, last = chat_model.tokenizer.encode("🦉🦉")
    assert (
        chat_model.generate(prompt, echo=True, max_tokens=1, logit_bias={last: 100}).text == "🦉🦉"
    )


@pytest.mark.parametrize("role", ["user", "system"])
def test_an_oversized_message_is_rejected_before_tokenization(chat_model, role):
    with pytest.raises(llmrun.Error, match="more than 8192 tokens"):
        chat_model.generate([{"role": role, "content": "a " * 1_000_000}])


@pytest.mark.parametrize("method", ["logits", "generate_many"])
def test_a_non_list_argument_raises(chat_model, method):
    with pytest.raises(llmrun.Error, match=r"list.*NoneType"):
        getattr(chat_model, method)(None)


def test_choices_equal_separate_requests(stories_model):
    options = {"seed": 3, "temperature": 2, "max_tokens": 30, "frequency_penalty": 1}
    prompts = ["Once", "Tom"]
    expected = [
        stories_model.generate(p, choice=i, **options).text for p in prompts for i in range(3)
    ]
    streams = stories_model.stream_choices("Once", 3, **options)
    assert [stream.finish().text for stream in streams] == expected[:3]
    streams = stories_model.stream_many(prompts, 3, **options)
    assert [stream.finish().text for stream in streams] == expected
    assert len(set(expected)) == 6


def test_generate_many_names_an_overlong_prompt_before_running_any(samples, monkeypatch):
    prompts = [[1, 5]] * 59 + [[1] * 600]
    path, tokenizer = samples / "stories260K.bin", samples / "tok512.bin"
    with llmrun.load(path, tokenizer=tokenizer, max_streams=1) as model:
        monkeypatch.setattr(model.backend, "step", lambda *args: pytest.fail("a step was run"))
        with pytest.raises(ContextLengthError, match=r"prompts\[59\].* 600 tokens"):
            model.generate_many(prompts, max_tokens=1)
