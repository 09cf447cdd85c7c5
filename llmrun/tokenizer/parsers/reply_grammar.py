"""The grammar of a whole chat reply: optional reasoning, then content or tool calls."""

from collections.abc import Mapping
from typing import Any

from llmrun.core.errors import GrammarError
from llmrun.tokenizer.json_schema import build_json_rule, build_lenient_json_rule
from llmrun.tokenizer.parsers.chat_format import ChatFormat
from llmrun.tokenizer.parsers.tool_call_format import quote_literal
from llmrun.tokenizer.tool_choice import ToolChoice

MAX_FORCED_CALLS = 8

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def build_reply_grammar(
    chat_format: ChatFormat, tool_choice: ToolChoice, content_rule: str | None
) -> str:
    """Return a Lark grammar. `content_rule` is a Lark expression, or None for free text."""
    start, end = map(quote_literal, chat_format.reasoning)
    reasoning = ""
    if chat_format.starts_in_reasoning:
        reasoning = "reasoning NEWLINES?"
    elif chat_format.may_start_reasoning:
        reasoning = f"({start} reasoning NEWLINES?)?"
    rules = [
        f"start: {reasoning} answer",
        "ANY: /(?s:.*)/",
        f"reasoning[lazy]: ANY {end}",
        r"NEWLINES: /\n{1,2}/",
    ]
    answers = []
    marker = chat_format.prompt_call_format.start_marker
    if tool_choice.functions:
        rules += _build_call_rules(chat_format, tool_choice)
        answers.append(f"{quote_literal(marker)} calls" if marker else "calls")
    if not tool_choice.is_required:
        answers.append("content")
        if content_rule is None:
            rules += _build_free_text_rules(chat_format)
        else:
            rules.append(f"content: {content_rule}")
    return "\n".join([*rules, f"answer: {' | '.join(answers)}"])


def _build_free_text_rules(chat_format: ChatFormat) -> list[str]:
    """The lexer does not backtrack, so the text must not match where reasoning or a call does."""
    text = rf"(/ ?\S/ ANY) & ~(/ ?/ {quote_literal(chat_format.reasoning.start_marker)} ANY)"
    marker = chat_format.prompt_call_format.start_marker
    if not marker:
        return [rf"TEXT: {text} & ~(/ ?\{{/ ANY)", "content: TEXT"]
    return [
        f"TEXT: {text} & ~(ANY {quote_literal(marker)} ANY)",
        f"text_and_marker[lazy]: TEXT {quote_literal(marker)}",
        "content: TEXT | text_and_marker calls",
    ]


def _build_call_rules(chat_format: ChatFormat, tool_choice: ToolChoice) -> list[str]:
    call_format = chat_format.prompt_call_format
    # A model that was not trained on tools does not end its turn after a call. It continues with
    # a newline, after which a grammar that allows another call would force one.
    allows_many = tool_choice.is_parallel and chat_format.has_native_tools
    rules = [f"calls: {call_format.build_calls_rule(MAX_FORCED_CALLS if allows_many else 1)}"]
    calls = []
    for index, (name, function) in enumerate(tool_choice.functions.items()):
        calls.append(call_format.build_call_rule(name, f"arguments_{index}"))
        rules.append(f"arguments_{index}: {_build_arguments_rule(function)}")
    return [*rules, f"call: {' | '.join(calls)}"]


def _build_arguments_rule(function: Mapping[str, Any]) -> str:
    subject = f"the parameters of tool {function['name']!r}"
    parameters = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise GrammarError(f"{subject} must be a JSON schema of type object")
    schema = {**parameters, "type": "object"}
    if function.get("strict"):
        return build_json_rule(schema, subject)
    return build_lenient_json_rule(schema, subject)
