"""Reasoning, stop strings, schemas and tool calls, from logits to a `Reply`."""

import json

import pytest

from tests.scripted import (
    FORCED_REASONING_TEMPLATE,
    OPTIONAL_REASONING_TEMPLATE,
    ScriptedModel,
    build_object_schema,
    build_template,
    build_tool,
    get_calls,
    read_llama_cpp_template,
)

CITY_SCHEMA = build_object_schema(city={"enum": ["Köln", "Oslo"]})
TOOLS = [build_tool("weather", CITY_SCHEMA), build_tool("clock")]
STRICT_TOOLS = [build_tool("weather", CITY_SCHEMA, strict=True), build_tool("clock")]
CALLS = [("weather", {"city": "Köln"}), ("clock", {})]
WEATHER_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'

# For each format: text that identifies it in a template, and CALLS as its models write them.
FORMATS = {
    "hermes": ("<tool_call>", f"{WEATHER_CALL}\n{CLOCK_CALL}"),
    "llama3": ("ipython", '{"name": "weather", "parameters": {"city": "Köln"}}'),
    "mistral_array": (
        "[TOOL_CALLS]",
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Köln"}}, '
        '{"name": "clock", "arguments": {}, "id": "abcDEF123"}]',
    ),
    "mistral_args": (
        "[TOOL_CALLS][ARGS]",
        '[TOOL_CALLS]weather[ARGS]{"city": "Köln"}[TOOL_CALLS]clock[ARGS]{}',
    ),
    "mistral_call_id": (
        "[TOOL_CALLS][CALL_ID][ARGS]",
        '[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{"city": "Köln"}'
        "[TOOL_CALLS]clock[CALL_ID]123456789[ARGS]{}",
    ),
    "deepseek_r1": (
        "<｜tool▁calls▁begin｜>```json",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n"
        '{"city": "Köln"}\n```<｜tool▁call▁end｜>\n'
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
}

all_vocabularies = pytest.mark.parametrize(
    ("kind", "control_markers"),
    [("bpe", False), ("bpe", True), ("sentencepiece", False), ("sentencepiece", True)],
)


@all_vocabularies
def test_reasoning_is_separated_from_content(kind, control_markers):
    script = "<think>Maybe 5. No.</think>4"
    reply = ScriptedModel(OPTIONAL_REASONING_TEMPLATE, kind, control_markers).generate(script)
    assert (reply.reasoning, reply.content, reply.text) == ("Maybe 5. No.", "4", script)
    model = ScriptedModel(FORCED_REASONING_TEMPLATE, kind, control_markers)
    reply = model.generate("Maybe 5. No.\n</think>\n\n4")
    assert (reply.reasoning, reply.content) == ("Maybe 5. No.", "4")


def test_mistral_reasoning_markers_are_selected_by_the_template():
    model = ScriptedModel(build_template("[THINK][/THINK]"), control_markers=True)
    reply = model.generate("[THINK]Maybe 5.[/THINK]4", schema={"type": "integer"})
    assert (reply.reasoning, reply.content) == ("Maybe 5.", "4")


def test_a_marker_at_the_end_of_a_user_message_does_not_open_reasoning():
    template = "{# <think></think> #}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    assert ScriptedModel(template).generate("A tag.", "Explain <think>").content == "A tag."


def test_stop_strings_apply_to_content_only():
    model = ScriptedModel(OPTIONAL_REASONING_TEMPLATE)
    reply = model.generate("<think>One.\n\nTwo.\n</think>\n\nParis.\n\nMore.", stop=["\n\n"])
    assert (reply.reasoning, reply.content) == ("One.\n\nTwo.", "Paris.")
    assert (reply.text, reply.finish_reason) == ("<think>One.\n\nTwo.\n</think>\n\nParis.", "stop")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_stop_strings_do_not_truncate_calls(tool_choice):
    options = {"tools": TOOLS, "tool_choice": tool_choice, "stop": ["\n", "}", "city"]}
    reply = ScriptedModel().generate(WEATHER_CALL, **options)
    assert (get_calls(reply), reply.text) == (CALLS[:1], WEATHER_CALL)


def test_a_stop_string_prefix_is_flushed_before_a_call_and_at_the_end():
    script = f"An E{CLOCK_CALL}ND, an EN"
    reply = ScriptedModel().generate(script, tools=TOOLS, stop="END")
    assert (reply.text, reply.content, get_calls(reply)) == (script, "An END, an EN", CALLS[1:])


def test_a_stop_string_that_is_completed_by_the_last_token_gives_stop():
    reply = ScriptedModel().generate("xyz", stop="z", max_tokens=3)
    assert (reply.content, reply.finish_reason, reply.stop_string) == ("xy", "stop", "z")


@all_vocabularies
@pytest.mark.parametrize(
    "constraint", [{"schema": {"type": "integer"}}, {"grammar": "start: /\\d+/"}]
)
def test_constraints_apply_after_reasoning(kind, control_markers, constraint):
    for template, prefix in [
        (FORCED_REASONING_TEMPLATE, ""),
        (OPTIONAL_REASONING_TEMPLATE, "<think>"),
    ]:
        model = ScriptedModel(template, kind, control_markers)
        reply = model.generate(f"{prefix}6 times 7.\n</think>\n\n42", **constraint)
        assert (reply.reasoning, reply.content, json.loads(reply.text)) == ("6 times 7.", "42", 42)
        assert not model.accepts(f"{prefix}6 times 7.\n</think>\n\nIt is 42", **constraint)


@pytest.mark.parametrize(
    "options",
    [
        {"think": False},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_a_grammar_allows_no_reasoning_when_thinking_is_off(options):
    model, schema = ScriptedModel(OPTIONAL_REASONING_TEMPLATE), {"type": "integer"}
    assert model.accepts("42", schema=schema, **options)
    assert not model.accepts("<think>a</think>42", schema=schema, **options)


def test_a_grammar_that_completes_at_max_tokens_gives_stop():
    reply = ScriptedModel().generate("7", schema={"const": 7}, max_tokens=1)
    assert (reply.text, reply.finish_reason) == ("7", "stop")


@pytest.mark.parametrize("control_markers", [False, True])
def test_a_raw_prompt_is_not_parsed(control_markers):
    model = ScriptedModel(OPTIONAL_REASONING_TEMPLATE, control_markers=control_markers)
    reply = model.generate("<think>a</think>b", raw=True, echo=True)
    expected = "Hiab" if control_markers else "Hi<think>a</think>b"
    assert (reply.text, reply.content, reply.reasoning) == (expected, expected, "")
    assert model.generate("", raw=True, schema={"const": "<think>"}).text == '"<think>"'


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize(
    ("prefill", "script", "expected"),
    [
        ("It is", " Paris", ("", " Paris")),
        ("It is", "<think>a", ("", "<think>a")),
        ("<think>Let me", " see.</think>Paris", (" see.", "Paris")),
        ("<think>Hm.</think>It is", " Paris", ("", " Paris")),
    ],
)
def test_a_continued_message_resumes_in_its_own_section(kind, prefill, script, expected):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": prefill}]
    model = ScriptedModel(OPTIONAL_REASONING_TEMPLATE, kind)
    reply = model.generate(script, messages, continue_final_message=True)
    assert (reply.reasoning, reply.content) == expected


@all_vocabularies
@pytest.mark.parametrize("format_name", FORMATS)
def test_calls_are_parsed_and_enforced_in_the_templates_format(format_name, kind, control_markers):
    markup, script = FORMATS[format_name]
    expected = CALLS[:1] if format_name == "llama3" else CALLS
    model = ScriptedModel(build_template(markup), kind, control_markers)
    for options in [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": STRICT_TOOLS},
        {"tools": TOOLS, "schema": {"type": "integer"}},
    ]:
        reply = model.generate(script, **options)
        assert (get_calls(reply), reply.content, reply.text) == (expected, "", script), options
    assert not model.accepts(script.replace("Köln", "Rome"), tools=STRICT_TOOLS)
    assert not model.accepts(script.replace("weather", "climate"), tools=STRICT_TOOLS)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("generation_prompt", ["", "<think>"])
def test_forced_calls_from_random_logits_are_valid(format_name, generation_prompt):
    template = build_template(FORMATS[format_name][0] + "</think>", generation_prompt)
    model = ScriptedModel(template, control_markers=True)
    tools = [TOOLS[0], build_tool('é "x"')]
    calls = []
    for seed in range(8):
        reply = model.generate_random(seed, tools=tools, tool_choice="required")
        assert reply.tool_calls and (reply.content, reply.finish_reason) == ("", "stop")
        calls += get_calls(reply)
    valid_calls = [('é "x"', {}), ("weather", {"city": "Köln"}), ("weather", {"city": "Oslo"})]
    assert all(call in valid_calls for call in calls)
    assert len({name for name, _ in calls}) == 2


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_forced_marker_is_generated_as_its_control_token(format_name):
    markup, script = FORMATS[format_name]
    model = ScriptedModel(build_template(markup), control_markers=True)
    forced = model.generate(script, tools=TOOLS, tool_choice="required")
    assert model.tokenizer.decode(forced.tokens) == model.tokenizer.decode(
        model.generate(script, tools=TOOLS).tokens
    )


@pytest.mark.parametrize("format_name", sorted(FORMATS.keys() - {"llama3"}))
@pytest.mark.parametrize("control_markers", [False, True])
def test_strict_tools_allow_text_with_or_without_calls(format_name, control_markers):
    markup, script = FORMATS[format_name]
    model = ScriptedModel(build_template(markup + "</think>"), control_markers=control_markers)
    for prefix in ("", "<think>Hm.</think>\n\n"):
        reply = model.generate(f"{prefix}Let me see.\n{script}", tools=STRICT_TOOLS)
        assert (reply.content, get_calls(reply)) == ("Let me see.", CALLS)
        assert get_calls(model.generate(prefix + script, tools=STRICT_TOOLS)) == CALLS
        for text in ("Hi {a}", '{"a": 1}', "[1] <b>"):
            assert model.generate(prefix + text, tools=STRICT_TOOLS).content == text


def test_json_content_and_bare_calls_are_both_allowed():
    model = ScriptedModel(build_template("ipython"))
    options = {"tools": TOOLS, "schema": build_object_schema(name={"type": "string"})}
    assert model.generate('{"name": "Ada"}', **options).content == '{"name": "Ada"}'
    assert get_calls(model.generate(FORMATS["llama3"][1], **options)) == CALLS[:1]


def test_without_native_tools_a_required_call_is_not_repeated():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    script = "\n".join([WEATHER_CALL] * 3)
    reply = ScriptedModel(template).generate(script, tools=TOOLS, tool_choice="required")
    assert (get_calls(reply), reply.finish_reason) == (CALLS[:1], "stop")


def test_tool_choice_limits_the_calls():
    model, script = ScriptedModel(), FORMATS["hermes"][1]

    def generate_calls(**options):
        return get_calls(model.generate(script, tools=TOOLS, **options))

    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert generate_calls(parallel_tool_calls=False) == CALLS[:1]
    assert generate_calls(tool_choice=allowed) == CALLS[1:]
    assert generate_calls(tool_choice=TOOLS[1]) == CALLS[1:]
    assert generate_calls(tool_choice="none") == []


def test_call_ids_are_distinct_and_valid_for_mistral():
    first, second = ScriptedModel().generate(FORMATS["hermes"][1], tools=TOOLS).tool_calls
    assert first.id != second.id and len(first.id) == 9 and first.id.isalnum()


def test_text_is_streamed_while_a_call_is_incomplete():
    model = ScriptedModel()
    model.generate(CLOCK_CALL, tools=TOOLS)
    assert all(piece.text for piece in model.pieces[:-1])


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes"),
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3"),
        ("meta-llama-Llama-3.2-3B-Instruct", "llama3"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral_array"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral_call_id"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral_args"),
        ("unsloth-mistral-Devstral-Small-2507", "mistral_args"),
    ],
)
def test_the_call_format_is_selected_from_real_templates(name, format_name):
    model = ScriptedModel(read_llama_cpp_template(name), control_markers=True)
    tools = [
        {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
        for name, schema in [("weather", CITY_SCHEMA), ("clock", build_object_schema())]
    ]
    script = FORMATS[format_name][1]
    reply = model.generate(script, tools=tools, tool_choice="required", think=False)
    assert reply.text == script and get_calls(reply)[0] == CALLS[0]


@pytest.mark.parametrize(
    ("name", "options", "script"),
    [
        ("Qwen-Qwen3-0.6B", {}, "<think>\nHm.\n</think>\n\n42"),
        ("Qwen-Qwen3-0.6B", {"think": False}, "42"),
        ("Qwen3.5-4B", {"chat_template_kwargs": {"enable_thinking": True}}, "Hm.\n</think>\n\n42"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", {}, "Hm.\n</think>\n\n42"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", {"think": False}, "42"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", {}, "[THINK]Hm.[/THINK]42"),
        ("google-gemma-2-2b-it", {}, "42"),
    ],
)
@pytest.mark.parametrize("control_markers", [False, True])
def test_reasoning_is_detected_from_real_templates(name, options, script, control_markers):
    model = ScriptedModel(read_llama_cpp_template(name), control_markers=control_markers)
    for schema in (None, {"type": "integer"}):
        reply = model.generate(script, schema=schema, **options)
        assert (reply.reasoning, reply.content) == ("Hm." if "Hm." in script else "", "42")


@pytest.mark.parametrize("format_name", ["hermes", "deepseek_r1"])
def test_a_distill_may_call_in_its_own_format_or_in_the_prompts(format_name):
    model = ScriptedModel(read_llama_cpp_template("deepseek-ai-DeepSeek-R1-Distill-Llama-8B"))
    reply = model.generate("Hm.</think>" + FORMATS[format_name][1], tools=TOOLS)
    assert (get_calls(reply), reply.content) == (CALLS, "")
