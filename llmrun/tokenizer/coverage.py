"""Checking that a rendered prompt contains all the text of a chat."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from llmrun.tokenizer.messages import (
    THINK_END,
    THINK_START,
    Chat,
    Message,
    get_function,
    set_reasoning,
    split_reasoning,
    strip_think_tags,
)
from llmrun.tokenizer.rewrites.calls import find_redundant_names, map_arguments

# Shorter texts occur in a prompt by coincidence, for example in a date or a call id.
MIN_DISTINCTIVE_LENGTH = 8
_WORD = re.compile(r"[^\W_]+")
_PARAMETERS = {
    "type": "object",
    "properties": {"value": {"type": "string", "description": "PROBEparameter"}},
    "required": ["value"],
}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "PROBEname", "description": "PROBEtool", "parameters": _PARAMETERS},
}


@dataclass(frozen=True)
class ChatField:
    """A part of a chat, such as one message's content or one call."""

    location: str
    texts: list[str]  # all must be in the prompt; finding a distinctive one identifies the field
    shared_texts: tuple[str, ...] = ()  # must be in the prompt, but other fields have them too
    is_optional: bool = False


def list_fields(chat: Chat, *, is_reasoning_optional: bool) -> list[ChatField]:
    fields = []
    redundant_indices = find_redundant_names(chat.messages)
    for index, message in enumerate(chat.messages):
        location = f"messages[{index}]"
        block, content = split_reasoning(message)
        for key, text, is_optional in (
            ("content", content, False),
            ("content", strip_think_tags(block), is_reasoning_optional),
            ("reasoning_content", message.get("reasoning_content", ""), is_reasoning_optional),
            ("name", "" if index in redundant_indices else message.get("name", ""), False),
        ):
            if text := text.strip():
                fields.append(ChatField(f"{location}.{key}", [text], is_optional=is_optional))
        for call_index, call in enumerate(message.get("tool_calls", ())):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            texts = [text.strip() for text in _iterate_strings(arguments)]
            fields.append(ChatField(f"{location}.tool_calls[{call_index}]", texts, (name,)))
    for index, function in enumerate(map(get_function, chat.tools)):
        texts = [function["name"], *_iterate_schema_texts(function)]
        fields.append(ChatField(f"tools[{index}]", [text.strip() for text in texts]))
    return fields


def _iterate_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)


def _iterate_schema_texts(schema: object) -> Iterator[str]:
    """Yield the descriptions, property names and string enum values at any depth."""
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from _iterate_schema_texts(item)
    elif isinstance(schema, Mapping):
        for key, value in schema.items():
            if key in ("description", "enum"):
                yield from _iterate_strings(value)
            elif key == "properties" and isinstance(value, Mapping):
                yield from map(str, value)
                yield from _iterate_schema_texts(list(value.values()))
            elif key not in ("default", "examples"):
                yield from _iterate_schema_texts(value)


def find_omitted_field(fields: list[ChatField], prompt: str, source: str) -> ChatField | None:
    """Return the first required field with a text that is not in `prompt`, even escaped."""
    source_words: set[str] | None = None
    checked_texts = set()
    for field in fields:
        for text in () if field.is_optional else (*field.texts, *field.shared_texts):
            if text not in checked_texts and text not in prompt:
                source_words = source_words or set(_WORD.findall(source))
                if not _contains_words(prompt, text, source_words):
                    return field
            checked_texts.add(text)
    return None


def _contains_words(prompt: str, text: str, source_words: set[str]) -> bool:
    """Whether the words of `text` occur in order; templates escape quotes and change whitespace.

    Words of the template's source are skipped, as it may consume directives such as /no_think.
    """
    words = [word for word in _WORD.findall(text) if word not in source_words]
    return _contains_in_order(prompt, words) or _contains_in_order(
        prompt, [json.dumps(word)[1:-1] for word in words]
    )


def _contains_in_order(prompt: str, words: list[str]) -> bool:
    offset = 0
    for word in words:
        if (offset := prompt.find(word, offset)) < 0:
            return False
        offset += len(word)
    return True


def are_fields_identified(fields: list[ChatField], prompt: str, other_text: str) -> bool:
    """Whether each required field has a text in `prompt` that cannot have another origin.

    `other_text` is the rest of the template's input. Matches are removed from the prompt, longest
    first, so that no occurrence counts for two fields.
    """
    counts = Counter(text for field in fields for text in (*field.texts, *field.shared_texts))
    distinctive_texts = set()
    for text in sorted(counts, key=len, reverse=True):
        if len(text) < MIN_DISTINCTIVE_LENGTH:
            break
        for spelling in (text, json.dumps(text, ensure_ascii=False)[1:-1]):
            *leading_parts, remainder = prompt.split(spelling, counts[text])
            if leading_parts:
                prompt = "\0".join([*leading_parts, remainder])
                if len(leading_parts) == counts[text] and text not in other_text:
                    distinctive_texts.add(text)
                break
    return all(field.is_optional or distinctive_texts.intersection(field.texts) for field in fields)


def build_probe(chat: Chat) -> Chat:
    """Return a chat of the same structure, in which each text is a short, unique marker."""
    markers = (f"PROBE{number}x" for number in count())
    call_numbers: dict[str, int] = {}

    def replace_text(text: str) -> str:
        return next(markers) if text.strip() else ""

    def replace_id(call_id: str) -> str:
        return str(call_numbers.setdefault(call_id, len(call_numbers))).zfill(len(call_id))

    def replace_arguments(arguments: Any) -> Any:
        return next(markers) if isinstance(arguments, str) else {"value": next(markers)}

    def replace_message(message: Message, is_name_redundant: bool) -> Message:
        block, content = split_reasoning(message)
        block = block and f"{THINK_START}{next(markers)}{THINK_END}"
        probe: Message = map_arguments(message, replace_arguments) | {
            "content": block + replace_text(content)
        }
        if "reasoning_content" in probe:
            probe = set_reasoning(probe, replace_text(probe["reasoning_content"]))
        if "name" in probe and not is_name_redundant:
            probe["name"] = replace_text(probe["name"])
        if "tool_call_id" in probe:
            probe["tool_call_id"] = replace_id(probe["tool_call_id"])
        for call in probe.get("tool_calls", ()):
            if "id" in call:
                call["id"] = replace_id(call["id"])
        return probe

    redundant_indices = find_redundant_names(chat.messages)
    messages = [
        replace_message(message, index in redundant_indices)
        for index, message in enumerate(chat.messages)
    ]
    return replace(chat, messages=messages, tools=[PROBE_TOOL] if chat.tools else [])
