"""Small tokenizers in each file format."""

import json
import random

import gguf
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from llmrun.loader.gguf_container import read_container
from llmrun.loader.vocabularies import read_vocabulary_directory, write_gguf_vocabulary

TEXTS = ["", "the cat sat", "a  b\n\n c ", "café 🦙 12345's", "<s>a</s>the <|end|>  mat<tag> x"]
CHAT = [{"role": "user", "content": "hi"}]


def build_metaspace_tokenizer(prepend_scheme="always"):
    """A SentencePiece-style tokenizer.json, as in Llama 2, Mistral, Phi-3 and Gemma."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("s", ">"), ("<", "s>")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theas<>"]
    tokens += ["".join(pair) for pair in merges[:-1]]
    token_ids = {text: token_id for token_id, text in enumerate(tokens)}
    model = tokenizers.models.BPE(token_ids, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    if prepend_scheme == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    strip_count = int(prepend_scheme != "never")
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", strip_count, 0)])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def build_byte_level_tokenizer():
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("a", "t"), ("Ġ", "Ġ"), ("1", "2"), ("a", "B")]
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "cat"]
    tokens += ["".join(pair) for pair in merges]
    token_ids = {text: token_id for token_id, text in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(token_ids, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def write_json_files(directory, **files):
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))


def save_and_load(directory, tokenizer=None, **files):
    (tokenizer or build_metaspace_tokenizer()).save(str(directory / "tokenizer.json"))
    write_json_files(directory, **files)
    return read_vocabulary_directory(directory)


def write_gguf_metadata(vocabulary, directory, vocab_size=None):
    path = directory / "output.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    write_gguf_vocabulary(vocabulary, writer, vocab_size or vocabulary.size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return dict(read_container(path).keys)


def generate_random_texts(fragments, count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(fragments, k=rng.randrange(9))) for _ in range(count)]


def get_token_texts(tokenizer, text):
    token_ids = tokenizer.encode(text, special=True)
    return [tokenizer.vocabulary.tokens[token_id] for token_id in token_ids]
