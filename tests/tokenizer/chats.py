"""Chats, templates and functions that the chat template tests share."""

import os
import re
from pathlib import Path

import pytest

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks <outside>"}}]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"x":"é"}'}}
CONTENTS = "{% for m in messages %}{{ m.content }}{% endfor %}"
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
ALTERNATING_TURNS = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + TURNS
)
R1_LLAMA = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
MISTRAL_NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
QWEN3 = "Qwen-Qwen3-0.6B"
SEEDS_PER_TEMPLATE = 3

LLAMA_CPP = os.environ.get("LLMRUN_LLAMA_CPP")
TEMPLATE_PATHS = sorted(Path(LLAMA_CPP).glob("models/templates/*.jinja")) if LLAMA_CPP else []
# These take speech or translation input in a format of their own, not a chat.
NON_CHAT_TEMPLATE = re.compile("-tts$|translategemma")


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_user(content):
    return make_message("user", content)


TOOL_CHAT = [
    make_user("Rain?"),
    make_message("assistant", None, tool_calls=[CALL]),
    make_message("tool", "Sunny", tool_call_id="a"),
]


def list_control_tokens(tokenizer, ids):
    return [
        tokenizer.vocabulary.tokens[token] for token in ids if not tokenizer.get_token_bytes(token)
    ]


def read_template(name):
    if not LLAMA_CPP:
        pytest.skip("LLMRUN_LLAMA_CPP is not set to llama.cpp's source directory")
    return Path(LLAMA_CPP, "models/templates", f"{name}.jinja").read_text(encoding="utf-8")


def render_text(template, messages, tools=None, **variables):
    parts = template.render(messages, tools, variables)
    return "".join(part if isinstance(part, str) else part.text for part in parts)
