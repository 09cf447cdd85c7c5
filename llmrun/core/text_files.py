"""Decoding of text files: prompts, schemas, batches, chat templates and a model's JSON files.

`json.detect_encoding` selects UTF-8, UTF-16 or UTF-32 from the byte-order mark (BOM) or, without
one, from the NUL bytes of the first character. Unlike statistical detectors, it cannot misclassify
UTF-8 text and adds nothing to start-up time.
"""

import io
import re
from collections.abc import Iterator
from json import detect_encoding

from llmrun.core.errors import Error

_BOM = "\ufeff"
_BYTE_SWAPPED_NEWLINE = "\u0a00"  # an unassigned code point
_REMEDY = "save it as UTF-8, or as UTF-16 with a byte-order mark"


def decode_text(data: bytes, source: str) -> str:
    """Decode a file's contents, with "\\n" line endings and no BOM at the start of any line.

    U+FEFF inside a line is preserved: vocabularies contain it. `source` names the file in errors.
    """
    encoding = detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _make_decode_error(source, encoding, f"at byte {error.start}") from None
    return _normalize_text(text, encoding, source)


def iterate_text_lines(stream: io.BufferedReader, source: str, max_length: int) -> Iterator[str]:
    """Decode `stream` as `decode_text` does, yielding each line as soon as it is complete."""
    encoding = detect_encoding(stream.peek(4))
    reader = io.TextIOWrapper(stream, encoding)
    try:
        while line := reader.readline(max_length + 1):
            if len(line) > max_length:
                raise Error(f"{source} has a line of more than {max_length} characters")
            yield _normalize_text(line, encoding, source)
    except UnicodeDecodeError as error:
        raise _make_decode_error(source, encoding, error.reason) from None
    finally:
        reader.detach()  # The caller owns `stream`.


def _normalize_text(text: str, encoding: str, source: str) -> str:
    if "\0" in text or (not encoding.startswith("utf-8") and _BYTE_SWAPPED_NEWLINE in text):
        raise Error(
            f"{source} contains NUL bytes, so it is binary data or UTF-16 whose byte order is "
            f"unknown; {_REMEDY}"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(f"\n{_BOM}+", "\n", text.lstrip(_BOM))  # Concatenated files repeat the BOM.


def _make_decode_error(source: str, encoding: str, detail: str) -> Error:
    name = encoding.removesuffix("-sig").upper()
    return Error(f"{source} is not {name} text ({detail}) and its encoding is unknown; {_REMEDY}")
