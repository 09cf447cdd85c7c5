"""Llama 3: a bare `{"name": ..., "parameters": {...}}`, with semicolons between calls."""

from llmrun.tokenizer.parsers.text_reader import Parser, TextReader
from llmrun.tokenizer.parsers.tool_call_format import (
    CallSink,
    ToolCallFormat,
    build_json_call_prefix,
    parse_json_call,
)


class Llama3Format(ToolCallFormat):
    start_marker = ""

    def matches_template(self, source: str) -> bool:
        return "ipython" in source

    def parse_calls(self, reader: TextReader, add_call: CallSink) -> Parser[None]:
        yield from parse_json_call(reader, add_call)
        yield from reader.accept_closing_marker(";")

    def build_call_rule(self, name: str, arguments_rule: str) -> str:
        return f'{build_json_call_prefix(name, "parameters")} {arguments_rule} "}}"'

    def build_calls_rule(self, max_call_count: int) -> str:
        return "call"  # Llama 3 is trained on one call per turn
