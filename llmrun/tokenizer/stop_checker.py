"""Truncation of streamed text at the first stop string."""

from collections.abc import Iterable


class StopChecker:
    """Matches the stop string that is completed first, independently of chunk boundaries."""

    def __init__(self, stop_strings: Iterable[str]) -> None:
        self._stop_strings = [stop for stop in stop_strings if stop]
        self._buffer = ""  # a possible prefix of a stop string
        self.matched_string: str | None = None

    def push(self, text: str) -> str:
        """Return the text that is now known to precede any stop string."""
        if self.matched_string:
            return ""
        text = self._buffer + text
        matches = [
            (start + len(stop), start)
            for stop in self._stop_strings
            if (start := text.find(stop)) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.matched_string, self._buffer = text[start:end], ""
            return text[:start]
        end = min(
            (_find_partial_match(text, stop) for stop in self._stop_strings), default=len(text)
        )
        self._buffer = text[end:]
        return text[:end]

    def flush(self) -> str:
        """Return the buffered text, which did not become a stop string."""
        text, self._buffer = self._buffer, ""
        return text


def _find_partial_match(text: str, stop: str) -> int:
    """Return the offset of the longest suffix of `text` that is a proper prefix of `stop`."""
    offset = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while offset >= 0 and not stop.startswith(text[offset:]):
        offset = text.find(stop[0], offset + 1)
    return len(text) if offset < 0 else offset
