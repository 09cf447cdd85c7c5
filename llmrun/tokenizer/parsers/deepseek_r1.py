"""DeepSeek-R1 and its distills: one section of calls, each a name and a fenced JSON block."""

from llmrun.tokenizer.parsers.text_reader import Parser, TextReader
from llmrun.tokenizer.parsers.tool_call_format import (
    MAX_NAME_LENGTH,
    CallSink,
    ToolCallFormat,
    quote_literal,
    repeat_rule,
)

_START, _END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_START, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"
_CALL_HEADER = f"{_CALL_START}function{_SEPARATOR}"


class DeepSeekR1Format(ToolCallFormat):
    start_marker = _START
    markers = (_START, _END, _CALL_START, _CALL_END, _SEPARATOR)

    def matches_template(self, source: str) -> bool:
        return _START in source and "```json" in source

    def parse_calls(self, reader: TextReader, add_call: CallSink) -> Parser[None]:
        while True:
            yield from reader.expect(_CALL_HEADER)
            name = yield from reader.read_until("\n", max_length=MAX_NAME_LENGTH)
            yield from reader.expect("```json")
            add_call(name, (yield from reader.read_json_object()))
            yield from reader.accept_closing_marker("```")
            yield from reader.accept_closing_marker(_CALL_END)
            yield from reader.skip_whitespace()
            if not (yield from reader.starts_with(_CALL_START)):
                yield from reader.accept_closing_marker(_END)
                return

    def build_call_rule(self, name: str, arguments_rule: str) -> str:
        prefix, suffix = f"{_CALL_HEADER}{name}\n```json\n", f"\n```{_CALL_END}"
        return f"{quote_literal(prefix)} {arguments_rule} {quote_literal(suffix)}"

    def build_calls_rule(self, max_call_count: int) -> str:
        calls = repeat_rule("call", quote_literal("\n"), max_call_count)
        return f"{calls} {quote_literal(_END)}"
