"""tokenizer.model and llama2.c's tokenizer.bin, compared with `sentencepiece`."""

import io

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from llmrun.core.errors import Error
from llmrun.loader.vocabularies import (
    read_vocabulary_directory,
    read_vocabulary_file,
    serialize_tokenizer_bin,
)
from llmrun.tokenizer.tokenizer import Tokenizer
from tests.loader.vocabularies.builders import (
    TEXTS,
    build_metaspace_tokenizer,
    generate_random_texts,
    get_token_texts,
    save_and_load,
    write_json_files,
)


def train_model(**options):
    output = io.BytesIO()
    defaults = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat 12 café"] * 9),
        model_writer=output,
        vocab_size=300,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **defaults | options,
    )
    return output.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model_type": "unigram"},
        {"model_type": "char"},
        {"add_dummy_prefix": False},
        {"remove_extra_whitespaces": False},
        {"normalization_rule_name": "nmt_nfkc_cf"},
        {"user_defined_symbols": ["<tag>"], "control_symbols": ["<|end|>"]},
        {"bos_piece": "<bos>", "bos_id": 2, "eos_id": 1},
    ],
    ids=str,
)
def test_model_options_match_library(tmp_path, options):
    path = tmp_path / "tokenizer.model"
    path.write_bytes(train_model(**options))
    reference = sentencepiece.SentencePieceProcessor(model_file=str(path))
    tokenizer = Tokenizer(read_vocabulary_file(path))
    fragments = ["the", "Cat", " ", " ", "\n", "é", "ﬁ", "🦙", "12", "<tag>", "<|end|>", "<s>"]
    for text in generate_random_texts(fragments, 150):
        expected = reference.encode(text, add_bos=True)
        assert tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == reference.decode(expected)


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ({"trainer_spec": {"treat_whitespace_as_suffix": True}}, "treat_whitespace_as_suffix"),
        ({"normalizer_spec": {"escape_whitespaces": False}}, "escape_whitespaces"),
        ({"denormalizer_spec": {"precompiled_charsmap": b"x"}}, "denormalizer_spec"),
    ],
)
def test_unsupported_field_is_rejected_by_name(tmp_path, override, key):
    path = tmp_path / "tokenizer.model"
    path.write_bytes(train_model() + ModelProto(**override).SerializeToString())
    with pytest.raises(Error, match=f"{key} = .* is not supported"):
        read_vocabulary_file(path)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "<s> ▁a <|end|> a"),
        ({"legacy": True}, "<s> ▁a <|end|> ▁a"),
        ({"add_prefix_space": False}, "<s> a <|end|> a"),
        ({"add_bos_token": False, "add_eos_token": True}, "▁a <|end|> a <|end|>"),
        ({"bos_token": "</s>"}, "</s> ▁a <|end|> a"),
    ],
)
def test_config_applies_to_tokenizer_model(samples, tmp_path, config, expected):
    (tmp_path / "tokenizer.model").symlink_to(samples / "llama2-tokenizer.model")
    added_tokens = {"32001": {"content": "<|end|>", "special": True}}
    config = config | {"added_tokens_decoder": added_tokens, "eos_token": "<|end|>"}
    write_json_files(tmp_path, tokenizer_config=config)
    tokenizer = Tokenizer(read_vocabulary_directory(tmp_path))
    assert get_token_texts(tokenizer, "a<|end|>a") == expected.split()
    assert (tokenizer.size, tokenizer.end_ids) == (32002, {32001})


def test_tokenizer_bin_is_identical_to_llama2c_export(samples):
    expected = (samples / "llama2-tokenizer.bin").read_bytes()
    for name in ("llama2-tokenizer.model", "llama2-tokenizer.bin"):
        assert serialize_tokenizer_bin(read_vocabulary_file(samples / name)) == expected


def test_tokenizer_bin_preserves_merge_order(tmp_path):
    reference, path = build_metaspace_tokenizer("legacy"), tmp_path / "output.bin"
    path.write_bytes(serialize_tokenizer_bin(save_and_load(tmp_path, reference)))
    tokenizer = Tokenizer(read_vocabulary_file(path))
    assert all(tokenizer.encode(text) == reference.encode(text).ids for text in TEXTS[:-1])
