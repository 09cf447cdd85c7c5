"""Rewrites of reasoning blocks and fields."""

from llmrun.tokenizer.messages import (
    THINK_END,
    THINK_START,
    Message,
    join_paragraphs,
    set_reasoning,
    split_reasoning,
    strip_think_tags,
)
from llmrun.tokenizer.rewrites.base import rewrite_each_message


def extract_message_reasoning(message: Message) -> Message:
    """Move a leading reasoning block from the content to the reasoning fields."""
    block, remainder = split_reasoning(message)
    if not block:
        return message
    reasoning = join_paragraphs(message.get("reasoning_content", ""), strip_think_tags(block))
    return {**set_reasoning(message, reasoning), "content": remainder.lstrip("\n")}


extract_reasoning = rewrite_each_message(extract_message_reasoning)


@rewrite_each_message
def inline_reasoning(message: Message) -> Message:
    if not message.get("reasoning_content"):
        return message
    message = extract_message_reasoning(message)
    block = f"{THINK_START}\n{escape_think_end(message['reasoning_content'])}\n{THINK_END}"
    return {**set_reasoning(message, None), "content": f"{block}\n\n{message['content']}"}


def escape_think_end(text: str) -> str:
    return text.replace(THINK_END, r"<\/think>")  # also a valid escape in a JSON string


@rewrite_each_message
def escape_think_tags(message: Message) -> Message:
    """Templates delete everything before the last `</think>`, even if the tag is only quoted."""
    if message["role"] != "assistant":
        return message
    block, remainder = split_reasoning(message)
    return {**message, "content": block + escape_think_end(remainder)}


@rewrite_each_message
def fill_missing_reasoning(message: Message) -> Message:
    is_missing = message["role"] == "assistant" and "reasoning_content" not in message
    return set_reasoning(message, "") if is_missing else message
