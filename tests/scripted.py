"""Runs requests on scripted logits, so that tests control exactly what a model generates."""

import json
import os
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from llmrun.core.batch import StepResult
from llmrun.core.progress import ignore_progress
from llmrun.engine.generation import GenerationRequest
from llmrun.engine.input_processor import InputProcessor
from llmrun.loader.model_files import SamplingDefaults
from llmrun.loader.vocabularies import read_vocabulary_directory
from llmrun.tokenizer.parsers.chat_format import REASONING_FORMATS, TOOL_CALL_FORMATS
from llmrun.tokenizer.tokenizer import Tokenizer

PADDING_TOKEN_COUNT = 7  # logits without a token, as in models with a padded embedding
MARKERS = sorted(
    {marker for each in REASONING_FORMATS for marker in each}
    | {marker for each in TOOL_CALL_FORMATS for marker in each.markers}
)
_CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
_CORPUS = ['the answer is Paris. {"name": "value", "arguments": {}} 123\n\n'] * 9


def build_template(markup="", generation_prompt=""):
    """Return a template that renders tools, and whose source mentions `markup`."""
    return (
        f"{{% set markup = {json.dumps(markup, ensure_ascii=False)} %}}"
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{generation_prompt}{{% endif %}}"
    )


PLAIN_TEMPLATE = build_template()
OPTIONAL_REASONING_TEMPLATE = build_template("<think></think><tool_call>")
FORCED_REASONING_TEMPLATE = build_template("</think><tool_call>", "<think>\n")


def read_llama_cpp_template(name):
    if not os.environ.get("LLMRUN_LLAMA_CPP"):
        pytest.skip("LLMRUN_LLAMA_CPP is not set")
    path = Path(os.environ["LLMRUN_LLAMA_CPP"], "models", "templates", f"{name}.jinja")
    return path.read_text(encoding="utf-8")


@cache
def _load_vocabulary(kind, has_control_markers):
    with tempfile.TemporaryDirectory() as name:
        directory, config = Path(name), {"eos_token": "<|im_end|>"}
        if kind == "bpe":
            bpe = tokenizers.ByteLevelBPETokenizer()
            bpe.train_from_iterator(
                _CORPUS, 300, special_tokens=_CONTROL_TOKENS, show_progress=False
            )
            (bpe.add_special_tokens if has_control_markers else bpe.add_tokens)(MARKERS)
            bpe.save(str(directory / "tokenizer.json"))
        else:
            shutil.copy(Path(__file__).parent / "fixtures/llama/hf/tokenizer.model", directory)
            config["added_tokens_decoder"] = {
                token_id: {"content": text, "special": has_control_markers or text not in MARKERS}
                for token_id, text in enumerate([*_CONTROL_TOKENS, *MARKERS], 272)
            }
        (directory / "tokenizer_config.json").write_text(json.dumps(config))
        return read_vocabulary_directory(directory)


class ScriptedModel:
    """An input processor and a tokenizer, with logits that the test supplies."""

    def __init__(self, template=PLAIN_TEMPLATE, kind="bpe", control_markers=False, **defaults):
        vocabulary = _load_vocabulary(kind, control_markers)
        self.tokenizer = Tokenizer(replace(vocabulary, templates={"default": template}))
        self.vocab_size = self.tokenizer.size + PADDING_TOKEN_COUNT
        self.processor = InputProcessor(
            self.tokenizer,
            SamplingDefaults(**defaults),
            vocab_size=self.vocab_size,
            context=8192,
            is_limited_by_memory=False,
        )
        self._token_bytes = [
            text.encode() if text in MARKERS else self.tokenizer.get_token_bytes(token_id)
            for token_id, text in enumerate(vocabulary.tokens)
        ]

    def generate(self, script, prompt="Hi", **options):
        """Generate the longest allowed token that continues `script`, and an end token after it.

        If a grammar forbids the script, the reply ends as soon as the grammar allows.
        """

        def compute_logits(token_ids):
            output = b"".join(self._token_bytes[token_id] for token_id in token_ids)
            logits = np.zeros(self.vocab_size, np.float32)
            logits[list(self.tokenizer.end_ids)] = 1
            if script.encode().startswith(output):
                remainder = script.encode()[len(output) :]
                for token_id, data in enumerate(self._token_bytes):
                    if data and remainder.startswith(data):
                        logits[token_id] = 1 + len(data)
            return logits

        return self._run_request(compute_logits, prompt, {"max_tokens": 400, **options})

    def generate_random(self, seed, preferred_ids=(), **options):
        rng = np.random.default_rng(seed)

        def compute_logits(token_ids):
            logits = rng.random(self.vocab_size, dtype=np.float32)
            logits[list(preferred_ids)] += 1
            return logits

        return self._run_request(compute_logits, "Hi", options)

    def accepts(self, text, **options):
        """Whether the constraints in `options` allow exactly `text` as a complete reply."""
        reply = self.generate(text, **options)
        output = b"".join(self._token_bytes[token_id] for token_id in reply.tokens)
        return (output, reply.finish_reason) == (text.encode(), "stop")

    def _run_request(self, compute_logits, prompt, options):
        inputs = self.processor.process_prompt(prompt, {"temperature": 0, **options})
        request = GenerationRequest(inputs, None, ignore_progress)
        while not request.done:
            logits = compute_logits(request.token_ids[len(inputs.prompt_ids) :])
            token_ids = logits.argmax().reshape(1, 1)
            request.process_outputs(StepResult(logits[None], token_ids), [])
        self.pieces = request.pieces
        return request.build_reply()


def build_tool(name, parameters=None, strict=None):
    return {"type": "function", "function": dict(name=name, parameters=parameters, strict=strict)}


def build_object_schema(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def get_calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
