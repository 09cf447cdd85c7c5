"""Parsing primitives for text that arrives in chunks.

A parser is a generator that yields whenever it needs more text, so its result does not depend on
the chunk boundaries.
"""

from collections import deque
from collections.abc import Generator

type Parser[T] = Generator[None, None, T]

# Outside strings, JSON consists of these characters only.
_JSON_SYNTAX = frozenset("{}[],: \t\r\n0123456789+-.eE" + "true" + "false" + "null")


class ParseError(Exception):
    """The text does not have the expected syntax."""


class TextReader:
    """A queue of unread characters. Reads can be undone back to the last `commit`."""

    def __init__(self) -> None:
        self.unread: deque[str] = deque()
        self.is_closed = False  # no more text will arrive
        self._uncommitted: list[str] = []

    def commit(self) -> str:
        """Return the text read since the last commit."""
        text = "".join(self._uncommitted)
        self._uncommitted.clear()
        return text

    def rewind(self) -> None:
        self.unread.extendleft(reversed(self.commit()))

    def advance(self, count: int = 1) -> str:
        """Read `count` characters that have already arrived."""
        text = "".join([self.unread.popleft() for _ in range(count)])
        self._uncommitted.append(text)
        return text

    def peek(self, offset: int = 0) -> Parser[str]:
        """Return the unread character at `offset`, or "" past the end of the text."""
        while len(self.unread) <= offset:
            if self.is_closed:
                return ""
            yield
        return self.unread[offset]

    def starts_with(self, literal: str) -> Parser[bool]:
        for offset, character in enumerate(literal):
            if (yield from self.peek(offset)) != character:
                return False
        return True

    def accept(self, literal: str) -> Parser[bool]:
        """Read `literal` if it comes next."""
        is_next = yield from self.starts_with(literal)
        if is_next:
            self.advance(len(literal))
        return is_next

    def accept_closing_marker(self, marker: str) -> Parser[None]:
        """Read whitespace, then `marker` if it comes next, even if the text ends inside it."""
        yield from self.skip_whitespace()
        is_complete = yield from self.accept(marker)
        is_last = self.is_closed and len(self.unread) < len(marker)
        if not is_complete and is_last and marker.startswith("".join(self.unread)):
            self.advance(len(self.unread))

    def expect(self, literal: str) -> Parser[None]:
        """Read whitespace, then `literal`."""
        yield from self.skip_whitespace()
        if not (yield from self.accept(literal)):
            raise ParseError

    def skip_whitespace(self) -> Parser[None]:
        while (yield from self.peek()).isspace():
            self.advance()

    def read_until(self, delimiter: str, *, max_length: int) -> Parser[str]:
        """Read the text before `delimiter`."""
        text = ""
        while len(text) <= max_length and (yield from self.peek()):
            if (yield from self.starts_with(delimiter)):
                return text
            text += self.advance()
        raise ParseError

    def read_json_object(self) -> Parser[str]:
        """Read whitespace, then text up to the matching brace. The caller validates the JSON.

        Failing at the first character that cannot be JSON keeps backtracking linear: of two scans
        that start at different call markers and overlap, exactly one is inside a string.
        """
        yield from self.expect("{")
        characters, depth = ["{"], 1
        is_in_string = is_escaped = False
        while depth:
            if not (character := (yield from self.peek())):
                raise ParseError
            if is_in_string:
                is_in_string = is_escaped or character != '"'
                is_escaped = not is_escaped and character == "\\"
            elif character == '"':
                is_in_string = True
            elif character in _JSON_SYNTAX:
                depth += (character == "{") - (character == "}")
            else:
                raise ParseError
            characters.append(self.advance())
        return "".join(characters)
