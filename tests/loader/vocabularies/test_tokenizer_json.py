"""tokenizer.json, compared with `tokenizers`."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from llmrun.core.errors import Error
from llmrun.loader.vocabularies import read_vocabulary_directory, read_vocabulary_file
from llmrun.tokenizer.tokenizer import Tokenizer
from tests.loader.vocabularies.builders import (
    build_byte_level_tokenizer,
    build_metaspace_tokenizer,
    generate_random_texts,
    save_and_load,
    write_json_files,
)

ADDED_TEXTS = ["<|end|>", "<tag>", "<tag>x", "dog", "Hat", "|end", "n o"]
FRAGMENTS = [*ADDED_TEXTS, "the", "cat", "hat", "DOG", "</s>", "<", "12", "_", "²", "é", "e\u0301"]
FRAGMENTS += [" ", " ", "\n", "\u3000", "\x1c"]
PIPELINES = ["legacy", "always", "first", "never", "bytes", "nfc", "lowercase", "ignore_merges"]


def build_tokenizer(pipeline):
    if pipeline in ("legacy", "always", "first", "never"):
        return build_metaspace_tokenizer(pipeline)
    tokenizer = build_byte_level_tokenizer()
    tokenizer.model.ignore_merges = pipeline == "ignore_merges"
    if pipeline == "nfc":
        tokenizer.normalizer = normalizers.NFC()
    if pipeline == "lowercase":
        tokenizer.normalizer = normalizers.Lowercase()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


def assert_matches_library(directory, reference, texts):
    tokenizer = Tokenizer(save_and_load(directory, reference))
    reference = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    added_tokens = reference.get_added_tokens_decoder()
    control_ids = {token_id for token_id, token in added_tokens.items() if token.special}
    for special in (True, False):
        reference.encode_special_tokens = not special
        for text in texts:
            expected = reference.encode(text).ids
            assert tokenizer.encode(text, special=special) == expected, text
            # The library fails to skip a special token whose text the normalizer changes.
            text_ids = [token_id for token_id in expected if token_id not in control_ids]
            assert tokenizer.decode(expected) == reference.decode(text_ids), text


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_added_tokens_with_random_flags_match_library(tmp_path, pipeline):
    flags = ("normalized", "single_word", "lstrip", "rstrip", "special")
    for seed in range(12):
        rng, reference = random.Random(seed), build_tokenizer(pipeline)
        reference.add_tokens(
            [
                tokenizers.AddedToken(text, **{flag: rng.random() < 0.4 for flag in flags})
                for text in ADDED_TEXTS
            ]
        )
        assert_matches_library(tmp_path, reference, generate_random_texts(FRAGMENTS, 60, seed))


def test_added_token_in_byte_level_alphabet_decodes_to_its_bytes(tmp_path):
    reference = build_byte_level_tokenizer()
    reference.add_tokens(["ĠĠ"])
    assert_matches_library(tmp_path, reference, ["a   b"])


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_plain_text_never_encodes_to_control_token(tmp_path, ignore_merges):
    reference = build_metaspace_tokenizer("never")  # it has a merge that produces "<s>"
    reference.model.ignore_merges = ignore_merges
    tokenizer = Tokenizer(save_and_load(tmp_path, reference))
    assert tokenizer.decode(tokenizer.encode("<s>")) == "<s>"


def build_template(single):
    return processors.TemplateProcessing(single, special_tokens=[("<s>", 1), ("</s>", 2)])


@pytest.mark.parametrize(
    ("component", "value"),
    [
        ("post_processor", build_template("$A")),
        ("post_processor", build_template("<s> $A </s>")),
        ("post_processor", build_template("</s> <s> $A")),
        ("post_processor", processors.BertProcessing(("</s>", 2), ("<s>", 1))),
        ("post_processor", processors.RobertaProcessing(("</s>", 2), ("<s>", 1))),
        ("post_processor", processors.Sequence([processors.ByteLevel(), build_template("<s> $A")])),
        ("decoder", decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])),
        ("normalizer", normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])),
        ("pre_tokenizer", pre_tokenizers.Metaspace("▁", "never", split=True)),
    ],
)
def test_pipeline_components_match_library(tmp_path, component, value):
    reference = build_metaspace_tokenizer()
    setattr(reference, component, value)
    texts = generate_random_texts(["the", "cat", " ", "é", "²", "\n"], 40)
    assert_matches_library(tmp_path, reference, texts)


@pytest.mark.parametrize("byte_fallback", [False, True])
@pytest.mark.parametrize("fuse_unk", [False, True])
def test_unknown_characters_match_library(tmp_path, byte_fallback, fuse_unk):
    reference = build_metaspace_tokenizer()
    reference.model.byte_fallback, reference.model.fuse_unk = byte_fallback, fuse_unk
    assert_matches_library(tmp_path, reference, ["the zzé cat"])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", "2.0", "version = '2.0'"),
        ("piece_normalizer", {"type": "Lowercase"}, "piece_normalizer"),
        ("model.type", "Unigram", "model.type = 'Unigram'"),
        ("model.dropout", 0.1, "model.dropout = 0.1"),
        ("model.continuing_subword_prefix", "##", "model.continuing_subword_prefix"),
        ("model.end_of_word_suffix", "</w>", "model.end_of_word_suffix"),
        ("pre_tokenizer.replacement", "_", "pre_tokenizer.replacement = '_'"),
        ("post_processor.type", "Other", "post_processor.type = 'Other'"),
        ("post_processor.single", [], "post_processor.single"),
        ("decoder", {"type": "WordPiece", "prefix": "##"}, "decoder.*WordPiece"),
        ("decoder", {"type": "BPEDecoder", "suffix": "</w>"}, "decoder.*BPEDecoder"),
        ("decoder", {"type": "CTC"}, "decoder.*CTC"),
        ("decoder", {"type": "ByteLevel"}, "decoder.*ByteLevel"),
        ("decoder", {"type": "Strip", "content": " ", "start": 1, "stop": 0}, "decoder.*Strip"),
        ("decoder", {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}, "Replace"),
    ],
)
def test_unsupported_key_is_rejected_by_name(tmp_path, key, value, message):
    document = json.loads(build_metaspace_tokenizer().to_str())
    section, _, name = key.rpartition(".")
    (document[section] if section else document)[name] = value
    write_json_files(tmp_path, tokenizer=document)
    with pytest.raises(Error, match=f"{message}.*is not supported"):
        read_vocabulary_directory(tmp_path)


def test_truncation_and_padding_are_disabled_as_in_transformers(tmp_path):
    reference = build_metaspace_tokenizer()
    expected = reference.encode("the cat").ids
    reference.enable_truncation(2)
    reference.enable_padding(length=64)
    assert Tokenizer(save_and_load(tmp_path, reference)).encode("the cat") == expected


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    expected = save_and_load(tmp_path)
    path = tmp_path / "tokenizer.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_vocabulary_file(path) == expected
