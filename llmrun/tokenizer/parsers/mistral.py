"""Mistral's three forms, which differ in the grammar only: the parser accepts all of them."""

from llmrun.tokenizer.parsers.text_reader import Parser, TextReader
from llmrun.tokenizer.parsers.tool_call_format import (
    MAX_NAME_LENGTH,
    CallSink,
    ToolCallFormat,
    build_json_call_prefix,
    parse_json_call,
    quote_literal,
    repeat_rule,
)

_START, _CALL_ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_RULE = "/[a-zA-Z0-9]{9}/"


class MistralFormat(ToolCallFormat):
    """`[TOOL_CALLS]name[ARGS]{...}`, repeated for each call."""

    start_marker = _START
    markers = (_START, _CALL_ID, _ARGUMENTS)

    def matches_template(self, source: str) -> bool:
        return _START in source and _ARGUMENTS in source

    def parse_calls(self, reader: TextReader, add_call: CallSink) -> Parser[None]:
        yield from reader.skip_whitespace()
        if (yield from reader.accept("[")):
            while True:
                yield from parse_json_call(reader, add_call)
                yield from reader.skip_whitespace()
                if not (yield from reader.accept(",")):
                    yield from reader.accept("]")
                    return
        name = yield from reader.read_until("[", max_length=MAX_NAME_LENGTH)
        if (yield from reader.accept(_CALL_ID)):
            yield from reader.read_until("[", max_length=MAX_NAME_LENGTH)
        yield from reader.expect(_ARGUMENTS)
        add_call(name.strip(), (yield from reader.read_json_object()))

    def build_call_rule(self, name: str, arguments_rule: str) -> str:
        return f"{quote_literal(name + _ARGUMENTS)} {arguments_rule}"

    def build_calls_rule(self, max_call_count: int) -> str:
        return repeat_rule("call", quote_literal(_START), max_call_count)


class MistralCallIdFormat(MistralFormat):
    """`[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}`, repeated for each call."""

    def matches_template(self, source: str) -> bool:
        return _START in source and _CALL_ID in source

    def build_call_rule(self, name: str, arguments_rule: str) -> str:
        prefix = quote_literal(name + _CALL_ID)
        return f"{prefix} {_ID_RULE} {quote_literal(_ARGUMENTS)} {arguments_rule}"


class MistralArrayFormat(MistralFormat):
    """`[TOOL_CALLS][{"name": ..., "arguments": {...}, "id": ...}, ...]`; the id is optional."""

    def matches_template(self, source: str) -> bool:
        return _START in source

    def build_call_rule(self, name: str, arguments_rule: str) -> str:
        call_id = rf'(", \"id\": \"" {_ID_RULE} "\"")?'
        return f'{build_json_call_prefix(name, "arguments")} {arguments_rule} {call_id} "}}"'

    def build_calls_rule(self, max_call_count: int) -> str:
        calls = repeat_rule("call", quote_literal(", "), max_call_count)
        return f'" "? "[" {calls} "]"'  # SentencePiece versions write the space
