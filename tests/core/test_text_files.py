import io
import random

import pytest

from llmrun.core.errors import Error
from llmrun.core.text_files import decode_text, iterate_text_lines

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def decode_lines(data, source, max_length=1000):
    return "".join(iterate_text_lines(io.BufferedReader(io.BytesIO(data)), source, max_length))


@pytest.fixture(params=[decode_text, decode_lines])
def decode(request):
    return request.param


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_unicode_encodings_decode_with_any_bom_and_line_ending(decode, encoding):
    for text in ("a", "Hi\n", "é\n\n日本語 😀\u2028上\n", '{"a": 1}\n'):
        for bom in ("", "\ufeff"):
            for newline in ("\n", "\r\n", "\r"):
                data = (bom + text.replace("\n", newline)).encode(encoding)
                assert decode(data, "f") == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_boms_of_concatenated_files_are_removed(decode, encoding):
    data = b"".join(f"\ufeff{text}".encode(encoding) for text in ("一\r\n", "", "b\r\n"))
    assert decode(data, "f") == "一\nb\n"


def test_u_feff_inside_a_line_is_preserved(decode):
    assert decode('\ufeff{"\ufeff": 1}'.encode(), "f") == '{"\ufeff": 1}'


def test_valid_utf8_is_never_misread(decode):
    rng = random.Random(0)
    alphabet = "ab+-~{}\x1b\x01\x7f \néÿ\u0a00日本😀\ufffe"
    for length in list(range(12)) * 100:
        text = "".join(rng.choices(alphabet, k=length))
        assert decode(text.encode(), "f") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café au lait".encode("cp1252"), "is not UTF-8 text"),
        ("abc".encode("utf-16")[:-1], "is not UTF-16 text"),
        (b"a\n" + "b\n".encode("utf-16"), "is not UTF-8 text"),
        ("Привет, мир\r\n".encode("utf-16-le"), "contains NUL bytes"),
        ("一二三\r\n".encode("utf-16-le"), "contains NUL bytes"),
        (b"GGUF\x03\0\0\0", "contains NUL bytes"),
    ],
)
def test_ambiguous_input_is_rejected_with_cause_and_remedy(decode, data, cause):
    with pytest.raises(Error, match=f"^notes.txt {cause}.*save it as UTF-8"):
        decode(data, "notes.txt")


def test_line_length_is_bounded():
    with pytest.raises(Error, match="more than 4 characters"):
        decode_lines(b"abc\nabcdef\n", "stdin", max_length=4)
