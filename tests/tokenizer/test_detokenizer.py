import random

import pytest

from llmrun.tokenizer.detokenizer import IncrementalDetokenizer
from tests.scripted import ScriptedModel


@pytest.fixture(params=["bpe", "sentencepiece"])
def tokenizer(request):
    return ScriptedModel(kind=request.param).tokenizer


def decode_incrementally(tokenizer, prompt_ids, output_ids):
    detokenizer = IncrementalDetokenizer(tokenizer, prompt_ids)
    return [*map(detokenizer.push, output_ids), detokenizer.flush()]


def test_chunks_concatenate_to_the_decoded_text(tokenizer):
    rng = random.Random(0)
    for _ in range(2000):
        prompt_ids = tokenizer.encode(rng.choice(["", " ", "the", "a 🦙"]))
        output_ids = rng.choices(range(tokenizer.size + 5), k=rng.randrange(10))  # invalid UTF-8
        text = "".join(decode_incrementally(tokenizer, prompt_ids, output_ids))
        assert tokenizer.decode(prompt_ids) + text == tokenizer.decode(prompt_ids + output_ids)


def test_a_character_is_returned_with_its_last_byte(tokenizer):
    ids = tokenizer.encode("a🦙")
    assert decode_incrementally(tokenizer, ids[:-4], ids[-4:]) == ["", "", "", "🦙", ""]
    assert decode_incrementally(tokenizer, ids[:-4], ids[-4:-1]) == ["", "", "", "\ufffd"]
    assert decode_incrementally(tokenizer, ids[:-1], ids[-1:]) == ["🦙", ""]


def test_the_dummy_prefix_is_removed_only_at_the_start_of_a_text():
    tokenizer = ScriptedModel(kind="sentencepiece").tokenizer
    word_ids = tokenizer.encode("cat", bos=False)
    assert "".join(decode_incrementally(tokenizer, tokenizer.encode("the"), word_ids)) == " cat"
    assert "".join(decode_incrementally(tokenizer, tokenizer.encode(""), word_ids)) == "cat"
    assert "".join(decode_incrementally(tokenizer, (), word_ids)) == "cat"
