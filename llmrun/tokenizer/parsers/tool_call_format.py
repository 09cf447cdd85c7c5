"""The interface of a tool-call format, and the JSON handling that formats share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn

from llmrun.tokenizer.parsers.text_reader import ParseError, Parser, TextReader

MAX_NAME_LENGTH = 256

# Receives a tool name and its JSON arguments, and commits the reader. Raises ParseError if the
# tool was not offered or the arguments are not a JSON object.
type CallSink = Callable[[str, str], None]

_KEY_SEPARATOR = re.compile(r"\s*:\s*")


class ToolCallFormat(ABC):
    """How a model family writes tool calls. `chat_format.py` lists the implementations."""

    start_marker: str  # if empty, a call is recognized only where no content precedes it
    markers: tuple[str, ...] = ()  # all markup that a vocabulary may hold as control tokens

    @abstractmethod
    def matches_template(self, source: str) -> bool:
        """Whether the chat template renders calls in this format."""

    @abstractmethod
    def parse_calls(self, reader: TextReader, add_call: CallSink) -> Parser[None]:
        """Parse what follows `start_marker`.

        On ParseError, the text after the last added call becomes content.
        """

    @abstractmethod
    def build_call_rule(self, name: str, arguments_rule: str) -> str:
        """Return the Lark expression for one call to the tool `name`."""

    @abstractmethod
    def build_calls_rule(self, max_call_count: int) -> str:
        """Return the Lark expression for what follows `start_marker`, using the rule `call`."""


def quote_literal(text: str) -> str:
    """Return `text` as a JSON string, which is also a Lark literal."""
    return json.dumps(text, ensure_ascii=False)


def repeat_rule(item: str, separator: str, max_count: int) -> str:
    """Return the Lark expression for 1 to `max_count` items."""
    return item if max_count == 1 else f"{item} ({separator} {item}){{0,{max_count - 1}}}"


def build_json_call_prefix(name: str, arguments_key: str) -> str:
    """Return the Lark expression for `{"name": NAME, "KEY": `.

    It has one literal for each JSON token. The lexer does not backtrack, so a single long literal
    would capture all JSON content that starts with `{"`.
    """
    return " ".join(
        map(
            quote_literal,
            ["{", '"name"', ": ", quote_literal(name), ", ", quote_literal(arguments_key), ": "],
        )
    )


def parse_json_call(reader: TextReader, add_call: CallSink) -> Parser[None]:
    """Parse `{"name": ..., "arguments": ...}`, where "parameters" may replace "arguments"."""
    members = split_json_object((yield from reader.read_json_object()))
    default = "{}" if len(members) == 1 else "null"  # other data may have a "name" member too
    name = json.loads(members.get("name", "null"))
    arguments = members.get("arguments", members.get("parameters", default))
    if not isinstance(name, str):
        raise ParseError
    add_call(name, json.loads(arguments) if arguments.startswith('"') else arguments)


def split_json_object(text: str) -> dict[str, str]:
    """Return the source text of each member's value, so that no number is rounded."""
    decoder = json.JSONDecoder(parse_constant=_reject_constant)
    members: dict[str, str] = {}
    try:
        text.encode()  # decoding an escape can produce a lone surrogate
        if not isinstance(decoder.decode(text), dict):
            raise ParseError
        end = 0
        while (key_start := text.find('"', end)) >= 0:
            key, end = decoder.raw_decode(text, key_start)
            separator = _KEY_SEPARATOR.match(text, end)
            assert separator
            end = decoder.raw_decode(text, separator.end())[1]
            members[key] = text[separator.end() : end]
    except (ValueError, RecursionError) as error:
        raise ParseError from error
    return members


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
