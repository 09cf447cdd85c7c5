import json

import pytest

import llmrun
from llmrun.core.errors import ContextLengthError, Error
from llmrun.core.sampling_params import SamplingParams
from llmrun.tokenizer import prompt_length, sandbox
from llmrun.tokenizer.prompts import encode_prompt

CONTENTS = "{% for m in messages %}{{ m.content }}{% endfor %}"
HUGE_TEXT = "the cat " * 2_000_000
USER = {"role": "user", "content": "hi"}


def encode(tokenizer, prompt, max_token_count=None, **options):
    return encode_prompt(prompt, SamplingParams(**options), tokenizer, max_token_count)[0]


def make_caller(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


@pytest.fixture
def encoded_lengths(bpe_tokenizer, monkeypatch):
    """The length of each text that `bpe_tokenizer.encode` receives."""
    lengths, original_encode = [], bpe_tokenizer.encode

    def record_encode(text, **options):
        lengths.append(len(text))
        return original_encode(text, **options)

    monkeypatch.setattr(bpe_tokenizer, "encode", record_encode)
    return lengths


def test_a_raw_prompt_parses_control_tokens_by_default(bpe_tokenizer):
    prompt = "<|im_start|>a<|user|>b<|im_end|>"
    tokens = [bpe_tokenizer.vocabulary.tokens[i] for i in encode(bpe_tokenizer, prompt, raw=True)]
    assert tokens == ["<|im_start|>", "a", "<|user|>", "b", "<|im_end|>"]
    assert (
        bpe_tokenizer.decode(encode(bpe_tokenizer, prompt, raw=True, parse_special=False)) == prompt
    )


def test_a_string_in_the_chat_template_stays_text(bpe_tokenizer):
    assert "a<|user|>b" in bpe_tokenizer.decode(encode(bpe_tokenizer, "a<|user|>b"))


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("hi", {"raw": True, "tools": [{"name": "f"}]}),
        ([1, 2], {"tools": [{"name": "f"}]}),
        ("hi", {"chat_template_kwargs": {"tools": [{"name": "f"}]}}),
    ],
)
def test_tools_that_cannot_reach_the_prompt_are_rejected(bpe_tokenizer, prompt, options):
    with pytest.raises(Error, match="tools"):
        encode(bpe_tokenizer, prompt, **options)


def test_a_raw_prompt_with_bos_text_has_one_bos(sentencepiece_tokenizer):
    assert (
        encode(sentencepiece_tokenizer, "<s>the cat", raw=True).count(
            sentencepiece_tokenizer.vocabulary.bos_id
        )
        == 1
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "hi,"),
        ({"think": False}, "hiFalse,"),
        ({"reasoning_effort": "none"}, "hiFalse,"),
        ({"reasoning_effort": "low"}, "hi,low"),
        ({"think": False, "chat_template_kwargs": {"enable_thinking": True}}, "hiTrue,"),
    ],
)
def test_reasoning_options_become_template_variables(
    bpe_tokenizer, replace_template, options, expected
):
    tokenizer = replace_template(
        bpe_tokenizer, CONTENTS + "{{ enable_thinking }},{{ reasoning_effort }}"
    )
    assert tokenizer.decode(encode(tokenizer, "hi", **options)) == expected


def test_continue_final_message_leaves_the_turn_open(bpe_tokenizer):
    messages = [USER, {"role": "assistant", "content": "the cat"}]
    open_turn = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nthe cat"
    closed_turn = open_turn + "<|im_end|>\n<|im_start|>assistant\n"
    actual = encode(bpe_tokenizer, messages, continue_final_message=True)
    assert actual == bpe_tokenizer.encode(open_turn, special=True)
    assert encode(bpe_tokenizer, messages) == bpe_tokenizer.encode(closed_turn, special=True)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("hi", {"system": HUGE_TEXT}),
        (HUGE_TEXT, {}),
        (HUGE_TEXT, {"raw": True}),
        ([USER, make_caller(json.dumps({"text": HUGE_TEXT}))], {}),
        ([USER, make_caller({"numbers": [0] * 2_000_000})], {}),
        ([{**USER, "name": HUGE_TEXT}], {}),
        ([{**USER, "content": [{"type": "text", "text": "the cat "}] * 200_000}], {}),
        ([USER, {"role": "assistant", "reasoning_content": HUGE_TEXT}], {}),
        ("hi", {"tools": [{"name": "f", "description": HUGE_TEXT}]}),
        ("hi", {"chat_template_kwargs": {"documents": [{HUGE_TEXT: ""}]}}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_oversized_requests_are_rejected_before_rendering(
    bpe_tokenizer, encoded_lengths, monkeypatch, prompt, options
):
    monkeypatch.setattr(sandbox._pool, "send_request", lambda request: pytest.fail("rendered"))
    with pytest.raises(ContextLengthError, match="more than 8192 tokens"):
        encode(bpe_tokenizer, prompt, 8192, **options)
    assert sum(encoded_lengths) < 100_000


def test_the_rendered_text_is_checked_before_it_is_tokenized_whole(bpe_tokenizer, encoded_lengths):
    with pytest.raises(ContextLengthError):
        encode(bpe_tokenizer, HUGE_TEXT[:900_000], 8192)
    assert sum(encoded_lengths) < 100_000


@pytest.mark.parametrize("raw", [False, True])
def test_a_prompt_that_fits_exactly_is_accepted(tokenizer, monkeypatch, raw):
    monkeypatch.setattr(prompt_length, "UNCHECKED_CHARACTERS_PER_TOKEN", 0)
    monkeypatch.setattr(prompt_length, "UNCHECKED_REQUEST_CHARACTERS", 0)
    text = "the café's <|im_end|> " * 3000
    expected = encode(tokenizer, text, raw=raw)
    assert encode(tokenizer, text, len(expected), raw=raw) == expected


def test_a_circular_message_is_rejected(bpe_tokenizer):
    message = dict(USER)
    message["extra"] = message
    with pytest.raises(Error, match="nested too deeply"):
        encode(bpe_tokenizer, [message], 8192)


def test_smollm2_fills_arguments_from_the_message_with_the_tool_prompt(smollm):
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": ["name", "age"]}
    tools = [{"type": "function", "function": {"name": "person", "parameters": parameters}}]
    names = ["Ada", "Bob", "Carla", "Dmitri", "Emma", "Farid", "Grace", "Hiro", "Ines", "Jamal"]
    with llmrun.load(smollm, threads=1) as model:
        replies = model.generate_many(
            [f"{name} is 36." for name in names], tools=tools, tool_choice="required", temperature=0
        )
    actual = [[json.loads(call.arguments) for call in reply.tool_calls] for reply in replies]
    assert actual == [[{"name": name, "age": 36}] for name in names]
