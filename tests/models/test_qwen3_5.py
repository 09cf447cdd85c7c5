"""Qwen3.5's file layouts and its multi-token-prediction head."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.graph import GraphBuilder
from llmrun.graph.interpreter import evaluate_graph
from llmrun.loader import open_model
from llmrun.models import get_architecture
from llmrun.models.tensor_views import gather_row_blocks
from tests.loader.models import (
    FIXTURES,
    assert_same_weights,
    copy_fixture_directory,
    copy_gguf,
    edit_tensors,
)


def open_checkpoint(path):
    return open_model(path).checkpoint


def read_gguf_tensors(name):
    tensors = gguf.GGUFReader(FIXTURES / name / "model.gguf").tensors
    return {tensor.name: (tensor.data, tensor.tensor_type) for tensor in tensors}


def assert_equal_without_head(actual, expected):
    assert actual.config == replace(expected.config, mtp_layer_count=0) != expected.config
    weights = {name: each for name, each in expected.weights.items() if not name.startswith("mtp.")}
    assert_same_weights(actual, replace(expected, weights=weights))


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
@pytest.mark.parametrize("file", ["hf", "model.gguf"])
def test_mtp_head_matches_the_reference(name, file):
    checkpoint = open_checkpoint(FIXTURES / name / file)
    config, table = checkpoint.config, checkpoint.embedding
    graph = GraphBuilder(config.vocab_size, config.context)
    hidden = graph.embed(gather_row_blocks(table, 1, np.arange(config.vocab_size)[::-1]))
    architecture = get_architecture(config.family)
    output = architecture.build_mtp_layer(graph, checkpoint, graph.embed(table), hidden)
    recording = np.load(FIXTURES / name / "expected.npz")
    expected = recording["mtp_output"]
    actual = evaluate_graph(graph.build(output), recording["tokens"][: len(expected)].tolist())
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_text_only_directory_without_its_head_loads(tmp_path):
    """This is what transformers saves after fine-tuning: the config still names the head."""

    def keep_text_model(tensors):
        names = (name for name in tensors if not name.startswith(("mtp.", "model.visual.")))
        return {name.replace("language_model.", ""): tensors[name] for name in names}

    edit_tensors(directory := copy_fixture_directory("qwen3.5", tmp_path / "m"), keep_text_model)
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text())["text_config"]))
    assert_equal_without_head(open_checkpoint(directory), open_checkpoint(FIXTURES / "qwen3.5/hf"))


def test_gguf_without_its_head_loads(tmp_path):
    head = dict.fromkeys(name for name in read_gguf_tensors("qwen3.5") if name.startswith("blk.2."))
    actual = open_checkpoint(copy_gguf("qwen3.5", tmp_path / "m.gguf", tensors=head))
    assert_equal_without_head(actual, open_checkpoint(FIXTURES / "qwen3.5/model.gguf"))


def test_incomplete_head_is_rejected(tmp_path):
    directory = copy_fixture_directory("qwen3.5", tmp_path / "m")
    edit_tensors(directory, lambda old: {n: t for n, t in old.items() if n != "mtp.norm.weight"})
    with pytest.raises(Error, match=r"lacks the tensor mtp\.norm\.weight"):
        open_model(directory)


def test_earlier_gguf_layout_equals_the_fused_one(tmp_path):
    stored, tensors = read_gguf_tensors("qwen3.5"), {}
    for fused, first, second, row_count in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate", 320),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 6),
    ):
        data, tensor_type = stored[f"blk.0.{fused}.weight"]
        tensors[f"blk.0.{fused}.weight"] = None
        tensors[f"blk.0.{first}.weight"] = data[:row_count], tensor_type
        tensors[f"blk.0.{second}.weight"] = data[row_count:], tensor_type
    keys = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}
    actual = open_checkpoint(copy_gguf("qwen3.5", tmp_path / "m.gguf", keys, tensors))
    expected = open_checkpoint(FIXTURES / "qwen3.5/model.gguf")
    assert actual.config == expected.config
    assert_same_weights(actual, expected)


def test_random_weights_have_a_head_and_negative_decay_rates():
    weights = open_model(FIXTURES / "qwen3.5/hf", random_weights=True).checkpoint.weights
    assert weights["mtp.input"].shape == (32, 64)
    assert (weights["layers.0.decay_rate"].dequantize() < 0).all()
