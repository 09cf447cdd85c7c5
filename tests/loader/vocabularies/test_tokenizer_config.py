"""The configuration files of a Hugging Face directory, and vocab.json with merges.txt."""

import pytest
import tokenizers

from llmrun.core.errors import Error
from llmrun.loader.vocabularies import read_vocabulary_directory
from llmrun.loader.vocabularies.tokenizer_config import BPE_CLEANUP_KEY
from llmrun.tokenizer.tokenizer import Tokenizer
from tests.loader.vocabularies.builders import (
    CHAT,
    TEXTS,
    build_byte_level_tokenizer,
    build_metaspace_tokenizer,
    get_token_texts,
    save_and_load,
    write_json_files,
)

LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}


@pytest.mark.parametrize(
    ("prepend_scheme", "config", "expected"),
    [
        ("first", {}, "<s> ▁the </s> t he"),
        ("first", {"add_bos_token": False}, "▁the </s> t he"),
        ("first", {"add_eos_token": True}, "<s> ▁the </s> t he </s>"),
        ("first", {"split_special_tokens": True}, "<s> ▁the < <0x2F> s> t he"),
        ("first", LLAMA | {"legacy": True}, "<s> ▁the </s> ▁the"),
        ("always", LLAMA | {"legacy": False}, "<s> ▁the </s> t he"),
        ("legacy", LLAMA | {"legacy": False}, "<s> ▁the </s> ▁the"),
        ("first", LLAMA | {"add_prefix_space": False}, "<s> t he </s> t he"),
        ("legacy", LLAMA | {"add_prefix_space": False}, "<s> t he </s> t he"),
        ("never", LLAMA | {"add_prefix_space": True}, "<s> ▁the </s> t he"),
        ("first", {"add_prefix_space": False, "legacy": True}, "<s> ▁the </s> t he"),
    ],
)
def test_config_overrides_tokenizer_json(tmp_path, prepend_scheme, config, expected):
    reference = build_metaspace_tokenizer(prepend_scheme)
    tokenizer = Tokenizer(save_and_load(tmp_path, reference, tokenizer_config=config))
    assert get_token_texts(tokenizer, "the</s>the") == expected.split()
    assert tokenizer.decode(tokenizer.encode("the cat")) == "the cat"


def test_add_eos_token_does_not_apply_to_chats(tmp_path):
    config = {"add_eos_token": True, "chat_template": "{{ messages[0].content }}"}
    tokenizer = Tokenizer(save_and_load(tmp_path, tokenizer_config=config))
    assert [*tokenizer.encode_chat(CHAT), 2] == tokenizer.encode("hi")


def test_split_special_tokens_applies_to_chats(tmp_path):
    config = {"split_special_tokens": True, "chat_template": "{{ messages[0].content }}</s>"}
    tokenizer = Tokenizer(save_and_load(tmp_path, tokenizer_config=config))
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "hi</s>"


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"pad_token": "he"}},
        {"tokenizer_config": {"image_token": {"content": "he"}}},
        {"tokenizer_config": {"additional_special_tokens": ["he"]}},
        {"tokenizer_config": {"extra_special_tokens": ["he"]}},
        {"tokenizer_config": {"extra_special_tokens": {"image": "he"}}},
        {"tokenizer_config": {"model_specific_special_tokens": {"image_token": "he"}}},
        {"special_tokens_map": {"pad_token": {"content": "he"}}},
        {"special_tokens_map": {"additional_special_tokens": [{"content": "he"}]}},
    ],
)
def test_special_token_keys_define_control_tokens(tmp_path, files):
    tokenizer = Tokenizer(save_and_load(tmp_path, build_metaspace_tokenizer("never"), **files))
    assert tokenizer.decode(tokenizer.encode("the", special=True)) == "t"
    assert tokenizer.decode(tokenizer.encode("the")) == "the"


@pytest.mark.parametrize(
    "files",
    [
        {"special_tokens_map": {"pad_token": {"content": "at", "single_word": True}}},
        {"tokenizer_config": {"added_tokens_decoder": {"270": {"content": "at", "special": True,
                                                               "single_word": True}}}},
    ],
)  # fmt: skip
def test_added_token_flags_are_read_from_config_files(tmp_path, files):
    tokenizer = Tokenizer(save_and_load(tmp_path, build_metaspace_tokenizer("never"), **files))
    assert tokenizer.decode(tokenizer.encode("at hat", special=True)) == " hat"


def test_add_prefix_space_applies_once_when_digits_are_split_first(tmp_path):
    reference = build_byte_level_tokenizer()
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Digits(individual_digits=True),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    config = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    tokenizer = Tokenizer(save_and_load(tmp_path, reference, tokenizer_config=config))
    assert "".join(get_token_texts(tokenizer, "x=12")) == "Ġx=12"


@pytest.mark.parametrize(("model_type", "expected"), [("mistral", ["a", "B"]), ("qwen2", ["aB"])])
def test_fix_mistral_regex_applies_only_to_mistral_models(tmp_path, model_type, expected):
    reference = build_byte_level_tokenizer()
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\p{L}+"), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    files = {"tokenizer_config": {"fix_mistral_regex": True}, "config": {"model_type": model_type}}
    assert get_token_texts(Tokenizer(save_and_load(tmp_path, reference, **files)), "aB") == expected


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"clean_up_tokenization_spaces": True, BPE_CLEANUP_KEY: True}, BPE_CLEANUP_KEY),
        ({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}, "fast_tokenizer_files"),
        ({"do_lower_case": True}, "do_lower_case"),
        ({"tokenizer_class": "BartTokenizer"}, "tokenizer_class = 'BartTokenizer'"),
    ],
)
def test_unsupported_key_is_rejected_by_name(tmp_path, config, key):
    build_byte_level_tokenizer().model.save(str(tmp_path))
    write_json_files(tmp_path, tokenizer_config=config)
    with pytest.raises(Error, match=key):
        read_vocabulary_directory(tmp_path)


def test_vocab_json_and_merges_txt_match_library(tmp_path):
    reference = build_byte_level_tokenizer()
    reference.model.save(str(tmp_path))
    tokenizer = Tokenizer(read_vocabulary_directory(tmp_path))
    for text in [*TEXTS, "a<|endoftext|>b"]:
        assert tokenizer.encode(text, special=True) == reference.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.end_ids == {0}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "12 e Ì ģ"),
        ({"tokenizer_config": {"add_prefix_space": True}}, "Ġ 12 e Ì ģ"),
        ({"tokenizer_config": {"add_bos_token": True}}, "<|endoftext|> 12 e Ì ģ"),
        ({"tokenizer_config": {"tokenizer_class": "Qwen2Tokenizer"}}, "1 2 Ã ©"),
        ({"config": {"model_type": "qwen3"}}, "1 2 Ã ©"),
        ({"added_tokens": {"2e": 300}}, "1 2e Ì ģ"),
    ],
)
def test_vocab_json_pipeline_follows_tokenizer_class(tmp_path, files, expected):
    build_byte_level_tokenizer().model.save(str(tmp_path))
    write_json_files(tmp_path, **files)
    assert (
        get_token_texts(Tokenizer(read_vocabulary_directory(tmp_path)), "12e\u0301")
        == expected.split()
    )


def test_vocab_json_without_merges_txt_is_rejected(tmp_path):
    write_json_files(tmp_path, vocab={"a": 0})
    with pytest.raises(Error, match=r"merges\.txt"):
        read_vocabulary_directory(tmp_path)


def test_directory_without_tokenizer_returns_none(tmp_path):
    assert read_vocabulary_directory(tmp_path) is None


def test_end_id_precedence(tmp_path):
    assert save_and_load(tmp_path).end_ids == (2,)
    assert save_and_load(tmp_path, config={"text_config": {"eos_token_id": 6}}).end_ids == (6,)
    assert save_and_load(tmp_path, config={"eos_token_id": 7}).end_ids == (7,)
    assert save_and_load(tmp_path, generation_config={"eos_token_id": [8, 9]}).end_ids == (8, 9)
    config = {"eos_token": {"content": "</s>"}}
    assert save_and_load(tmp_path, tokenizer_config=config).end_ids == (2, 8, 9)


def test_template_file_takes_precedence_over_config(tmp_path):
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    vocabulary = save_and_load(tmp_path, tokenizer_config={"chat_template": templates})
    assert vocabulary.templates == {"default": "a", "tool_use": "b"}
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "chat_template.jinja").write_bytes("c\r\nd".encode(encoding))
        assert read_vocabulary_directory(tmp_path).templates == {"default": "c\nd"}


def test_undecodable_template_disables_only_chat(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(b"caf\xe9 au lait")
    tokenizer = Tokenizer(save_and_load(tmp_path))
    assert tokenizer.decode(tokenizer.encode("the")) == "the"
    with pytest.raises(Error, match="not text"):
        tokenizer.encode_chat(CHAT)
