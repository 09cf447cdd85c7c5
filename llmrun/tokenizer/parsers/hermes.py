"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from llmrun.tokenizer.parsers.text_reader import Parser, TextReader
from llmrun.tokenizer.parsers.tool_call_format import (
    CallSink,
    ToolCallFormat,
    build_json_call_prefix,
    parse_json_call,
    repeat_rule,
)

_START, _END = "<tool_call>", "</tool_call>"


class HermesFormat(ToolCallFormat):
    start_marker = _START
    markers = (_START, _END)

    def matches_template(self, source: str) -> bool:
        return _START in source

    def parse_calls(self, reader: TextReader, add_call: CallSink) -> Parser[None]:
        yield from parse_json_call(reader, add_call)
        yield from reader.accept_closing_marker(_END)

    def build_call_rule(self, name: str, arguments_rule: str) -> str:
        prefix = build_json_call_prefix(name, "arguments")
        return rf'"\n" {prefix} {arguments_rule} "}}" "\n{_END}"'

    def build_calls_rule(self, max_call_count: int) -> str:
        return repeat_rule("call", rf'"\n{_START}"', max_call_count)
