"""Rewrites of tool calls, their results and participant names."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from llmrun.tokenizer.messages import (
    RESULT_ROLES,
    Message,
    dump_json,
    split_reasoning,
)
from llmrun.tokenizer.rewrites.base import rewrite_each_message, rewrite_history
from llmrun.tokenizer.rewrites.reasoning import escape_think_end

CALL_ID_LENGTH = 9  # Mistral's templates accept no other length


def match_results_to_calls(messages: list[Message]) -> dict[int, tuple[int, int]]:
    """Map each result's index to its call's (message index, call index), if it has one.

    A result answers a call in the assistant message before it: by id, else by name, else in order.
    """
    matches: dict[int, tuple[int, int]] = {}
    pending_calls: dict[int, Any] = {}
    caller_index = 0
    for index, message in enumerate(messages):
        if message["role"] not in RESULT_ROLES:
            caller_index, pending_calls = index, dict(enumerate(message.get("tool_calls", ())))
            continue
        call_id, name = message.get("tool_call_id"), message.get("name")
        for call_index, call in pending_calls.items():
            if call_id is not None and "id" in call:
                is_match = call["id"] == call_id
            else:
                is_match = name in (None, call["function"]["name"])
            if is_match:
                matches[index] = caller_index, call_index
                del pending_calls[call_index]
                break
    return matches


@rewrite_history
def sort_results(messages: list[Message]) -> list[Message]:
    """Put the results of parallel calls in call order."""
    matches = match_results_to_calls(messages)
    sorted_messages = list(messages)
    for index, source_index in zip(matches, sorted(matches, key=matches.__getitem__)):
        sorted_messages[index] = messages[source_index]
    return sorted_messages


def _format_result(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


@rewrite_history
def convert_unmatched_results(messages: list[Message]) -> list[Message]:
    """Turn results without a call, as in a truncated history, into user messages."""
    matches = match_results_to_calls(messages)
    converted: list[Message] = []
    deferred: list[Message] = []  # they must not separate a call from its result
    for index, message in enumerate(messages):
        if index in matches:
            converted.append(message)
        elif message["role"] in RESULT_ROLES:
            header = f"Result of {message.get('name', 'a tool call')}:"
            deferred.append({"role": "user", "content": f"{header}\n{_format_result(message)}"})
        else:
            converted += [*deferred, message]
            deferred = []
    return converted + deferred


@rewrite_history
def convert_calls_to_text(messages: list[Message]) -> list[Message]:
    """Write calls and results as assistant and user content, in the `<tool_call>` format."""
    converted: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] in RESULT_ROLES):
        if is_result:
            converted.append({"role": "user", "content": "\n".join(map(_format_result, group))})
            continue
        for message in map(dict, group):
            lines = [message["content"]]
            for call in message.pop("tool_calls", ()):
                body = {key: call["function"][key] for key in ("name", "arguments")}
                lines.append(f"<tool_call>\n{escape_think_end(dump_json(body))}\n</tool_call>")
            converted.append({**message, "content": "\n".join(filter(None, lines))})
    return converted


@rewrite_history
def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each call its own message, followed by its result."""
    matches = match_results_to_calls(messages)
    results = {call_key: messages[index] for index, call_key in matches.items()}
    split: list[Message] = []
    for index, message in enumerate(messages):
        if "tool_calls" not in message and index not in matches:
            split.append(message)
        for call_index, call in enumerate(message.get("tool_calls", ())):
            fields = {"role": "assistant", "content": ""} if call_index else message
            split.append({**fields, "tool_calls": [call]})
            if (index, call_index) in results:
                split.append(results[index, call_index])
    return split


@rewrite_history
def split_content_from_calls(messages: list[Message]) -> list[Message]:
    split: list[Message] = []
    for message in map(dict, messages):
        split.append(message)
        if message["content"] and "tool_calls" in message:
            calls = message.pop("tool_calls")
            split.append({"role": "assistant", "content": "", "tool_calls": calls})
    return split


@rewrite_history
def renumber_calls(messages: list[Message]) -> list[Message]:
    """Give each call a unique id of CALL_ID_LENGTH, and its result that id and the call's name."""
    matches = match_results_to_calls(messages)
    renumbered: list[Message] = []
    call_count = 0
    for index, message in enumerate(messages):
        if index in matches:
            caller_index, call_index = matches[index]
            call = renumbered[caller_index]["tool_calls"][call_index]
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        elif "tool_calls" in message:
            calls = [
                {**call, "id": f"call{number:0{CALL_ID_LENGTH - len('call')}d}"}
                for number, call in enumerate(message["tool_calls"], call_count)
            ]
            call_count += len(calls)
            message = {**message, "tool_calls": calls}
        renumbered.append(message)
    return renumbered


def map_arguments(message: Message, function: Callable[[Any], Any]) -> Message:
    """Return `message` with `function` applied to the arguments of each call."""
    if "tool_calls" not in message:
        return message
    calls = [
        call
        | {"function": call["function"] | {"arguments": function(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


@rewrite_each_message
def wrap_unparsed_arguments(message: Message) -> Message:
    return map_arguments(
        message, lambda value: {"arguments": value} if isinstance(value, str) else value
    )


@rewrite_each_message
def serialize_arguments(message: Message) -> Message:
    return map_arguments(
        message, lambda value: value if isinstance(value, str) else dump_json(value)
    )


@rewrite_history
def inline_names(messages: list[Message]) -> list[Message]:
    """Prefix content with the participant's name. A result is identified by its call instead."""
    redundant_indices = find_redundant_names(messages)
    inlined = []
    for index, message in enumerate(map(dict, messages)):
        if message.get("name") and index not in redundant_indices:
            reasoning, remainder = split_reasoning(message)
            message["content"] = f"{reasoning}{message.pop('name')}: {remainder}"
        inlined.append(message)
    return inlined


def find_redundant_names(messages: list[Message]) -> set[int]:
    """Return the indices of the results whose `name` repeats the name in their call."""
    return {
        index
        for index, (caller_index, call_index) in match_results_to_calls(messages).items()
        if messages[index].get("name")
        == messages[caller_index]["tool_calls"][call_index]["function"]["name"]
    }
