import random

import pytest

from llmrun.evaluation import chunked_encoding
from llmrun.evaluation.chunked_encoding import encode_in_chunks
from llmrun.loader.vocabularies import read_vocabulary_directory, read_vocabulary_file
from llmrun.tokenizer.tokenizer import Tokenizer

CHINESE = "".join(random.Random(0).choices("的一是不了人我在有他这中大来上国个到说们", k=20_000))
TEXTS = {
    "chinese": CHINESE,
    "thai": "ภาษาไทยไม่มีช่องว่างระหว่างคำ" * 700,
    "letter": "b" + "a" * 20_000,
    "spaces": "b" + " " * 40_000 + "c",
    "digits": "x" + "1234567" * 3_000,
    "mixed": "".join(random.Random(0).choices(["the", " ", "\n", "é", "🦙", "12", "=="], k=9_000)),
}


@pytest.fixture(scope="module", params=["sentencepiece", "byte-level"])
def tokenizer(request):
    if request.param == "byte-level":
        return Tokenizer(read_vocabulary_directory(request.getfixturevalue("smollm")))
    return Tokenizer(
        read_vocabulary_file(request.getfixturevalue("samples") / "llama2-tokenizer.model")
    )


@pytest.fixture
def input_lengths(tokenizer, monkeypatch):
    """The length of each text passed to `tokenizer.encode`, which determines peak memory."""
    lengths, encode = [], tokenizer.encode

    def record_length(text, **kwargs):
        lengths.append(len(text))
        return encode(text, **kwargs)

    monkeypatch.setattr(tokenizer, "encode", record_length)
    return lengths


@pytest.mark.parametrize("name", [*TEXTS, "wikitext"])
def test_chunks_are_bounded_and_match_whole_text(
    request, tokenizer, input_lengths, monkeypatch, name
):
    if name == "wikitext":
        path = request.getfixturevalue("samples") / "wiki.test.txt"
        text = path.read_text(encoding="utf-8")[:30_000]
    else:
        text = TEXTS[name]
    monkeypatch.setattr(chunked_encoding, "CHUNK_LENGTH", 2_003)
    monkeypatch.setattr(chunked_encoding, "OVERLAP_TOKEN_COUNT", 32)
    actual = encode_in_chunks(tokenizer, text, None).tolist()
    assert max(input_lengths) < 3 * 2_003
    assert actual == tokenizer.encode(text)
    assert encode_in_chunks(tokenizer, text, 500).tolist() == actual[:500]


def test_max_tokens_encodes_one_chunk_of_20_mb_without_spaces(tokenizer, input_lengths):
    text = CHINESE * 350
    assert len(encode_in_chunks(tokenizer, text, 1024)) == 1024
    assert input_lengths == [chunked_encoding.CHUNK_LENGTH]
