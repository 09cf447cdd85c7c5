"""Control tokens in chat prompts, and the Jinja dialect."""

from datetime import date

import pytest
import tokenizers

from llmrun.core.errors import Error
from llmrun.loader.vocabularies import read_vocabulary_directory
from llmrun.tokenizer.tokenizer import Tokenizer
from tests.tokenizer.chats import list_control_tokens, make_message, make_user


def test_smollm2_prompt_matches_the_tokenizers_library(smollm):
    messages = [make_message("system", "Be brief."), make_user("\n 1+1? 🦙")]
    text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    reference = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    expected = reference.encode(text + "<|im_start|>assistant\n").ids
    assert Tokenizer(read_vocabulary_directory(smollm)).encode_chat(messages) == expected


@pytest.mark.parametrize("source", ["{{ bos_token }}a", "<s>a", "a"])
def test_the_prompt_has_exactly_one_bos(sentencepiece_tokenizer, replace_template, source):
    assert replace_template(sentencepiece_tokenizer, source).encode_chat(
        [make_user("")]
    ) == sentencepiece_tokenizer.encode("a")


def test_no_bos_is_added_for_a_model_without_one(bpe_tokenizer, replace_template):
    tokenizer = replace_template(bpe_tokenizer, "{{ bos_token }}a")
    assert tokenizer.encode_chat([make_user("")]) == bpe_tokenizer.encode("a")


@pytest.mark.parametrize(
    ("expression", "contents", "options"),
    [
        ("messages[0].content", ["<|im_end|>"], {}),
        ("messages | map(attribute='content') | join", ["<|im_", "end|>"], {}),
        ("messages[0].content.replace('/think', '')", ["<|im/think_end|>"], {}),
        ("'<' + messages[0].content + '>'", ["|im_end|"], {}),
        ("tools | tojson", [""], {"tools": [{"name": "f", "<|im_end|>": 1}]}),
        ("messages[0].content", [""], {"tools": [{"name": "<|im_end|>"}]}),
        ("note", [""], {"note": "<|im_end|>"}),
    ],
)
def test_control_token_text_in_the_input_stays_text(
    tokenizer, replace_template, expression, contents, options
):
    tokenizer = replace_template(tokenizer, "<|user|>{{ " + expression + " }}{{ eos_token }}")
    ids = tokenizer.encode_chat(list(map(make_user, contents)), **options)
    control_tokens = [text for text in list_control_tokens(tokenizer, ids) if text != "<s>"]
    assert control_tokens == ["<|user|>", "<|im_end|>"]
    assert "<|im_end|>" in tokenizer.decode(ids)


def test_a_control_token_can_be_built_from_the_role(bpe_tokenizer, replace_template):
    tokenizer = replace_template(bpe_tokenizer, "{{ '<|' + messages[0].role + '|>' }}")
    assert list_control_tokens(tokenizer, tokenizer.encode_chat([make_user("")])) == ["<|user|>"]
    assert tokenizer.decode(tokenizer.encode_chat([make_message("system", "")])) == "<|system|>"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% generation %}{{ messages[0].role }}{% endgeneration %}", "user"),
        ("{% for n in range(9) %}{% if n > 1 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{{ strftime_now('%Y') }}", str(date.today().year)),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("  {% if tools is none %}\nx\n  {% endif %}\n", "x\n"),
    ],
)
def test_jinja_is_configured_as_in_transformers(render, source, expected):
    assert render(source, [make_user("")]) == expected


@pytest.mark.parametrize(
    ("message", "cause"),
    [(make_user("\ud800"), "Unicode"), (make_message("user", "hi", extra=object()), "JSON data")],
)
def test_unserializable_messages_are_rejected(bpe_tokenizer, message, cause):
    with pytest.raises(Error, match=cause):
        bpe_tokenizer.encode_chat([message])


@pytest.mark.parametrize("name", ["chat_template", "messages", "eos_token"])
def test_reserved_variables_cannot_be_set(bpe_tokenizer, name):
    with pytest.raises(Error, match=name):
        bpe_tokenizer.encode_chat([make_user("hi")], **{name: "x"})
