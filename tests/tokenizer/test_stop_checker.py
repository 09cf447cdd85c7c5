import random

from llmrun.tokenizer.stop_checker import StopChecker


def truncate_naively(text, stop_strings):
    """Return the text before the first completed stop string, and that string."""
    for end in range(len(text) + 1):
        if matches := [stop for stop in stop_strings if text[:end].endswith(stop)]:
            longest = max(matches, key=len)
            return text[: end - len(longest)], longest
    return text, None


def test_the_match_does_not_depend_on_chunk_boundaries():
    rng = random.Random(0)

    def generate_strings(max_count, min_length):
        lengths = [rng.randint(min_length, 5) for _ in range(rng.randint(0, max_count))]
        return ["".join(rng.choices("abc", k=length)) for length in lengths]

    for _ in range(3000):
        chunks, stop_strings = generate_strings(6, 0), generate_strings(3, 1)
        checker = StopChecker(stop_strings)
        actual = "".join(map(checker.push, chunks)) + checker.flush()
        assert (actual, checker.matched_string) == truncate_naively("".join(chunks), stop_strings)


def test_only_a_possible_prefix_is_buffered_and_it_is_returned_once():
    checker = StopChecker(["END", ""])
    assert [checker.push(text) for text in ("an E", "N", "T E")] == ["an ", "", "ENT "]
    assert [checker.flush(), checker.flush(), checker.matched_string] == ["E", "", None]
