"""Reasoning and `continue_final_message` in chat prompts."""

from dataclasses import replace

import pytest

from llmrun.core.errors import Error
from llmrun.core.vocabulary import AddedToken
from llmrun.tokenizer.chat_template import ChatTemplate
from tests.tokenizer.chats import (
    CONTENTS,
    QWEN3,
    R1_LLAMA,
    TOOL_CHAT,
    TURNS,
    make_message,
    make_user,
    read_template,
    render_text,
)


@pytest.mark.parametrize("is_control_token", [False, True])
@pytest.mark.parametrize(
    "fields", [{"content": "<think>\nsecret\n</think>\n\nb"}, {"reasoning_content": "secret"}]
)
def test_the_template_may_remove_earlier_reasoning(bpe_tokenizer, fields, is_control_token):
    end_tag = AddedToken(0, "</think>", control=is_control_token)
    templates = {"default": read_template(QWEN3)}
    template = ChatTemplate(
        replace(bpe_tokenizer.vocabulary, added_tokens=(end_tag,), templates=templates)
    )
    messages = [make_user("a"), {"role": "assistant", "content": "b", **fields}]
    assert "secret" in render_text(template, messages)
    assert "secret" not in render_text(template, [*messages, make_user("c")])


def test_an_answer_that_quotes_think_tags_is_kept(render):
    answer = make_message("assistant", "Models put <think> and </think> around it.")
    assert "Models put" in render(read_template(QWEN3), [make_user("a"), answer, make_user("b")])


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("<think>{{ '\n' }}", "<think>\n\n</think>\n\n"),
        ("<think>", "<think></think>"),
        ("<think></think>", "<think></think>"),
        ("{{ 'on' if thinking | default(true) else 'off' }}", "off"),
        ("{{ 'off' if reasoning_effort == 'none' else 'on' }}", "off"),
        ("{{ reasoning_effort | default('medium') }}", "medium"),
    ],
)
def test_enable_thinking_false_turns_reasoning_off(render, suffix, expected):
    assert render(CONTENTS + suffix, [make_user("")], enable_thinking=False) == expected


def test_deepseek_r1_closes_its_think_block_only_on_request(render):
    source, messages = read_template(R1_LLAMA), [make_user("hi")]
    assert render(source, messages).endswith("<think>\n")
    assert render(source, messages, enable_thinking=False).endswith("<think>\n\n</think>\n\n")


def test_a_closing_think_tag_is_a_control_token_if_the_vocabulary_has_it(bpe_tokenizer):
    tags = (AddedToken(0, "<think>", control=True), AddedToken(1, "</think>", control=True))
    vocabulary = replace(
        bpe_tokenizer.vocabulary, added_tokens=tags, templates={"default": "<think>"}
    )
    parts = ChatTemplate(vocabulary).render([make_user("")], None, {"enable_thinking": False})
    assert tuple(filter(None, parts)) == tags


@pytest.mark.parametrize(
    ("effort", "expected"),
    [("minimal", "low"), ("low", "low"), ("medium", "high"), ("max", "high")],
)
def test_reasoning_effort_maps_to_the_nearest_accepted_value(render, effort, expected):
    source = (
        "{% if reasoning_effort | default('low') not in ['low', 'high'] %}"
        "{{ raise_exception('unsupported') }}{% endif %}{{ reasoning_effort }}"
    )
    assert render(source, [make_user("")], reasoning_effort=effort) == expected


@pytest.mark.parametrize(
    ("source", "content", "expected"),
    [
        (TURNS + "[end]", "It is ", "[user]A[assistant]It is "),
        (TURNS + "[end]", "", "[user]A[assistant]"),
        (TURNS.replace("content", "content | trim") + "[end]", "It is ", "[user]A[assistant]It is"),
    ],
)
def test_a_continued_prompt_ends_with_the_final_content(render, source, content, expected):
    messages = [make_user("A"), make_message("assistant", content)]
    assert render(source, messages, continue_final_message=True) == expected


@pytest.mark.parametrize(
    ("messages", "variables"),
    [
        (TOOL_CHAT[:1], {}),
        (TOOL_CHAT[:2], {}),
        ([make_message("assistant", "a")], {"add_generation_prompt": True}),
    ],
)
def test_an_invalid_continuation_is_rejected(render, messages, variables):
    with pytest.raises(Error, match="continue_final_message"):
        render(TURNS, messages, continue_final_message=True, **variables)
