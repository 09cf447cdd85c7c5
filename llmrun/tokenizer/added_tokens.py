"""Matching added tokens in text, with the semantics of `tokenizers`."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

from llmrun.core.vocabulary import AddedToken

# Rust's `\w`, which `single_word` uses: these categories, the zero-width joiners and the enclosed
# letters. Python's `\w` omits marks and includes characters such as "²".
_WORD_CATEGORIES = ("L", "M", "Nd", "Nl", "Pc")
_OTHER_WORD_CHARACTERS = re.compile(
    "[\u200c\u200d\u24b6-\u24e9\U0001f130-\U0001f149\U0001f150-\U0001f169\U0001f170-\U0001f189]"
)


class AddedTokenMatcher:
    """Finds leftmost-longest matches.

    A regex of all token texts is slow to compile and run for vocabularies with thousands of added
    tokens, so a regex finds their first two characters and a dict lookup completes the match.
    """

    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self._tokens = {token.text: token for token in tokens}
        lengths = defaultdict(set)
        for text in self._tokens:
            lengths[text[0]].add(len(text))
        self._lengths = {start: sorted(sizes, reverse=True) for start, sizes in lengths.items()}
        prefixes = {re.escape(text[:2]) for text in self._tokens}
        self._prefix_pattern = re.compile("|".join(prefixes) or "(?!)")

    def match_at(self, text: str, start: int) -> AddedToken | None:
        """Return the longest token that starts at index `start`."""
        for length in self._lengths.get(text[start : start + 1], ()):
            if token := self._tokens.get(text[start : start + length]):
                return token
        return None

    def split_text(self, text: str, *, match_control: bool = True) -> Iterator[str | AddedToken]:
        """Yield text, token, text, ..., text. The text segments may be empty."""
        segment_start = position = 0
        while match := self._prefix_pattern.search(text, position):
            start = match.start()
            token = self.match_at(text, start)
            position = start + (len(token.text) if token else 1)
            if token is None or (token.control and not match_control):
                continue
            if token.single_word and (
                _is_word_character(text, start - 1) or _is_word_character(text, position)
            ):
                continue
            yield text[segment_start:start]
            yield token
            segment_start = position
        yield text[segment_start:]


def _is_word_character(text: str, index: int) -> bool:
    return 0 <= index < len(text) and (
        unicodedata.category(text[index]).startswith(_WORD_CATEGORIES)
        or _OTHER_WORD_CHARACTERS.match(text, index) is not None
    )
