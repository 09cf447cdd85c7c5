"""Small byte-level and SentencePiece tokenizers, trained at test time."""

import io
import json
from dataclasses import replace

import pytest
import sentencepiece
import tokenizers

from llmrun.loader.vocabularies import read_vocabulary_directory
from llmrun.tokenizer import sandbox
from llmrun.tokenizer.chat_template import ChatTemplate
from llmrun.tokenizer.tokenizer import Tokenizer
from tests.tokenizer.chats import render_text

CORPUS = ["the cat sat on the mat, and the dog ate a café's naïve pie", '{"name": "value"} 123'] * 9
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>"]
USER_DEFINED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def load_tokenizer(directory, **config):
    config |= {"eos_token": "<|im_end|>", "chat_template": CHATML}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(read_vocabulary_directory(directory))


@pytest.fixture(scope="session")
def bpe_tokenizer(tmp_path_factory):
    """Byte-level BPE without BOS, as in Qwen."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, 320, special_tokens=CONTROL_TOKENS, show_progress=False)
    trained.add_tokens(USER_DEFINED_TOKENS)
    directory = tmp_path_factory.mktemp("bpe_tokenizer")
    trained.save(str(directory / "tokenizer.json"))
    return load_tokenizer(directory)


@pytest.fixture(scope="session")
def sentencepiece_tokenizer(tmp_path_factory):
    """SentencePiece with BOS and a space prefix, as in Llama 2."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        control_symbols=CONTROL_TOKENS,
        user_defined_symbols=USER_DEFINED_TOKENS,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    directory = tmp_path_factory.mktemp("sentencepiece_tokenizer")
    (directory / "tokenizer.model").write_bytes(model.getvalue())
    return load_tokenizer(directory, legacy=True)


@pytest.fixture(params=["bpe_tokenizer", "sentencepiece_tokenizer"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def replace_template():
    def build_tokenizer(tokenizer, source, **named_templates):
        templates = {"default": source, **named_templates}
        return Tokenizer(replace(tokenizer.vocabulary, templates=templates))

    return build_tokenizer


@pytest.fixture
def build_template(bpe_tokenizer):
    def build(source):
        named_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        return ChatTemplate(
            replace(
                bpe_tokenizer.vocabulary, templates={"default": source}, named_tokens=named_tokens
            )
        )

    return build


@pytest.fixture
def render(build_template):
    return lambda source, *args, **kwargs: render_text(build_template(source), *args, **kwargs)


@pytest.fixture
def sandbox_requests(monkeypatch):
    requests, send_request = [], sandbox._pool.send_request
    monkeypatch.setattr(
        sandbox._pool, "send_request", lambda data: requests.append(data) or send_request(data)
    )
    return requests
