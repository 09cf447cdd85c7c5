import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers

from llmrun.core.errors import Error
from llmrun.loader.vocabularies import read_vocabulary_directory, read_vocabulary_file
from llmrun.tokenizer.tokenizer import Tokenizer

FRAGMENTS = [*" \n\t\0é🦙中<|", "  ", "\r\n", "the", " cat", "12", "'s"]
FRAGMENTS += ["<|im_end|>", "<think>", "<s>", "<0x41>", "\ufffd"]


def generate_random_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(12))) for _ in range(count)]


@pytest.mark.parametrize("name", ["tok512.bin", "llama2-tokenizer.bin", "llama2-tokenizer.model"])
def test_ids_match_llama2c(samples, sample_outputs, name):
    tokenizer = Tokenizer(read_vocabulary_file(samples / name))
    for case in sample_outputs["tokenize"][name.replace(".model", ".bin")]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["text"]
    assert tokenizer.end_ids == {1, 2}


def test_smollm2_ids_match_library(smollm):
    tokenizer = Tokenizer(read_vocabulary_directory(smollm))
    reference = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    for special in (True, False):
        reference.encode_special_tokens = not special
        for text in [*generate_random_texts(500), Path(__file__).read_text(encoding="utf-8")]:
            assert tokenizer.encode(text, special=special) == reference.encode(text).ids
    for token in range(tokenizer.size):
        assert tokenizer.decode([token]) == reference.decode([token])


def test_smollm2_splits_digits_before_whitespace(smollm):
    """These are the training ids. transformers 5 drops the Digits step and returns five."""
    assert Tokenizer(read_vocabulary_directory(smollm)).encode("x =  1") == [104, 446, 256, 33]


def test_decode_inverts_encode(tokenizer):
    for text in generate_random_texts(500):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_control_tokens_are_matched_only_with_special(tokenizer):
    (end_id,) = tokenizer.end_ids
    assert end_id not in tokenizer.encode("a<|im_end|>b")
    assert tokenizer.encode("a<|im_end|>b", special=True).count(end_id) == 1
    assert tokenizer.get_token_bytes(end_id) == b""


def test_user_defined_tokens_are_matched_and_decoded(tokenizer):
    think = tokenizer.vocabulary.tokens.index("<think>")
    assert think in tokenizer.encode("a<think>b")
    assert tokenizer.decode([think]) == "<think>"


def test_bos_is_added_at_most_once(sentencepiece_tokenizer, bpe_tokenizer):
    assert sentencepiece_tokenizer.encode("") == [1]
    assert sentencepiece_tokenizer.encode("a", bos=False) == sentencepiece_tokenizer.encode("a")[1:]
    assert sentencepiece_tokenizer.encode("<s>a", special=True) == sentencepiece_tokenizer.encode(
        "a"
    )
    assert bpe_tokenizer.encode("") == []


def test_out_of_range_ids(tokenizer):
    assert tokenizer.decode([tokenizer.size, *tokenizer.encode("a"), tokenizer.size + 99]) == "a"
    with pytest.raises(Error, match="-1"):
        tokenizer.decode([-1])


def test_lone_surrogate_is_rejected(tokenizer):
    with pytest.raises(Error, match="DC80"):
        tokenizer.encode("a\udc80")


@pytest.mark.parametrize("character", "t <")
def test_long_repetition_round_trips(tokenizer, character):
    text = character * 200_000
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_encode_releases_gil(bpe_tokenizer):
    """Without forced thread switches, this thread resumes only if the worker releases the GIL."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(bpe_tokenizer.encode, "the cat " * 50_000).done()
    finally:
        sys.setswitchinterval(interval)


def test_concurrent_encoding_matches_serial(tokenizer):
    def encode_all_modes(text):
        chat = tokenizer.encode_chat([{"role": "user", "content": text}])
        return tokenizer.encode(text), tokenizer.encode(text, special=True), chat

    texts = generate_random_texts(200)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode_all_modes, texts)) == list(map(encode_all_modes, texts))


def test_library_panic_is_converted_to_error(tmp_path):
    document = json.loads(tokenizers.ByteLevelBPETokenizer({"a": 0}, []).to_str())
    document["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    with pytest.raises(Error, match="is invalid"):
        Tokenizer(read_vocabulary_directory(tmp_path)).encode("a")


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_encoding_starts_no_thread_pool(smollm):
    """A pool that fails to start under a memory limit makes every later call fail."""
    script = """
import os, sys
from pathlib import Path
from llmrun.loader.vocabularies import read_vocabulary_directory
from llmrun.tokenizer.tokenizer import Tokenizer
Tokenizer(read_vocabulary_directory(Path(sys.argv[1]))).encode("hello")
assert len(os.listdir("/proc/self/task")) < 32
"""
    environment = os.environ | {"RAYON_NUM_THREADS": "32", "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("TOKENIZERS_PARALLELISM", None)
    subprocess.run([sys.executable, "-c", script, smollm], check=True, env=environment)
