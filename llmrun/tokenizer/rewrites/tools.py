"""Rewrites of tool definitions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmrun.tokenizer.messages import (
    Chat,
    dump_json,
    get_function,
)
from llmrun.tokenizer.rewrites.base import rewrite_each_tool
from llmrun.tokenizer.rewrites.turns import count_leading_system_messages


def describe_tools_in_prompt(chat: Chat) -> Chat:
    """Replace the tools by llmrun's own tool prompt, at the start of the first user turn.

    The prompt has no example call and no "name" key, because small models copy their values.
    """
    definitions = "\n\n".join(_describe_function(get_function(tool)) for tool in chat.tools)
    tool_prompt = (
        f"You can call these functions:\n\n{definitions}\n\n"
        "To call one, write a JSON object with its name and arguments between <tool_call> and "
        "</tool_call>. Fill in the arguments from the user input."
    )
    messages = list(chat.messages)
    index = count_leading_system_messages(messages)
    if index < len(messages) and messages[index]["role"] == "user":
        content = f"{tool_prompt}\n\nUser input:\n{messages[index]['content']}"
        messages[index] = {**messages[index], "content": content}
    else:
        messages.insert(index, {"role": "user", "content": tool_prompt})
    return replace(chat, messages=messages, tools=[])


def _describe_function(function: Mapping[str, Any]) -> str:
    description = f": {function['description']}" if function.get("description") else ""
    schema = dump_json(function.get("parameters") or {"type": "object", "properties": {}})
    return f"{function['name']}{description}\nArguments schema: {schema}"


def _append_schema(function: dict[str, Any]) -> dict[str, Any]:
    if not function.get("parameters"):
        return function
    schema_text = f"Parameters: {dump_json(function['parameters'])}"
    return {**function, "description": f"{function.get('description', '')} {schema_text}".strip()}


def _remove_schema(function: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in function.items() if key != "parameters"}


def _fill_optional_fields(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters", {})
    if isinstance(parameters, dict):
        parameters = {"type": "object", "properties": {}, "required": [], **parameters}
    return {**function, "description": function.get("description", ""), "parameters": parameters}


append_schemas_to_descriptions = rewrite_each_tool(_append_schema)
remove_schemas = rewrite_each_tool(_remove_schema)
fill_optional_tool_fields = rewrite_each_tool(_fill_optional_fields)
