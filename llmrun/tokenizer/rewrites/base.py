"""The `Rewrite` type, and decorators that apply a function to a part of a chat."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llmrun.tokenizer.messages import (
    Chat,
    Message,
    Tool,
    get_function,
)

Rewrite = Callable[[Chat], Chat]


def rewrite_history(function: Callable[[list[Message]], list[Message]]) -> Rewrite:
    return lambda chat: replace(chat, messages=function(chat.messages))


def rewrite_each_message(function: Callable[[Message], Message]) -> Rewrite:
    return lambda chat: replace(chat, messages=list(map(function, chat.messages)))


def rewrite_each_tool(function: Callable[[dict[str, Any]], dict[str, Any]]) -> Rewrite:
    def rewrite_tool(tool: Tool) -> Tool:
        fields = {key: value for key, value in get_function(tool).items() if value is not None}
        return {"type": "function", "function": function(fields)}

    return lambda chat: replace(chat, tools=list(map(rewrite_tool, chat.tools)))
