"""Draft tokens from the sequence itself."""

_NGRAM_SIZE = 2  # tokens by which earlier occurrences are indexed
_MAX_MATCH_LENGTH = 12  # a match of this length is always used
_MAX_CANDIDATES = 16
_DRAFTS_PER_TILE = 5  # these share each weight load with the row that is computed anyway


class NgramIndex:
    """Proposes the tokens that followed the longest earlier match of the sequence's end."""

    def __init__(self) -> None:
        self._ngram_ends: dict[tuple[int, ...], list[int]] = {}
        self._indexed_count = _NGRAM_SIZE
        self._min_match_length = 3  # rises when drafts are rejected
        self._was_fully_accepted = False

    def propose_tokens(self, token_ids: list[int], max_count: int) -> list[int]:
        for end in range(self._indexed_count, len(token_ids)):
            self._ngram_ends.setdefault(tuple(token_ids[end - _NGRAM_SIZE : end]), []).append(end)
        self._indexed_count = max(self._indexed_count, len(token_ids))
        ends = self._ngram_ends.get(tuple(token_ids[-_NGRAM_SIZE:]))
        if not ends:
            return []
        length, end = max((_measure_match(token_ids, end), end) for end in ends[-_MAX_CANDIDATES:])
        if length < self._min_match_length:
            return []
        if not (self._was_fully_accepted and length == _MAX_MATCH_LENGTH):
            max_count = min(max_count, _DRAFTS_PER_TILE, length)
        period = len(token_ids) - end  # a draft that reaches the sequence's end repeats itself
        return [token_ids[end + index % period] for index in range(max_count)]

    def record_acceptance(self, draft_count: int, accepted_count: int) -> None:
        self._was_fully_accepted = accepted_count == draft_count
        length = self._min_match_length + (-accepted_count if accepted_count else 1)
        self._min_match_length = max(_NGRAM_SIZE, min(_MAX_MATCH_LENGTH, length))


def _measure_match(token_ids: list[int], end: int) -> int:
    length, max_length = _NGRAM_SIZE, min(_MAX_MATCH_LENGTH, end)
    while length < max_length and token_ids[end - length - 1] == token_ids[-length - 1]:
        length += 1
    return length
