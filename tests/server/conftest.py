"""Two server processes: one with a real model, and one whose output the tests determine."""

import json

import numpy as np
import pytest

import llmrun
from scripts.serving import run_llmrun_server
from tests.loader.models import copy_fixture_directory, edit_tensors
from tests.server.clients import API_KEY, CONTROL_TOKENS, ORIGIN, SCRIPT_TOKENS, TEMPLATE, Client

FIRST_SCRIPT_TOKEN_ID = 272  # the fixture's own tokens end here


def create_tiny_model(
    directory, template=TEMPLATE, zero_logits=False, control_tokens=CONTROL_TOKENS
):
    """A fixture with a chat template, a long context and a token for each of SCRIPT_TOKENS."""
    size = FIRST_SCRIPT_TOKEN_ID + len(SCRIPT_TOKENS)
    copy_fixture_directory("qwen3", directory, vocab_size=size, max_position_embeddings=2**18)

    def resize_vocabulary(tensors):
        for name in {"model.embed_tokens.weight", "lm_head.weight"} & tensors.keys():
            tensors[name] = np.resize(tensors[name], (size, tensors[name].shape[1]))
        if zero_logits:
            tensors["model.norm.weight"] = np.zeros_like(tensors["model.norm.weight"])
        return tensors

    edit_tensors(directory, resize_vocabulary)
    added = {
        FIRST_SCRIPT_TOKEN_ID + index: {"content": text, "special": text in control_tokens}
        for index, text in enumerate(SCRIPT_TOKENS)
    }
    settings = {"add_bos_token": True, "chat_template": template, "added_tokens_decoder": added}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, size - 1]}))
    return directory


@pytest.fixture(scope="session")
def scripted_model_directory(tmp_path_factory):
    """Its logits are all zero, so `logit_bias` alone decides its output."""
    return create_tiny_model(tmp_path_factory.mktemp("models") / "scripted", zero_logits=True)


@pytest.fixture(scope="session")
def scripted_server(scripted_model_directory):
    options = ["--threads", 1, "--allow-origin", ORIGIN, "--allow-host", "LLM.example"]
    options += ["--served-model-name", "gpt-4o", "--served-model-name", "team/alias"]
    with run_llmrun_server(scripted_model_directory, *options, api_key=API_KEY) as server:
        yield Client(server, API_KEY)
        assert not (lines := server.find_unexpected_log_lines()), "\n".join(lines)


@pytest.fixture(scope="session")
def control_markup_server(tmp_path_factory):
    """A scripted model with Mistral's call format, whose reasoning markers are control tokens."""
    directory = create_tiny_model(
        tmp_path_factory.mktemp("models") / "control",
        TEMPLATE.replace("<tool_call>", "[TOOL_CALLS]"),
        zero_logits=True,
        control_tokens=[*CONTROL_TOKENS, "<think>", "</think>"],
    )
    with run_llmrun_server(directory, "--threads", 1) as server:
        yield Client(server, "any")
        assert not (lines := server.find_unexpected_log_lines()), "\n".join(lines)


@pytest.fixture(scope="session")
def model_directory(request, tmp_path_factory):
    try:
        return request.getfixturevalue("smollm")
    except pytest.skip.Exception:
        return create_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def real_server(model_directory):
    with run_llmrun_server(model_directory, "--context", 1024) as server:
        yield Client(server, "any")
        assert not (lines := server.find_unexpected_log_lines()), "\n".join(lines)


@pytest.fixture(scope="session")
def model(model_directory):
    """The same model in this process, as the reference for the server's output."""
    with llmrun.load(model_directory, context=1024) as loaded:
        yield loaded
