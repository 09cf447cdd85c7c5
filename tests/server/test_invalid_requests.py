import json
import random

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from llmrun.server.json_body import get_max_body_bytes
from llmrun.server.protocols.openai.schemas import ChatRequest, CompletionRequest, TokenizeRequest
from tests.server.clients import CHAT, COMPLETIONS, MESSAGES, make_tool


def make_chat_request(**fields):
    return CHAT, {"messages": MESSAGES, "max_tokens": 1, **fields}


def make_completion_request(**fields):
    return COMPLETIONS, {"prompt": "a", "max_tokens": 1, **fields}


def make_schema_request(schema):
    return make_chat_request(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )


INVALID_REQUESTS = [
    ((CHAT, b"{"), "not valid JSON"),
    ((CHAT, b""), "not valid JSON"),
    ((CHAT, b"\xff\x00\xfe"), "not valid JSON"),
    ((CHAT, b"[" * 100_000), "not valid JSON"),
    ((CHAT, b"[]"), "JSON object"),
    ((CHAT, {}), "messages"),
    (make_chat_request(messages=[]), "messages"),
    (make_chat_request(messages=[1, 2]), "messages.0"),
    (make_chat_request(messages=[{"role": "wizard", "content": ""}]), "wizard"),
    (make_chat_request(messages=[{"role": "user", "content": "\ud800"}]), "surrogate"),
    (
        make_chat_request(messages=[{"role": "user", "content": [{"type": "image_url"}]}]),
        "text parts",
    ),
    (make_chat_request(temperature=float("nan")), "temperature"),
    (make_chat_request(temperature="hot", stream=True), "temperature"),
    (make_chat_request(n=0), "n:"),
    (make_chat_request(max_completion_tokens=-1), "max_completion_tokens"),
    (make_chat_request(top_logprobs=2), "requires logprobs"),
    (make_chat_request(logit_bias={"-1": 1}), "logit_bias"),
    (make_chat_request(logit_bias={"99999": 1}), "outside the vocabulary"),
    (make_chat_request(stop=[1]), "stop"),
    (make_chat_request(audio={"voice": "any"}), "audio is not supported"),
    (make_chat_request(modalities=["audio"]), "modalities is not supported"),
    (make_chat_request(reasoning_effort="extreme"), "reasoning_effort"),
    (make_chat_request(model=1), "model:"),
    (make_chat_request(cache_salt=1), "cache_salt"),
    (make_chat_request(continue_final_message=True, add_generation_prompt=True), "both be true"),
    (make_chat_request(function_call={"name": "a"}), "function_call is not supported"),
    (make_chat_request(chat_template="{{ 1 }}"), "chat_template is not supported"),
    (make_chat_request(chat_template_kwargs={"chat_template": "{{ 1 }}"}), "cannot be set"),
    (make_chat_request(tool_choice="required"), "no tools"),
    (
        make_chat_request(
            tools=[make_tool("a")], tool_choice={"type": "function", "function": {"name": "b"}}
        ),
        "'b'",
    ),
    (make_chat_request(tools=[make_tool("a"), make_tool("a")]), "two functions"),
    (make_chat_request(tools=[{"type": "custom", "custom": {"name": "a"}}]), "tools[0] must"),
    (make_chat_request(response_format={"type": "xml"}), "response_format"),
    (make_schema_request({"type": "nothing"}), "cannot be enforced"),
    (make_schema_request({"const": "a" * 200_000}), "the limit is 200000"),
    (make_completion_request(prompt=[-1]), "-1"),
    (make_completion_request(prompt=[[1], [10**30]]), "outside the vocabulary"),
    (make_completion_request(prompt=["a", "b", [10**6]]), "prompts[2]"),
    (make_completion_request(prompt=[]), "empty"),
    (make_completion_request(prompt=[1.5]), "prompt must be"),
    (make_completion_request(prompt=MESSAGES), "prompt must be"),
    (make_completion_request(prompt=["a"] * 65, n=2), "130 choices"),
    (make_completion_request(suffix="b"), "suffix is not supported"),
    (make_completion_request(best_of=2), "best_of is not supported"),
    (("/tokenize", {}), "either"),
    (("/detokenize", {"tokens": [-1]}), "outside the vocabulary"),
]


def assert_rejected(response, status, expected_message):
    error = response.json["error"]
    assert (response.status, error.keys()) == (status, {"message", "type", "param", "code"})
    assert expected_message in error["message"]


@pytest.mark.parametrize(
    ("request_", "expected_message"),
    INVALID_REQUESTS,
    ids=[expected_message for _, expected_message in INVALID_REQUESTS],
)
def test_invalid_request_gets_400_with_the_cause_and_frees_its_slots(
    scripted_server, request_, expected_message
):
    assert_rejected(scripted_server.fetch_response(*request_), 400, expected_message)
    assert scripted_server.fetch_response(*make_chat_request()).status == 200
    scripted_server.wait_for_choice_count(0)


def test_oversized_body_gets_413_with_or_without_content_length(real_server):
    limit = get_max_body_bytes(1024)
    assert_rejected(
        real_server.fetch_response(CHAT, b"", {"Content-Length": str(10**12)}), 413, "1.0 MB"
    )
    assert_rejected(real_server.fetch_response(CHAT, b" " * (limit + 1)), 413, "1.0 MB")
    assert_rejected(real_server.fetch_response(CHAT, iter([b" " * limit] * 9)), 413, "1.0 MB")
    assert (
        real_server.fetch_response(CHAT, json.dumps(make_chat_request()[1]).ljust(limit)).status
        == 200
    )


def test_client_that_closes_the_connection_receives_the_413(real_server):
    request = make_chat_request(messages=[{"role": "user", "content": "word " * 4_000_000}])
    response = real_server.fetch_response(*request, {"Connection": "close"})
    assert_rejected(response, 413, "1.0 MB")
    assert response.json["error"]["code"] == "context_length_exceeded"


def test_unknown_path_gets_404_and_unknown_method_405(scripted_server):
    assert_rejected(
        scripted_server.fetch_response("/v1/embeddings", {}), 404, "POST /v1/embeddings"
    )
    assert_rejected(scripted_server.fetch_response(CHAT), 405, "GET")


def test_body_with_a_byte_order_mark_is_accepted(scripted_server):
    assert (
        scripted_server.fetch_response(
            CHAT, json.dumps(make_chat_request()[1]).encode("utf-8-sig")
        ).status
        == 200
    )


def test_fuzzed_fields_never_cause_5xx(scripted_server):
    choose = random.Random(0).choice
    keys = ["type", "function", "name", "role", "content", "schema", "parameters", "self", "1"]
    leaves = [None, True, 0, -1, 2, 10**400, 0.5, float("inf"), "", "function", "user", "\ud800"]

    def make_value(depth=2):
        kind = choose("lldo") if depth else "l"
        if kind == "d":
            return {choose(keys): make_value(depth - 1) for _ in range(2)}
        return [make_value(depth - 1)] if kind == "o" else choose(leaves)

    requests = {
        ChatRequest: make_chat_request(),
        CompletionRequest: make_completion_request(),
        TokenizeRequest: ("/tokenize", {}),
    }
    for schema, (path, body) in requests.items():
        for field in sorted(schema.model_fields.keys() - {"max_tokens", "max_completion_tokens"}):
            expected_statuses = (200, 400, 404) if field == "model" else (200, 400)
            for mutated_body in ({**body, field: make_value()} for _ in range(8)):
                assert (
                    scripted_server.fetch_response(path, mutated_body).status in expected_statuses
                ), mutated_body


@pytest.mark.parametrize(
    ("schema", "client_params", "unsupported_fields"),
    [
        (ChatRequest, chat_create_params, {"audio", "moderation", "web_search_options"}),
        (CompletionRequest, completion_create_params, set()),
    ],
)
def test_every_field_of_the_official_client_is_classified(
    schema, client_params, unsupported_fields
):
    fields = client_params.CompletionCreateParamsStreaming.__annotations__.keys()
    accepted_fields = {*schema.model_fields, *schema.IGNORED_FIELDS, *schema.NO_OP_VALUES}
    assert "temperature" in fields and fields - accepted_fields == unsupported_fields


def make_tool_call_history(argument_size):
    function = {"name": "save", "arguments": json.dumps({"text": "a b " * (argument_size // 4)})}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "ok"}
    return [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [call]}, result]


@pytest.mark.parametrize("stream", [False, True])
def test_overlong_prompt_gets_context_length_exceeded(real_server, stream):
    for path, body in [
        make_chat_request(messages=[{"role": "user", "content": "a b " * 1000}]),
        make_chat_request(messages=[{"role": "user", "content": "a b " * 250_000}]),
        make_chat_request(messages=make_tool_call_history(1_000_000)),
        make_completion_request(prompt="a b " * 1000),
        make_completion_request(prompt=["a", "a b " * 250_000]),
        make_completion_request(prompt=[5] * 1025),
    ]:
        response = real_server.fetch_response(path, {**body, "stream": stream})
        assert_rejected(response, 400, "1024")
        assert response.json["error"]["code"] == "context_length_exceeded"


def test_15_mb_of_tool_arguments_are_rejected_before_parsing(scripted_server):
    request = make_chat_request(messages=make_tool_call_history(15_000_000))
    assert_rejected(scripted_server.fetch_response(*request), 413, "9.4 MB")
