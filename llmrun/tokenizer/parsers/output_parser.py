"""Incremental splitting of a chat reply into reasoning, content and tool calls."""

import secrets
import string
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from llmrun.tokenizer.parsers.chat_format import ChatFormat
from llmrun.tokenizer.parsers.text_reader import ParseError, Parser, TextReader
from llmrun.tokenizer.parsers.tool_call_format import ToolCallFormat, split_json_object


class ToolCall(NamedTuple):
    id: str  # nine letters and digits, the only form that Mistral's templates accept
    name: str
    arguments: str  # a JSON object, as the model wrote it


class SegmentType(Enum):
    CONTENT = auto()
    REASONING = auto()
    REASONING_MARKUP = auto()  # markers, and the whitespace around them
    CALL_MARKUP = auto()


class Segment(NamedTuple):
    type: SegmentType
    text: str
    tool_call: ToolCall | None = None


class OutputParser:
    """Splits text into segments that concatenate to the text, in time linear in its length.

    Text that is not a well-formed call to one of `tool_names` is content. With `is_constrained`,
    only the markup that the grammar allows is recognized.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        tool_names: Collection[str] = (),
        *,
        is_constrained: bool = False,
    ) -> None:
        self._chat_format, self._tool_names = chat_format, tool_names
        self._accepts_reasoning = (
            chat_format.may_start_reasoning if is_constrained else not chat_format.is_continuation
        )
        call_formats = chat_format.accepted_call_formats
        if is_constrained:
            call_formats = (chat_format.prompt_call_format,)
        self._call_formats: Sequence[ToolCallFormat] = call_formats if tool_names else ()
        self._reader = TextReader()
        self._segments: list[Segment] = []
        self._call_count = 0
        self.is_finished = False  # if so, all remaining text is content
        self._parser = self._parse_reply()

    def push(self, text: str, *, is_final: bool = False) -> list[Segment]:
        """Return the segments that `text` completes."""
        self._reader.unread.extend(text)
        self._reader.is_closed = is_final
        next(self._parser, None)
        if self.is_finished and self._reader.unread:
            self._reader.advance(len(self._reader.unread))
            self._emit(SegmentType.CONTENT)
        segments, self._segments = self._segments, []
        return segments

    def _parse_reply(self) -> Parser[None]:
        reader, chat_format = self._reader, self._chat_format
        has_reasoning = chat_format.starts_in_reasoning
        if has_reasoning or self._accepts_reasoning:
            yield from reader.skip_whitespace()
            if (yield from reader.accept(chat_format.reasoning.start_marker)):
                has_reasoning = True
                yield from reader.skip_whitespace()
                self._emit(SegmentType.REASONING_MARKUP)
            elif chat_format.is_continuation or not has_reasoning:
                reader.rewind()
            else:
                self._emit(SegmentType.REASONING_MARKUP)
        if has_reasoning:
            yield from self._parse_reasoning()
        if self._call_formats:
            yield from self._parse_content_and_calls()
        self.is_finished = True

    def _parse_reasoning(self) -> Parser[None]:
        reader = self._reader
        while (yield from reader.peek()):
            yield from reader.skip_whitespace()
            if (yield from reader.accept(self._chat_format.reasoning.end_marker)):
                yield from reader.skip_whitespace()
                self._emit(SegmentType.REASONING_MARKUP)
                return
            reader.advance(min(1, len(reader.unread)))
            self._emit(SegmentType.REASONING)

    def _parse_content_and_calls(self) -> Parser[None]:
        reader, chat_format = self._reader, self._chat_format
        follows_content = chat_format.is_continuation and not chat_format.starts_in_reasoning
        while (yield from reader.peek()):
            for call_format in self._call_formats:
                yield from reader.skip_whitespace()
                if follows_content and not call_format.start_marker:
                    continue
                is_next = yield from reader.starts_with(call_format.start_marker)
                if is_next and (yield from self._parse_calls(call_format)):
                    follows_content = False
                    break
            else:
                yield from reader.skip_whitespace()
                reader.advance(min(1, len(reader.unread)))
                self._emit(SegmentType.CONTENT)
                follows_content = True

    def _parse_calls(self, call_format: ToolCallFormat) -> Parser[bool]:
        """Return whether at least one call was parsed. If not, the reader is rewound."""
        reader, previous_count = self._reader, self._call_count
        reader.advance(len(call_format.start_marker))
        try:
            yield from call_format.parse_calls(reader, self._add_call)
            yield from reader.skip_whitespace()
            self._emit(SegmentType.CALL_MARKUP)
        except ParseError:
            reader.rewind()
        return self._call_count > previous_count

    def _add_call(self, name: str, arguments: str) -> None:
        if name not in self._tool_names:
            raise ParseError
        split_json_object(arguments)
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._call_count += 1
        self._emit(SegmentType.CALL_MARKUP, ToolCall(call_id, name, arguments))

    def _emit(self, segment_type: SegmentType, tool_call: ToolCall | None = None) -> None:
        if text := self._reader.commit():
            self._segments.append(Segment(segment_type, text, tool_call))
