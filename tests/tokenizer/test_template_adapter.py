"""Every message, tool and call of a chat reaches the prompt."""

import json
import re

import pytest

from llmrun.core.errors import Error
from scripts.chat_histories import generate_history
from tests.tokenizer.chats import (
    ALTERNATING_TURNS,
    MISTRAL_NEMO,
    NON_CHAT_TEMPLATE,
    QWEN3,
    R1_LLAMA,
    SEEDS_PER_TEMPLATE,
    TEMPLATE_PATHS,
    TOOL_CHAT,
    TOOLS,
    TURNS,
    make_message,
    make_user,
    read_template,
    render_text,
)


@pytest.mark.parametrize(
    ("index", "name"), list(enumerate(path.stem for path in TEMPLATE_PATHS)), ids=str
)
def test_seeded_histories_reach_the_prompt_on_every_template(build_template, index, name):
    if NON_CHAT_TEMPLATE.search(name):
        with pytest.raises(Error, match="the chat template"):
            render_text(build_template(read_template(name)), [make_user("Hello there")])
        return
    template = build_template(read_template(name))
    for seed in range(index * SEEDS_PER_TEMPLATE, (index + 1) * SEEDS_PER_TEMPLATE):
        history = generate_history(seed)
        prompt = render_text(template, history.messages, history.tools)
        assert [word for word in history.required_words if word not in prompt] == [], seed


@pytest.mark.parametrize("source", [TURNS, ALTERNATING_TURNS], ids=["any order", "alternating"])
def test_seeded_histories_keep_their_reasoning_on_templates_without_any(build_template, source):
    template = build_template(source)
    for seed in range(20):
        history = generate_history(seed)
        prompt = render_text(template, history.messages, history.tools)
        words = history.required_words + history.reasoning_words
        assert [word for word in words if word not in prompt] == [], seed


def test_deepseek_r1_gets_both_system_messages_and_the_tool(render):
    messages = [make_message("system", "RULE_A"), make_message("system", "RULE_B"), make_user("hi")]
    prompt = render(read_template(R1_LLAMA), messages, TOOLS)
    assert re.findall("RULE_.|Looks <outside>", prompt) == ["RULE_A", "RULE_B", "Looks <outside>"]


def test_deepseek_r1_gets_a_call_with_null_content_without_tools(render):
    prompt = render(read_template(R1_LLAMA), TOOL_CHAT)
    assert '{"name": "weather", "arguments": {"x": "é"}}' in prompt
    assert "Sunny" in prompt


@pytest.mark.parametrize("text", ["a", "user", "the same text", "same text"])
def test_an_omission_is_detected_although_the_text_occurs_elsewhere(render, text):
    source = (
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    prompt = render(source, [make_message("system", text), make_user("the same text")])
    assert prompt == f"[user]{text}[user]the same text"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages[-1].content }}", r"omits messages\[0\].content"),
        ("{% for m in messages %}{{ m.content[:12] }}{% endfor %}", r"omits messages\[2\].content"),
        ("{{ raise_exception('no chat here') }}", "no chat here"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_rejected_with_the_cause(render, source, cause):
    messages = [
        make_user("first"),
        make_message("assistant", "second"),
        make_user("a long question"),
    ]
    with pytest.raises(Error, match=cause):
        render(source, messages)


@pytest.mark.parametrize(
    "expression", ["tojson", "tojson(ensure_ascii=true)", "replace('\n', ' ')"]
)
def test_escaped_text_counts_as_rendered(render, expression):
    source = "{{ messages[0].role }}{{ messages[0].content | " + expression + " }}"
    assert render(source, [make_message("system", 'Say "grüß"\nGott')]).startswith("system")


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ("system:A system:B user:C", "[user]A\n\nB\n\nC"),
        ("user:A user:B assistant:C assistant:D", "[user]A\n\nB[assistant]C\n\nD"),
        ("assistant:A user:B", "[user][assistant]A[user]B"),
        ("user:A assistant:B developer:C user:D", "[user]A[assistant]B[user]C\n\nD"),
    ],
)
def test_turns_are_merged_for_a_template_that_requires_alternation(render, turns, expected):
    messages = [make_message(*turn.split(":")) for turn in turns.split()]
    assert render(ALTERNATING_TURNS, messages) == expected


def test_a_supported_history_is_not_rewritten(render):
    messages = [
        make_message(role, "x") for role in ("assistant", "system", "system", "user", "user")
    ]
    assert render(TURNS, messages) == "[assistant]x[system]x[system]x[user]x[user]x"


def test_developer_becomes_system_unless_the_template_has_that_role(render):
    messages = [make_message("developer", "A")]
    assert render(TURNS, messages) == "[system]A"
    assert render("{{ messages[0].role == 'developer' }}" + TURNS, messages) == "True[developer]A"


def test_a_name_is_inlined_only_if_the_template_omits_it(render):
    messages = [make_message("user", "hi", name="Ada")]
    assert render(TURNS, messages) == "[user]Ada: hi"
    assert render("{{ messages[0].name }}" + TURNS, messages) == "Ada[user]hi"


def test_a_typical_request_takes_one_render(build_template, sandbox_requests):
    template = build_template(read_template(QWEN3))
    render_text(template, TOOL_CHAT, TOOLS)
    render_text(template, [make_user("hi")])
    sandbox_requests.clear()
    render_text(template, [*TOOL_CHAT[:2], {**TOOL_CHAT[2], "content": "Fog"}], TOOLS)
    render_text(template, [make_user("ok")])
    # This structure has not been probed, but its texts are distinctive.
    render_text(template, [make_message("system", "Answer briefly."), make_user("What is a cat?")])
    assert len(sandbox_requests) == 3


# Tools


def test_the_tool_prompt_is_used_without_native_tools(build_template):
    template = build_template("{# tools tool_calls #}{% if tools %}{% endif %}" + TURNS)
    prompt = render_text(template, TOOL_CHAT, TOOLS)
    assert not template.has_native_tools
    assert "weather: Looks <outside>" in prompt
    assert '<tool_call>\n{"name": "weather", "arguments": {"x": "é"}}\n</tool_call>' in prompt
    assert "[user]<tool_response>\nSunny" in prompt


def test_calls_use_the_format_of_the_tool_prompt(render):
    source = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    assert render(source, TOOL_CHAT, TOOLS).count("<tool_call>") == 2


def test_tools_select_the_tool_use_template(bpe_tokenizer, replace_template):
    tokenizer = replace_template(bpe_tokenizer, "plain", tool_use="{{ tools | tojson }}")
    prompt = tokenizer.decode(tokenizer.encode_chat([make_user("")], tools=TOOLS))
    assert json.loads(prompt) == TOOLS
    assert tokenizer.template.has_native_tools
    assert tokenizer.decode(tokenizer.encode_chat([make_user("")], tools=[])) == "plain"


def test_a_schema_that_the_template_omits_is_appended_to_the_description(render):
    source = (
        "{% for t in tools or [] %}{{ t.function.name }}:{{ t.function.description }}{% endfor %}"
    )
    parameters = {"properties": {"unit": {"enum": ["kelvin"]}}}
    tools = [{"type": "function", "function": {"name": "convert", "parameters": parameters}}]
    assert render(source, [make_user("")], tools) == f"convert:Parameters: {json.dumps(parameters)}"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("meta-llama-Llama-3.2-3B-Instruct", "first FIRST second SECOND"),
        ("Qwen-Qwen2.5-7B-Instruct", "first second FIRST SECOND"),
    ],
)
def test_results_follow_call_order_if_the_template_omits_ids(render, name, expected):
    calls = [{"id": word, "function": {"name": word}} for word in ("first", "second")]
    results = [make_message("tool", c["id"].upper(), tool_call_id=c["id"]) for c in calls[::-1]]
    messages = [make_user("a"), make_message("assistant", None, tool_calls=calls), *results]
    prompt = render(read_template(name), messages)
    assert re.findall("first|second", prompt, re.IGNORECASE) == expected.split()


def test_mistral_keeps_its_call_format_with_any_call_id(render):
    messages = [make_message("system", "RULE"), TOOL_CHAT[0], {**TOOL_CHAT[1], "content": "Wait"}]
    assert render(read_template(MISTRAL_NEMO), [*messages, TOOL_CHAT[2]]) == (
        "<s>[INST]RULE\n\nRain?[/INST]Wait</s>"
        '[TOOL_CALLS][{"name": "weather", "arguments": {"x": "é"}, "id": "call00000"}]</s>'
        '[TOOL_RESULTS]{"content": Sunny, "call_id": "call00000"}[/TOOL_RESULTS]'
    )


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen2.5-7B-Instruct",
        QWEN3,
        "Qwen3.5-4B",
        "meta-llama-Llama-3.1-8B-Instruct",
        "microsoft-Phi-3.5-mini-instruct",
        "google-gemma-2-2b-it",
    ],
)
def test_each_text_is_rendered_once(render, name):
    prompt = render(read_template(name), TOOL_CHAT, TOOLS)
    assert [prompt.count(text) for text in ("Looks <outside>", "Rain?", "é", "Sunny")] == [1] * 4
