import unicodedata

from llmrun.core.terminal import strip_control_characters


def test_only_control_characters_are_stripped():
    characters = list(map(chr, range(0x3000)))
    expected = [c for c in characters if c in "\n\t" or unicodedata.category(c) != "Cc"]
    assert strip_control_characters("".join(characters)) == "".join(expected)
