"""Validation of OpenAI-style messages and tools, and conversion to the form templates expect."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llmrun.core.errors import Error

# Some templates build a control token from the role, so it cannot be arbitrary text.
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "ipython")
# Clients and templates use these names for an assistant message's reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK_START, THINK_END = "<think>", "</think>"
_STRING_FIELDS = ("name", "tool_call_id", "refusal", *REASONING_FIELDS)

Message = dict[str, Any]
Tool = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """The input of a chat template."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False


def normalize_messages(messages: object) -> list[Message]:
    """Return validated copies with string content, parsed arguments and no legacy fields."""
    if not isinstance(messages, list | tuple) or not messages:
        raise Error("messages must be a list of at least one message")
    return [_normalize_message(item, f"messages[{index}]") for index, item in enumerate(messages)]


def validate_tools(tools: object) -> list[Tool]:
    if not isinstance(tools, list | tuple):
        raise Error("tools must be a list")
    for index, tool in enumerate(tools):
        get_function(tool, f"tools[{index}]")
    return list(tools)


def get_function(entry: object, location: str = "a tool") -> Mapping[str, Any]:
    """Return the function object of a tool or a call, whether nested under "function" or not."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Error(f"{location} must be an object with a function name")
    return function


def split_reasoning(message: Message) -> tuple[str, str]:
    """Split the content into a leading reasoning block, with its tags, and the remainder.

    The opening tag is optional, because many templates write it into the prompt.
    """
    content: str = message["content"]
    head, end_tag, remainder = content.partition(THINK_END)
    is_leading = THINK_START not in head or head.lstrip().startswith(THINK_START)
    if message["role"] == "assistant" and end_tag and is_leading:
        return head + end_tag, remainder
    return "", content


def strip_think_tags(block: str) -> str:
    return block.strip().removeprefix(THINK_START).removesuffix(THINK_END).strip("\n")


def set_reasoning(message: Message, reasoning: str | None) -> Message:
    """Return a copy with `reasoning` in all of REASONING_FIELDS, or without those fields."""
    copy = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if reasoning is not None:
        copy.update(dict.fromkeys(REASONING_FIELDS, reasoning))
    return copy


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def dump_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"messages, tools and template variables must be JSON data: {error}") from error


def _normalize_message(original: object, location: str) -> Message:
    if not isinstance(original, Mapping):
        raise Error(f"{location} must be an object with a role and content")
    role = original.get("role")
    if role not in ROLES and role != "function":  # the legacy name of "tool"
        raise Error(f"{location}.role must be one of {', '.join(ROLES)}, got {role!r:.40}")
    # Templates test whether a key is present, not whether its value is null.
    message = {key: value for key, value in original.items() if value is not None}
    for key in _STRING_FIELDS:
        if not isinstance(message.get(key, ""), str):
            raise Error(f"{location}.{key} must be a string, got {type(message[key]).__name__}")
    if "audio" in message:
        raise Error(f"{location}.audio is not supported; send the transcript as content")
    if "content" not in message and role not in ("assistant", "function"):
        raise Error(f"{location} has no content")

    content = _join_parts(message.get("content", ""), location)
    message["content"] = join_paragraphs(content, message.pop("refusal", ""))
    if role == "function":
        message["role"] = "tool"
    if calls := _pop_calls(message, location):
        if role != "assistant":
            raise Error(f"{location} has tool calls, so its role must be assistant, got {role!r}")
        message["tool_calls"] = calls
    if reasonings := [message[key] for key in REASONING_FIELDS if key in message]:
        return set_reasoning(message, join_paragraphs(*dict.fromkeys(reasonings)))
    return message


def _join_parts(content: object, location: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list | tuple) else [None]:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(part_type)} if part_type not in ("text", "refusal"):
                raise Error(
                    f"{location}.content has a part of type {part_type!r:.40}, "
                    "but only text parts are supported"
                )
            case _:
                raise Error(f"{location}.content must be a string or a list of text parts")
    return "".join(texts)


def _pop_calls(message: Message, location: str) -> list[dict[str, Any]]:
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise Error(f"{location}.tool_calls must be a list")
    normalized = [
        _normalize_call(call, f"{location}.tool_calls[{index}]") for index, call in enumerate(calls)
    ]
    if "function_call" in message:
        call = {"function": message.pop("function_call")}
        normalized.append(_normalize_call(call, f"{location}.function_call"))
    return normalized


def _normalize_call(call: Any, location: str) -> dict[str, Any]:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            call = {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
    function = dict(get_function(call, location))
    function["arguments"] = _parse_arguments(function.get("arguments"))
    if not isinstance(call.get("id"), str | None):
        raise Error(f"{location}.id must be a string, got {type(call['id']).__name__}")
    # A flat call's name and arguments move under "function".
    excluded_keys = () if "function" in call else ("name", "arguments")
    fields = {
        key: value for key, value in call.items() if value is not None and key not in excluded_keys
    }
    return {"type": "function", **fields, "function": function}


def _parse_arguments(arguments: object) -> Mapping[str, Any] | str:
    """Return a JSON object as a mapping, and anything else as its text."""
    if arguments is None or arguments == "":
        return {}
    if isinstance(arguments, Mapping):
        return arguments
    if not isinstance(arguments, str):
        return dump_json(arguments)
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments
