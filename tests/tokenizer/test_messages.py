import pytest

from llmrun.core.errors import Error
from llmrun.tokenizer.messages import normalize_messages, split_reasoning


def normalize_assistant(**fields):
    return normalize_messages([{"role": "assistant", **fields}])[0]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one message"),
        ("hi", "must be a list"),
        (["hi"], r"messages\[0\] must be an object"),
        ([{"content": "hi"}], r"messages\[0\].role"),
        ([{"role": "im_end", "content": "hi"}], "im_end"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": 1}], "a string or a list of text parts"),
        ([{"role": "user", "content": [{"type": "text"}]}], "a string or a list of text parts"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio"),
        ([{"role": "user", "content": [{"type": "file"}]}], "file"),
        ([{"role": "user", "content": "hi", "name": 1}], "name must be a string"),
        ([{"role": "user", "content": "", "tool_calls": [{"name": "f"}]}], "must be assistant"),
        ([{"role": "assistant", "audio": {"id": "a"}}], "audio is not supported"),
        ([{"role": "assistant", "reasoning_content": []}], "reasoning_content must be a string"),
        ([{"role": "assistant", "tool_calls": {}}], "tool_calls must be a list"),
        ([{"role": "assistant", "tool_calls": [{}]}], r"tool_calls\[0\] must be an object"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "id": 1}]}], "id must be a string"),
        ([{"role": "assistant", "function_call": "f"}], "function_call must be an object"),
    ],
)
def test_invalid_messages_are_rejected_with_the_cause(messages, cause):
    with pytest.raises(Error, match=cause):
        normalize_messages(messages)


def test_null_fields_are_removed():
    message = normalize_assistant(content=None, tool_calls=None, audio=None, refusal=None)
    assert message == {"role": "assistant", "content": ""}


def test_parts_and_refusals_become_content():
    parts = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
    assert normalize_assistant(content=parts, refusal="c")["content"] == "ab\n\nc"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [('{"a": 1}', {"a": 1}), ({"a": 1}, {"a": 1}), ("", {}), ("{", "{"), ("[1]", "[1]"), (0, "0")],
)
def test_only_json_objects_are_parsed_as_arguments(arguments, expected):
    message = normalize_assistant(tool_calls=[{"name": "f", "arguments": arguments}])
    function = {"name": "f", "arguments": expected}
    assert message["tool_calls"] == [{"type": "function", "function": function}]


def test_legacy_and_custom_calls_become_function_calls():
    custom_call = {"id": "a", "type": "custom", "custom": {"name": "shell", "input": "ls"}}
    message = normalize_assistant(tool_calls=[custom_call], function_call={"name": "f"})
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "shell", "arguments": {"input": "ls"}},
        {"name": "f", "arguments": {}},
    ]
    assert normalize_messages([{"role": "function", "name": "f", "content": None}]) == [
        {"role": "tool", "name": "f", "content": ""}
    ]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_available_under_every_name(key):
    message = normalize_assistant(**{key: "a"})
    assert message["reasoning_content"] == message["reasoning"] == message["thinking"] == "a"


@pytest.mark.parametrize(
    ("role", "content", "expected_block"),
    [
        ("assistant", " <think>a</think>b</think>", " <think>a</think>"),
        ("assistant", "a</think>b", "a</think>"),
        ("assistant", "Write <think>a</think>", ""),
        ("assistant", "<think>a", ""),
        ("user", "<think>a</think>b", ""),
    ],
)
def test_only_a_leading_assistant_block_is_reasoning(role, content, expected_block):
    block, remainder = split_reasoning({"role": role, "content": content})
    assert (block, block + remainder) == (expected_block, content)
