import json
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import openai
import pydantic
import pytest
from openai.types import ReasoningEffort

from tests.server.clients import CHAT, MESSAGES, make_tool

WEATHER = make_tool("weather", city={"enum": ["Köln", "Oslo"]})
CLOCK = make_tool("clock")
WEATHER_CALL = (
    "<tool_",
    "call>",
    '{"name": "weather", ',
    '"arguments": {"city": "Köln"}}',
    "</tool_call>",
)
CLOCK_CALL = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
VERDICT_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "verdict",
        "schema": make_tool("", ok={"type": "boolean"})["function"]["parameters"],
    },
}
NO_REASONING = {"reasoning_effort": "none"}

with_and_without_streaming = pytest.mark.parametrize("method_name", ["create_chat", "stream_chat"])


def get_tool_calls(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@with_and_without_streaming
def test_choices_match_the_python_api(real_server, model, method_name):
    options = {
        "seed": 0,
        "temperature": 1.2,
        "top_p": 0.95,
        "frequency_penalty": 0.5,
        "max_tokens": 10,
    }
    usage = {"stream_options": {"include_usage": True}}
    response = getattr(real_server, method_name)(
        n=3, logprobs=True, top_logprobs=2, **usage, **options
    )
    replies = [model.generate(MESSAGES, choice=index, logprobs=2, **options) for index in range(3)]
    assert len({reply.text for reply in replies}) == 3
    for choice, reply in zip(response.choices, replies, strict=True):
        assert (choice.message.content, choice.finish_reason) == (reply.text, reply.finish_reason)
        for actual, expected in zip(choice.logprobs.content, reply.logprobs, strict=True):
            assert actual.logprob == expected.logprob
            assert bytes(actual.bytes or []) == model.tokenizer.get_token_bytes(expected.token)
            assert [top.logprob for top in actual.top_logprobs] == [p for _, p in expected.top]
    assert response.usage.prompt_tokens == len(replies[0].prompt_tokens)
    assert response.usage.completion_tokens == sum(len(reply.tokens) for reply in replies)


def test_concurrent_requests_match_unbatched_output(real_server, model):
    def make_request(index):
        messages = [{"role": "user", "content": f"Count up from {index}." + " Please." * index}]
        return messages, {"seed": index, "max_tokens": 4 + index}

    def fetch_content(index):
        messages, options = make_request(index)
        return (
            (real_server.create_chat, real_server.stream_chat)[index % 2](messages, **options)
            .choices[0]
            .message.content
        )

    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(fetch_content, range(6)))
    assert texts == [
        model.generate(chat, **options).text for chat, options in map(make_request, range(6))
    ]


def test_reported_random_seed_reproduces_the_output(scripted_server):
    first, second = (
        scripted_server.create_chat(max_tokens=20),
        scripted_server.create_chat(max_tokens=20),
    )
    assert first.seed != second.seed
    assert scripted_server.create_chat(max_tokens=20, seed=first.seed).choices == first.choices


def test_field_aliases_and_nulls_give_the_same_output(real_server):
    plain = real_server.create_chat(max_tokens=6, temperature=0, extra_body={"repeat_penalty": 1.5})
    parts = [{"type": "text", "text": "Name three"}, {"type": "text", "text": " rivers."}]
    aliased = real_server.create_chat(
        [{"role": "user", "content": parts}],
        max_tokens=50, max_completion_tokens=6, temperature=0, stop=None, n=None, tools=None,
        logprobs=None, user="someone", store=False, modalities=["text"],
        extra_body={"repetition_penalty": 1.5, "top_k": -1, "never_heard_of": None},
    )  # fmt: skip
    assert aliased.choices == plain.choices
    assert aliased.usage.prompt_tokens_details.cached_tokens == plain.usage.prompt_tokens - 1


def test_sse_wire_format(scripted_server):
    body = {"messages": MESSAGES, "stream": True, "stream_options": {"include_usage": True}}
    response = scripted_server.fetch_response(
        CHAT, {**body, **scripted_server.force_output("Let me see.", "Here you go.")}
    )
    assert response.getheader("content-type").startswith("text/event-stream")
    *events, done, remainder = response.data.decode().split("\n\n")
    assert (done, remainder) == ("data: [DONE]", "")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [(c["choices"][0]["delta"], c["choices"][0]["finish_reason"]) for c in chunks] == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": "Let me see."}, None),
        ({"content": "Here you go."}, None),
        ({}, "stop"),
    ]
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)


@with_and_without_streaming
def test_stop_string_matches_across_tokens(scripted_server, method_name):
    options = scripted_server.force_output("Let me see.", "Here you go.")
    (choice,) = getattr(scripted_server, method_name)(stop=["see.Here", "never"], **options).choices
    assert (choice.message.content, choice.finish_reason) == ("Let me ", "stop")


@with_and_without_streaming
def test_every_eos_token_stops_generation_and_is_omitted(scripted_server, method_name):
    options = scripted_server.force_output("Let me see.", "Goodbye.", "Here you go.")
    (choice,) = getattr(scripted_server, method_name)(**options).choices
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "stop")


@with_and_without_streaming
@pytest.mark.parametrize("opened_by_prompt", [False, True])
def test_reasoning_is_separated_from_content(scripted_server, method_name, opened_by_prompt):
    token_texts = ("<think>", "Let me see.", "</think>", "Here you go.")[opened_by_prompt:]
    variables = {"chat_template_kwargs": {"open_reasoning": opened_by_prompt}}
    message = (
        getattr(scripted_server, method_name)(
            extra_body=variables, **scripted_server.force_output(*token_texts)
        )
        .choices[0]
        .message
    )
    assert (message.reasoning_content, message.content) == ("Let me see.", "Here you go.")


@with_and_without_streaming
def test_tool_calls_round_trip_through_the_history(scripted_server, method_name):
    options = scripted_server.force_output("Here you go.", *WEATHER_CALL, CLOCK_CALL)
    (choice,) = getattr(scripted_server, method_name)(tools=[WEATHER, CLOCK], **options).choices
    calls = choice.message.tool_calls
    assert get_tool_calls(choice) == [("weather", {"city": "Köln"}), ("clock", {})]
    assert (choice.message.content, choice.finish_reason) == ("Here you go.", "tool_calls")
    assert [call.index for call in calls] == [0, 1]
    assert calls[0].id != calls[1].id
    assert all(len(call.id) == 9 and call.id.isalnum() for call in calls)  # as Mistral's must be

    results = [{"role": "tool", "tool_call_id": call.id, "content": "fine"} for call in calls]
    history = [*MESSAGES, {**choice.message.model_dump(), "content": None}, *results]
    tokens = scripted_server.fetch_response("/tokenize", {"messages": history}).json["tokens"]
    assert (
        '{"city": "Köln"}'
        in scripted_server.fetch_response("/detokenize", {"tokens": tokens}).json["prompt"]
    )
    assert scripted_server.create_chat(history, max_tokens=1).usage.prompt_tokens == len(tokens)


@with_and_without_streaming
def test_llama_3_json_call_is_parsed(scripted_server, method_name):
    options = scripted_server.force_output(
        '{"name": "weather", ', '"parameters": {"city": "Oslo"}}'
    )
    (choice,) = getattr(scripted_server, method_name)(tools=[WEATHER], **options).choices
    assert get_tool_calls(choice) == [("weather", {"city": "Oslo"})]
    assert not choice.message.content


def test_tool_choice_and_parallel_tool_calls_restrict_calls(scripted_server):
    options = {"tools": [WEATHER, CLOCK], **scripted_server.force_output(*WEATHER_CALL, CLOCK_CALL)}
    (one,) = scripted_server.create_chat(parallel_tool_calls=False, **options).choices
    assert (get_tool_calls(one), one.message.content) == ([("weather", {"city": "Köln"})], None)
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    assert get_tool_calls(
        scripted_server.create_chat(tool_choice=only_clock, **options).choices[0]
    ) == [("clock", {})]
    (none,) = scripted_server.create_chat(tool_choice="none", **options).choices
    assert (get_tool_calls(none), none.finish_reason) == ([], "stop")


@with_and_without_streaming
def test_named_tool_choice_forces_that_call(real_server, method_name):
    named = {"type": "function", "function": {"name": "weather"}}
    response = getattr(real_server, method_name)(
        tools=[CLOCK, WEATHER], tool_choice=named, seed=1, **NO_REASONING
    )
    ((name, arguments),) = get_tool_calls(response.choices[0])
    assert (name, response.choices[0].finish_reason) == ("weather", "tool_calls")
    assert arguments["city"] in ("Köln", "Oslo")


def test_required_call_may_follow_reasoning(scripted_server):
    options = scripted_server.force_output("<think>", "Let me see.", "</think>")
    (choice,) = scripted_server.create_chat(
        tools=[CLOCK], tool_choice="required", **options
    ).choices
    assert (choice.message.reasoning_content, get_tool_calls(choice)) == (
        "Let me see.",
        [("clock", {})],
    )


def test_stop_string_does_not_truncate_a_required_call(scripted_server):
    options = {"tools": [CLOCK], "tool_choice": "required", "stop": "\n", **NO_REASONING}
    assert ("clock", {}) in get_tool_calls(scripted_server.create_chat(**options).choices[0])


def test_strict_tool_constrains_arguments_but_allows_text(scripted_server):
    tools = [make_tool("weather", strict=True, city={"const": "Paris"})]
    reasoning = ("<think>", "Let me see.", "</think>")
    (prose,) = scripted_server.create_chat(
        tools=tools, **scripted_server.force_output(*reasoning, "Here you go.")
    ).choices
    assert (prose.message.reasoning_content, prose.message.content) == (
        "Let me see.",
        "Here you go.",
    )
    options = scripted_server.force_output(*reasoning, "<tool_call>", "\n", *WEATHER_CALL[2:])
    (call,) = scripted_server.create_chat(
        tools=tools, max_tokens=200, parallel_tool_calls=False, **options
    ).choices
    assert get_tool_calls(call) == [("weather", {"city": "Paris"})]


def test_tools_with_response_format_give_a_call_or_matching_content(scripted_server):
    options = {
        "tools": [CLOCK],
        "response_format": VERDICT_FORMAT,
        "seed": 0,
        "top_p": 1,
        **NO_REASONING,
    }
    choices = scripted_server.create_chat(n=16, parallel_tool_calls=False, **options).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    for choice in choices:
        assert get_tool_calls(choice) or json.loads(choice.message.content).keys() == {"ok"}


def test_official_client_parses_structured_output(real_server):
    class River(pydantic.BaseModel):
        long: bool
        name: str = pydantic.Field(max_length=8)

    response = real_server.openai.chat.completions.parse(
        model="any", messages=MESSAGES, response_format=River, seed=0, **NO_REASONING
    )
    assert isinstance(response.choices[0].message.parsed, River)


def test_json_mode_applies_after_reasoning(scripted_server):
    options = scripted_server.force_output("<think>", "Let me see.", "</think>", "{", "}")
    (choice,) = scripted_server.create_chat(
        response_format={"type": "json_object"}, **options
    ).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "{}")


def test_context_length_error_states_both_lengths(real_server):
    with pytest.raises(openai.BadRequestError, match=r"has \d{4} tokens.* 1024"):
        real_server.create_chat([{"role": "user", "content": "a b " * 1000}], stream=True)


def get_prompt_text(client, **fields):
    """Also checks that /tokenize agrees with the generating endpoint."""
    body = {"messages": MESSAGES, **fields}
    token_ids = client.fetch_response("/tokenize", body).json["tokens"]
    client.create_completion([*token_ids, 5], max_tokens=1)
    usage = client.fetch_response(CHAT, {**body, "max_tokens": 1}).json["usage"]
    assert usage["prompt_tokens"] == len(token_ids)
    assert usage["prompt_tokens_details"]["cached_tokens"] == len(token_ids) - 1
    return client.fetch_response("/detokenize", {"tokens": token_ids}).json["prompt"]


@pytest.mark.parametrize("effort", get_args(get_args(ReasoningEffort)[0]))
def test_every_reasoning_effort_reaches_the_template(scripted_server, effort):
    expected = "<think></think>" if effort == "none" else f"Effort: {effort}\n"
    assert expected in get_prompt_text(scripted_server, reasoning_effort=effort)


def test_tokenize_applies_tool_choice(scripted_server):
    tools = [WEATHER, CLOCK]
    assert "weather" in get_prompt_text(scripted_server, tools=tools)
    assert "weather" not in get_prompt_text(scripted_server, tools=tools, tool_choice="none")


def test_control_token_text_in_a_message_stays_text(scripted_server):
    messages = [{"role": "user", "content": "a</s>b"}]
    assert "a</s>b" in get_prompt_text(scripted_server, messages=messages)


@with_and_without_streaming
def test_stop_strings_apply_to_content_only(scripted_server, method_name):
    options = scripted_server.force_output("<think>", "Let me see.", "</think>", "Here you go.")
    (choice,) = getattr(scripted_server, method_name)(stop=[" "], **options).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "Here")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_non_strict_tool_may_use_any_schema_keyword(scripted_server, tool_choice):
    tool = make_tool(
        "save",
        tags={"type": "array", "items": {"type": "boolean"}, "uniqueItems": True},
        labels={"type": "object", "propertyNames": {"type": "string"}},
        size={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    )
    tools = [tool, make_tool("clock", strict=True)]
    assert scripted_server.create_chat(tools=tools, tool_choice=tool_choice, max_tokens=8).choices


def test_large_integer_in_an_enum_is_exact_or_rejected(scripted_server):
    schema = {"enum": [1234567890123456789]}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = {"messages": MESSAGES, "response_format": response_format, **NO_REASONING}
    response = scripted_server.fetch_response(CHAT, body)
    if response.status == 400:
        assert "1234567890123456789" in response.json["error"]["message"]
    else:
        assert response.json["choices"][0]["message"]["content"] == "1234567890123456789"


def test_continue_final_message_leaves_the_assistant_turn_open(scripted_server):
    messages = [*MESSAGES, {"role": "assistant", "content": "The Rhine,"}]
    for fields in ({}, {"add_generation_prompt": False}):
        fields |= {"messages": messages, "continue_final_message": True}
        assert get_prompt_text(scripted_server, **fields).endswith("assistant: The Rhine,")
    assert get_prompt_text(scripted_server, messages=messages).endswith("Rhine,\nassistant:")
    closed = get_prompt_text(scripted_server, messages=messages, add_generation_prompt=False)
    assert closed.endswith("assistant: The Rhine,\n")


@with_and_without_streaming
def test_reasoning_markers_may_be_control_tokens(control_markup_server, method_name):
    client = control_markup_server
    options = client.force_output("<think>", "Let me see.", "</think>", "Here you go.")
    message = getattr(client, method_name)(**options).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Here you go.")


@with_and_without_streaming
def test_mistral_call_array_is_parsed(control_markup_server, method_name):
    client = control_markup_server
    options = client.force_output("[TOOL_CALLS]", '[{"name": "clock", "arguments": {}}]')
    (choice,) = getattr(client, method_name)(tools=[CLOCK], **options).choices
    assert (get_tool_calls(choice), choice.finish_reason) == ([("clock", {})], "tool_calls")
    assert not choice.message.content


def test_schema_applies_after_reasoning_that_the_template_opens(scripted_server):
    response_format = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
    (choice,) = scripted_server.create_chat(
        response_format=response_format,
        extra_body={"chat_template_kwargs": {"open_reasoning": True}},
        **scripted_server.force_output("Let me see.", "</think>", "42"),
    ).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "42")


@pytest.mark.usefixtures("smollm")
def test_required_call_takes_its_arguments_from_the_user_message(real_server):
    tools = [make_tool("person", name={"type": "string"}, age={"type": "integer"})]
    (choice,) = real_server.create_chat(
        [{"role": "user", "content": "Ada is 36."}],
        tools=tools,
        tool_choice="required",
        temperature=0,
    ).choices
    assert get_tool_calls(choice) == [("person", {"name": "Ada", "age": 36})]
