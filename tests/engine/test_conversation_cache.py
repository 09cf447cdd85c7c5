"""With real chat templates, models with windows or recurrent state recompute only what changed."""

import json
import re
from dataclasses import replace

import pytest
import tokenizers

from llmrun.api import Model
from llmrun.engine.cache.prefix_tree import count_common_prefix
from llmrun.loader import ModelFiles, create_random_checkpoint, open_model
from llmrun.loader.vocabularies import read_vocabulary_directory
from llmrun.tokenizer.tokenizer import Tokenizer
from tests import tiny
from tests.loader.models import FIXTURES
from tests.scripted import build_tool, read_llama_cpp_template

# The template and the end tokens of each fixture.
FAMILIES = {
    "qwen3.5": ("Qwen3.5-4B", ["<|im_end|>"]),
    "lfm2": ("LFM2.5-8B-A1B", ["<|im_end|>"]),
    "nemotron3": ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", ["<|im_end|>"]),
    "gemma4": ("google-gemma-4-31B-it", ["<turn|>", "<|tool_response>"]),
    "gpt-oss": ("openai-gpt-oss-120b", ["<|return|>", "<|call|>"]),
}
MAX_HEADER_LENGTH = 24  # tokens between the end of a message and the first that can change
REASONING_LENGTH = 270
REASONING = "r" * REASONING_LENGTH
TOOLS = [build_tool("f", {"type": "object", "properties": {}})]
TOOLS[0]["function"]["description"] = "A tool."


class Conversation:
    def __init__(self, model):
        self.model, self.sequences = model, [[]]

    def send(self, messages, max_tokens=REASONING_LENGTH):
        """Return the lengths of the longest prefix that was computed before, and that is reused."""
        (token_id,) = self.model.tokenizer.encode(REASONING[0], bos=False)
        options = dict(tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
        reply = self.model.generate(
            messages, max_tokens=max_tokens, logit_bias={token_id: 100}, **options
        )
        length = max(count_common_prefix(reply.prompt_tokens, each) for each in self.sequences)
        self.sequences.append(reply.prompt_tokens + reply.tokens)
        return length, reply.timings.cached_tokens


@pytest.fixture(params=FAMILIES)
def conversation(request, tmp_path):
    """A fixture's architecture, with a token for each byte and each marker of its template."""
    template_name, end_tokens = FAMILIES[request.param]
    template = read_llama_cpp_template(template_name)
    markers = sorted({*end_tokens, *re.findall(r"<\|\w+\|?>|<\w+\|>", template)})
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([], 256, special_tokens=markers, show_progress=False)
    bpe.add_tokens(["<think>", "</think>"])
    bpe.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": end_tokens[0]}))
    vocabulary = replace(
        read_vocabulary_directory(tmp_path),
        templates={"default": template},
        end_ids=tuple(map(bpe.token_to_id, end_tokens)),
    )
    config = open_model(FIXTURES / request.param / "hf").checkpoint.config
    checkpoint = create_random_checkpoint(replace(config, vocab_size=vocabulary.size, context=8192))
    files = ModelFiles(request.param, checkpoint, (), lambda: None)
    with Model(files, Tokenizer(vocabulary), [tiny.create_backend(checkpoint)]) as model:
        yield Conversation(model)


def build_user_message(text):
    return {"role": "user", "content": text}


def build_assistant_message(**fields):
    return {"role": "assistant", "reasoning_content": REASONING, **fields}


def test_next_turn_recomputes_only_what_changed_when_reasoning_is_dropped(conversation):
    messages = [{"role": "system", "content": "s" * 300}]
    for index in range(3):
        messages.append(build_user_message(str(index) * 300))
        shared_count, cached_count = conversation.send(messages)
        assert shared_count - MAX_HEADER_LENGTH <= cached_count <= shared_count
        assert shared_count >= 600 * bool(index)
        messages.append(build_assistant_message(content="Done."))
    assert REASONING not in conversation.model.tokenizer.decode(
        conversation.sequences[-1][:-REASONING_LENGTH]
    )


def test_turn_after_tool_calls_resumes_from_the_previous_user_message(conversation):
    """Templates keep the reasoning before each tool call only until the next user message."""
    messages = [{"role": "system", "content": "s" * 300}, build_user_message("u" * 350)]
    for index in range(7):
        shared_count, cached_count = conversation.send(messages, max_tokens=1)
        assert cached_count >= shared_count - MAX_HEADER_LENGTH
        function = {"name": "f", "arguments": "{}"}
        call = {"id": f"call{index}", "type": "function", "function": function}
        messages.append(build_assistant_message(content="", tool_calls=[call]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "t" * 100})
    messages += build_assistant_message(content="Done."), build_user_message("Thanks.")
    shared_count, cached_count = conversation.send(messages)
    assert shared_count > 650 and cached_count >= shared_count - MAX_HEADER_LENGTH


@pytest.mark.parametrize("conversation", ["qwen3.5", "lfm2", "nemotron3"], indirect=True)
def test_edit_in_the_middle_resumes_from_a_nearby_snapshot(conversation):
    messages = []
    for index in range(5):
        messages += build_user_message(str(index) * 500), build_assistant_message(content="Done.")
        conversation.send(messages[:-1])
    messages[4] = build_user_message("2" * 250 + "edited")
    shared_count, cached_count = conversation.send(messages[:-1])
    assert shared_count > 1250 and cached_count > shared_count - 512
