"""Rewrites of roles and turn order."""

from dataclasses import replace
from itertools import takewhile

from llmrun.tokenizer.messages import (
    SYSTEM_ROLES,
    Chat,
    Message,
    join_paragraphs,
    set_reasoning,
)
from llmrun.tokenizer.rewrites.base import rewrite_each_message, rewrite_history
from llmrun.tokenizer.rewrites.reasoning import extract_message_reasoning

EMPTY_CONTENT_PLACEHOLDER = "..."


@rewrite_each_message
def convert_developer_to_system(message: Message) -> Message:
    return {**message, "role": "system"} if message["role"] == "developer" else message


def _convert_to_user(message: Message) -> Message:
    return {**message, "role": "user"} if message["role"] in SYSTEM_ROLES else message


def count_leading_system_messages(messages: list[Message]) -> int:
    return len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)))


convert_system_to_user = rewrite_each_message(_convert_to_user)


@rewrite_history
def convert_later_system_to_user(messages: list[Message]) -> list[Message]:
    """Their position is kept, and with it the cached prefix of the prompt."""
    count = count_leading_system_messages(messages)
    return [*messages[:count], *map(_convert_to_user, messages[count:])]


@rewrite_history
def merge_leading_system_messages(messages: list[Message]) -> list[Message]:
    count = count_leading_system_messages(messages)
    return [_merge_messages(messages[:count]), *messages[count:]] if count else messages


@rewrite_history
def merge_consecutive_turns(messages: list[Message]) -> list[Message]:
    groups: list[list[Message]] = []
    for message in messages:
        previous = groups[-1][-1] if groups else {}
        is_repeated = previous.get("role") == message["role"] in ("user", "assistant")
        if is_repeated and "tool_calls" not in previous:
            groups[-1].append(message)
        else:
            groups.append([message])
    return list(map(_merge_messages, groups))


def _merge_messages(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    messages = list(map(extract_message_reasoning, messages))
    merged = {key: value for message in messages for key, value in message.items()}
    merged["content"] = join_paragraphs(*(message["content"] for message in messages))
    reasoning = join_paragraphs(*(message.get("reasoning_content", "") for message in messages))
    return set_reasoning(merged, reasoning or None)


@rewrite_history
def insert_empty_turns(messages: list[Message]) -> list[Message]:
    """Start with a user turn, and make the roles on either side of calls and results alternate."""
    completed: list[Message] = []
    is_user_unanswered = False
    for message in messages:
        role, has_calls = message["role"], "tool_calls" in message
        # Adjacent messages of one role are left to `merge_consecutive_turns`.
        is_repeated = bool(completed) and completed[-1]["role"] == role and not has_calls
        if role == "user" and is_user_unanswered and not is_repeated:
            completed.append({"role": "assistant", "content": ""})
        elif role == "assistant" and not is_user_unanswered and not is_repeated:
            completed.append({"role": "user", "content": ""})
        if role in ("user", "assistant"):
            is_user_unanswered = role == "user" or has_calls
        completed.append(message)
    if count_leading_system_messages(messages) == len(messages):
        completed.append({"role": "user", "content": ""})
    return completed


def fill_empty_turns(chat: Chat) -> Chat:
    messages = [
        message
        if message["content"].strip() or "tool_calls" in message
        else {**message, "content": EMPTY_CONTENT_PLACEHOLDER}
        for message in chat.messages
    ]
    if chat.continue_final_message:
        messages[-1] = chat.messages[-1]
    return replace(chat, messages=messages)
