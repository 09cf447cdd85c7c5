"""`tokenizer.ggml.*`, compared with llama.cpp's source and test vectors."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers

from llmrun.core.errors import Error
from llmrun.core.vocabulary import TokenType
from llmrun.loader.gguf_container import read_container
from llmrun.loader.vocabularies import (
    parse_gguf_vocabulary,
    read_vocabulary_directory,
    read_vocabulary_file,
    serialize_tokenizer_bin,
)
from llmrun.loader.vocabularies.pre_tokenizers import PRE_TOKENIZERS, get_pre_tokenizer
from llmrun.tokenizer.tokenizer import Tokenizer
from tests.loader.vocabularies.builders import (
    CHAT,
    TEXTS,
    build_byte_level_tokenizer,
    build_metaspace_tokenizer,
    generate_random_texts,
    get_token_texts,
    save_and_load,
    write_gguf_metadata,
)

VECTOR_NAMES = [
    *("llama-spm", "phi-3", "llama-bpe", "qwen2", "qwen35", "gpt-2", "starcoder", "refact", "mpt"),
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4"),
]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
BASE_FIELDS = {
    "llama": {
        "tokens": ["<unk>", "<s>", "</s>", *"▁ab", "▁a"],
        "token_type": [2, 3, 3, 1, 1, 1, 1],
    },
    "gpt2": {"tokens": [*"abAeĠÃ©", "ab", "<s>"], "pre": "qwen2", "merges": ["a b"]},
    "gemma4": {"tokens": [*"▁ab", "▁a", "<s>"], "merges": ["▁ a"], "bos_token_id": 4},
}
# (tokenizer.ggml.model, fields, text, expected tokens)
ENCODING_CASES = [
    ("llama", {}, "ab", "<s> ▁a b"),
    ("llama", {"add_space_prefix": False}, "ab", "<s> a b"),
    ("llama", {"add_bos_token": False}, "ab", "▁a b"),
    ("llama", {"bos_token_id": 2}, "ab", "</s> ▁a b"),
    ("llama", {"add_eos_token": True, "eos_token_id": 0}, "ab", "<s> ▁a b <unk>"),
    ("llama", {"tokens": [*"<s/▁ab", "▁a", "ab"], "token_type": [2, 3, 3, *[1] * 5],
               "scores": [0] * 7 + [1]}, "ab", "s ▁ ab"),
    ("gpt2", {"add_bos_token": True, "bos_token_id": 8}, "ab", "<s> ab"),
    ("gpt2", {"pre": "llama-bpe", "merges": [], "bos_token_id": 8}, "ab", "<s> ab"),
    ("gpt2", {"normalizer.nfc": True}, "e\u0301", "Ã ©"),
    ("gpt2", {"normalizer.lowercase": True}, "Ab", "ab"),
    ("gpt2", {"normalizer.strip_accents": True, "tokens": [*"abÌģ", "ab"]}, "a\u0301b", "ab"),
    ("gemma4", {"add_bos_token": False}, "a a", "<s> a ▁a"),
    ("gemma4", {"metaspace.prepend_scheme": "first"}, "a a", "<s> ▁a ▁a"),
    ("gpt2", {"pre": "mmbert", "tokens": [*"▁a\n", "▁a", "▁▁"], "merges": ["▁ ▁", "▁ a"]},
     "a  a", "▁a ▁ ▁a"),
    ("gemma4", {"unknown_token_id": 2}, "z", "<s> b"),
]  # fmt: skip
END_ID_KEYS = [
    f"{role}_token_id" for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
]
KEYS_WITHOUT_EFFECT_ON_IDS = {
    # llama.cpp reads these only for tokenizer models that are rejected here.
    *("token_type_count", "add_sep_token", "seperator_token_id", "cls_token_id", "mask_token_id"),
    *("dna_auto_tags", "precompiled_charsmap", "remove_extra_whitespaces"),
    # These select the tokens of llama.cpp's infill endpoint.
    *(f"{role}_token_id" for role in ("fim_pre", "fim_suf", "fim_mid")),
    *(f"{role}_token_id" for role in ("prefix", "suffix", "middle")),
    "clean_spaces",  # llama.cpp applies it in `llama_detokenize`, but not to generated text
    "padding_token_id",  # a template variable
    "suppress_tokens",  # a sampling default
}


@pytest.fixture(scope="module")
def llama_cpp_directory():
    if not os.environ.get("LLMRUN_LLAMA_CPP"):
        pytest.skip("LLMRUN_LLAMA_CPP is not set to llama.cpp's source directory")
    return Path(os.environ["LLMRUN_LLAMA_CPP"])


def load_fields(model_type, fields):
    fields = {"model": model_type, **BASE_FIELDS.get(model_type, {}), **fields}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return parse_gguf_vocabulary(metadata, Path("model.gguf"))


@pytest.mark.parametrize("name", VECTOR_NAMES)
def test_ids_match_llama_cpp_vectors(llama_cpp_directory, name):
    path = llama_cpp_directory / f"models/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(parse_gguf_vocabulary(read_container(path).keys, path))
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        expected = list(map(int, line.split()))
        assert tokenizer.encode(text, bos=False) == expected
        assert tokenizer.decode(expected) == text
    end_tokens = {tokenizer.vocabulary.tokens[token_id] for token_id in tokenizer.end_ids}
    expected_end_token = {"llama-bpe": "<|eot_id|>", "qwen2": "<|im_end|>", "gemma-4": "<turn|>"}
    if name in expected_end_token:
        assert expected_end_token[name] in end_tokens and "</s>" not in end_tokens


def test_every_llama_cpp_key_is_classified(llama_cpp_directory):
    source = (llama_cpp_directory / "src/llama-arch.cpp").read_text(encoding="utf-8")
    tested_keys = {key for _, fields, _, _ in ENCODING_CASES for key in fields}
    classified_keys = {"model", *tested_keys, *END_ID_KEYS, *KEYS_WITHOUT_EFFECT_ON_IDS}
    assert set(re.findall(r'"tokenizer\.ggml\.([\w.]+)"', source)) == classified_keys


def parse_llama_cpp_pre_tokenizers(llama_cpp_directory):
    """Yield (name, regexes, the statements that configure it) from llama-vocab.cpp."""
    source = (llama_cpp_directory / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    regexes = {}
    for labels, body in re.findall(
        r"((?:case LLAMA_VOCAB_PRE_TYPE_\w+:\s*|default:\s*)+)((?://.*\s*)*regex_exprs[\s\S]*?break;)",
        source,
    ):
        literals = re.findall(r'"((?:[^"\\]|\\.)*)"', re.sub(r"(?m)(^|\s)//.*", "", body))
        patterns = [re.sub(r'\\([\\"])', r"\1", literal) for literal in literals]
        regexes |= dict.fromkeys(re.findall(r"PRE_TYPE_(\w+)", labels) or ["DEFAULT"], patterns)
    for condition, pre_type, body in re.findall(
        r"if \(\s*(tokenizer_pre == [^{]*)\{\s*pre_type = LLAMA_VOCAB_PRE_TYPE_(\w+)([^}]*)", source
    ):
        for name in re.findall(r'"(.*?)"', condition):
            yield name, regexes[pre_type], body


def split_text(patterns, text):
    steps = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in patterns]
    return tokenizers.pre_tokenizers.Sequence(steps).pre_tokenize_str(text)


def test_pre_tokenizers_match_llama_cpp_source(llama_cpp_directory):
    # The letters are ASCII or uncased: llama.cpp approximates the letter case of the others.
    fragments = [*"aZ中の한_$/`…، \t\r\n", "The", "'s", "'LL", "1", "12345", "    ", " ", "²", "🦙"]
    texts = generate_random_texts(fragments, 60)
    entries = list(parse_llama_cpp_pre_tokenizers(llama_cpp_directory))
    unsupported_names = {name for name, _, _ in entries if get_pre_tokenizer(name) is None}
    assert len(entries) > 100 and unsupported_names == {"whitespace"}
    compared_patterns = set()
    for name, patterns, statements in entries:
        if (pre_tokenizer := get_pre_tokenizer(name)) is None:
            continue
        assert pre_tokenizer.ignore_merges == ("ignore_merges = true" in statements), name
        assert pre_tokenizer.add_bos == ("add_bos = true" in statements), name
        key = (pre_tokenizer.patterns, *patterns)
        # llama.cpp implements these in C++ instead of its regexes.
        if name not in ("kimi-k2", "afmoe", "mmbert") and key not in compared_patterns:
            compared_patterns.add(key)
            text = "\n".join(texts)
            assert split_text(pre_tokenizer.patterns, text) == split_text(patterns, text), name


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("kimi-k2", "ab中文cd's 1234", ["ab", "中文", "cd's", " ", "123", "4"]),
        ("afmoe", "ab中文 1234567", ["ab", "中文", " ", "1", "234", "567"]),
    ],
)
def test_pre_tokenizers_without_llama_cpp_regex(name, text, expected):
    assert [word for word, _ in split_text(get_pre_tokenizer(name).patterns, text)] == expected


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS, ids=lambda entry: entry.names[0])
def test_pre_tokenizer_survives_export(tmp_path, pre_tokenizer):
    tokens = [*BYTE_TOKENS, *tokenizers.pre_tokenizers.ByteLevel.alphabet(), "ab", "▁"]
    token_types = [TokenType.BYTE] * 256 + [TokenType.NORMAL] * 258
    fields = {"pre": pre_tokenizer.names[-1], "tokens": tokens, "token_type": token_types}
    vocabulary = load_fields("gpt2", fields | {"bos_token_id": 0})
    assert (
        parse_gguf_vocabulary(write_gguf_metadata(vocabulary, tmp_path), tmp_path).model
        == vocabulary.model
    )
    tokenizer = Tokenizer(vocabulary)
    assert tokenizer.decode(tokenizer.encode(" ab 中's 1234", bos=False)) == " ab 中's 1234"


@pytest.mark.parametrize(("model_type", "fields", "text", "expected"), ENCODING_CASES)
def test_key_changes_encoding(model_type, fields, text, expected):
    assert get_token_texts(Tokenizer(load_fields(model_type, fields)), text) == expected.split()


@pytest.mark.parametrize("key", END_ID_KEYS)
def test_key_defines_end_token(key):
    assert load_fields("gpt2", {key: 3}).end_ids == (3,)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["<|end|>", "<|fim_pad|>", "<EOT>", "<|start|>"], (0, 1, 2)),
        (["<|end|>", "<|call|>", "<|return|>"], (1, 2)),
        (["</s>", "<|tool_response>"], (1,)),
    ],
)
def test_end_tokens_are_identified_by_text(tokens, expected):
    fields = {"tokens": tokens, "token_type": [TokenType.CONTROL] * len(tokens)}
    assert load_fields("gpt2", fields).end_ids == expected


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("bert", {}, "tokenizer.ggml.model = 'bert'"),
        ("gpt2", {"pre": "whitespace"}, "tokenizer.ggml.pre = 'whitespace'"),
        ("gpt2", {"metaspace.prepend_scheme": "first"}, "prepend_scheme = 'first'"),
        ("gemma4", {"metaspace.prepend_scheme": "always"}, "prepend_scheme = 'always'"),
    ],
)
def test_unsupported_key_is_rejected_by_name(model_type, fields, message):
    with pytest.raises(Error, match=f"{message} is not supported"):
        load_fields(model_type, fields)


@pytest.mark.parametrize(
    ("architecture", "name", "expected_count"),
    [("llama", "Phi-3-mini-4k", 5), ("llama", "PHI3", 5), ("phi3", "x", 5), ("llama", "x", 11)],
)
def test_phi3_tokens_strip_whitespace(llama_cpp_directory, architecture, name, expected_count):
    path = llama_cpp_directory / "models/ggml-vocab-phi-3.gguf"
    overrides = {"general.architecture": architecture, "general.name": name}
    tokenizer = Tokenizer(parse_gguf_vocabulary({**read_container(path).keys, **overrides}, path))
    token_ids = tokenizer.encode("<|user|>\nHi<|end|>\n<|assistant|>\n", special=True)
    assert len(token_ids) == expected_count


def test_metadata_without_tokenizer_returns_none(tmp_path):
    assert parse_gguf_vocabulary({"general.architecture": "llama"}, tmp_path) is None


@pytest.mark.parametrize("source", ["metaspace", "nfc", "smollm", "tok512.bin"])
def test_export_round_trip(request, tmp_path, source):
    if source == "smollm":
        vocabulary = read_vocabulary_directory(request.getfixturevalue("smollm"))
    elif source == "tok512.bin":
        vocabulary = read_vocabulary_file(request.getfixturevalue("samples") / source)
    elif source == "nfc":
        reference = build_byte_level_tokenizer()
        reference.normalizer = tokenizers.normalizers.NFC()
        vocabulary = save_and_load(tmp_path, reference, tokenizer_config={"add_eos_token": True})
    else:
        reference = build_metaspace_tokenizer("legacy")
        reference.add_tokens([tokenizers.AddedToken("<tag>", normalized=False)])
        generation_config = {"eos_token_id": [2, 5, 6, 7]}
        vocabulary = save_and_load(tmp_path, reference, generation_config=generation_config)
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    vocabulary = replace(vocabulary, templates={"default": template})
    metadata = write_gguf_metadata(vocabulary, tmp_path, vocabulary.size + 3)
    expected, actual = Tokenizer(vocabulary), Tokenizer(parse_gguf_vocabulary(metadata, tmp_path))
    for text in [*TEXTS, "e\u0301"]:
        assert actual.encode(text, special=True) == expected.encode(text, special=True)
    assert actual.encode_chat(CHAT) == expected.encode_chat(CHAT)
    assert (actual.size, actual.end_ids) == (expected.size + 3, expected.end_ids)
    token_ids = range(actual.size)
    assert list(map(actual.get_token_bytes, token_ids)) == list(
        map(expected.get_token_bytes, token_ids)
    )


def test_export_rejects_features_that_the_format_lacks(tmp_path):
    vocabulary = save_and_load(tmp_path)
    with pytest.raises(Error, match="only 100"):
        write_gguf_metadata(vocabulary, tmp_path, 100)
    for fields, message in [
        ({"prefix_ids": (2, 1)}, "prepends"),
        ({"suffix_ids": (1,)}, "appends"),
        ({"split_special_tokens": True}, "split_special_tokens"),
    ]:
        with pytest.raises(Error, match=message):
            write_gguf_metadata(replace(vocabulary, **fields), tmp_path)
    with pytest.raises(Error, match="add_eos_token"):
        serialize_tokenizer_bin(replace(vocabulary, suffix_ids=(2,)))
    with pytest.raises(Error, match="space before"):
        serialize_tokenizer_bin(save_and_load(tmp_path, build_metaspace_tokenizer("never")))

    reference = build_metaspace_tokenizer()
    reference.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(Error, match="Lowercase"):
        write_gguf_metadata(save_and_load(tmp_path, reference), tmp_path)
    reference = build_byte_level_tokenizer()
    reference.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    with pytest.raises(Error, match="byte-level"):
        serialize_tokenizer_bin(save_and_load(tmp_path, reference))
    with pytest.raises(Error, match="pre_tokenizer"):
        write_gguf_metadata(save_and_load(tmp_path, reference), tmp_path)
    reference.add_tokens([tokenizers.AddedToken("dog", single_word=True)])
    with pytest.raises(Error, match="single_word"):
        write_gguf_metadata(save_and_load(tmp_path, reference), tmp_path)
