"""Granite 4 and Nemotron-H: their exported files, and what their fixtures do not cover."""

import gguf
import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.loader import open_model
from llmrun.loader.export import write_model
from tests.loader.models import (
    FIXTURES,
    assert_same_weights,
    compute_reference_logits,
    copy_fixture_directory,
    copy_gguf,
    edit_tensors,
)


@pytest.mark.parametrize("name", ["granite4-h", "granite4-h-moe", "nemotron3"])
def test_exported_tensors_have_the_shapes_that_llama_cpp_requires(name, tmp_path):
    write_model(open_model(FIXTURES / name / "hf"), tmp_path / "m.gguf")
    actual, expected = (
        {tensor.name: tensor.shape.tolist() for tensor in gguf.GGUFReader(path).tensors}
        for path in (tmp_path / "m.gguf", FIXTURES / name / "model.gguf")
    )
    assert actual == expected


def test_granite_hybrid_with_rope_survives_export(tmp_path):
    files = open_model(
        copy_fixture_directory("granite4-h", tmp_path / "m", position_embedding_type="rope")
    )
    write_model(files, tmp_path / "m.gguf")
    assert open_model(tmp_path / "m.gguf").checkpoint.config == files.checkpoint.config


def test_nemotron_gguf_without_an_rms_epsilon_uses_the_layer_norm_epsilon(tmp_path):
    prefix = "nemotron_h.attention.layer_norm"
    keys = {f"{prefix}_rms_epsilon": None, f"{prefix}_epsilon": 0.25}
    path = copy_gguf("nemotron-h", tmp_path / "m.gguf", keys)
    assert open_model(path).checkpoint.config.norm_eps == 0.25


@pytest.mark.parametrize(
    ("name", "overrides", "feature"),
    [
        ("granite4-h", {"mamba_expand": 4, "mamba_d_head": 32}, "mamba_expand != 2"),
        ("granite4-h", {"layer_types": ["mamba"] * 2}, "no attention layer"),
        ("granite4-h", {"mamba_conv_bias": False}, "mamba_conv_bias = false"),
        ("nemotron3", {"use_conv_bias": False}, "use_conv_bias = false"),
        ("nemotron3", {"hybrid_override_pattern": "ME"}, "no attention layer"),
        ("nemotron3", {"hybrid_override_pattern": "M*E-"}, "both MLP and expert layers"),
        ("nemotron3", {"hybrid_override_pattern": "M*"}, "no MLP or expert layer"),
    ],
)
def test_model_that_gguf_cannot_represent_is_not_exported(name, overrides, feature, tmp_path):
    files = open_model(
        copy_fixture_directory(name, tmp_path / "m", **overrides), random_weights=True
    )
    with pytest.raises(Error, match=f"it has {feature}"):
        write_model(files, tmp_path / "m.gguf")


def test_convolution_without_a_bias_equals_one_with_a_zero_bias(tmp_path):
    name = "model.layers.0.mamba.conv1d.bias"
    without_bias = copy_fixture_directory("granite4-h", tmp_path / "none", mamba_conv_bias=False)
    edit_tensors(without_bias, lambda tensors: {n: t for n, t in tensors.items() if n != name})
    zero_bias = copy_fixture_directory("granite4-h", tmp_path / "zero")
    edit_tensors(zero_bias, lambda tensors: tensors | {name: np.zeros_like(tensors[name])})
    actual, expected = (
        compute_reference_logits(open_model(directory).checkpoint, range(8))
        for directory in (without_bias, zero_bias)
    )
    np.testing.assert_array_equal(actual, expected)


def test_decay_rates_of_the_wrong_length_are_rejected(tmp_path):
    directory, name = (
        copy_fixture_directory("granite4-h", tmp_path / "m"),
        "model.layers.0.mamba.A_log",
    )
    edit_tensors(directory, lambda tensors: tensors | {name: tensors[name][:3]})
    with pytest.raises(Error, match=r"A_log has shape \[3\]"):
        open_model(directory)


def test_random_weights_have_negative_decay_rates():
    weights = open_model(FIXTURES / "nemotron3/hf", random_weights=True).checkpoint.weights
    assert (weights["layers.0.decay_rate"].dequantize() < 0).all()


def test_mtp_head_is_skipped_in_a_directory(tmp_path):
    directory = copy_fixture_directory("nemotron3", tmp_path / "m", num_nextn_predict_layers=1)
    head = {"mtp.layers.0.eh_proj.weight": np.ones((32, 64), np.float32)}
    edit_tensors(directory, lambda tensors: tensors | head)
    expected = open_model(FIXTURES / "nemotron3/hf").checkpoint
    assert_same_weights(open_model(directory).checkpoint, expected)


def test_mtp_head_is_skipped_in_gguf(tmp_path):
    values = {
        "block_count": 5,
        "nextn_predict_layers": 1,
        "attention.head_count_kv": [0, 0, 2, 0, 2],
        "feed_forward_length": [0, 32, 0, 32, 32],
    }
    keys = {f"nemotron_h_moe.{key}": value for key, value in values.items()}
    entry = np.ones((32, 64), np.float32), gguf.GGMLQuantizationType.F32
    head = dict.fromkeys(["blk.4.nextn.eh_proj.weight", "blk.4.attn_output.weight"], entry)
    actual = open_model(copy_gguf("nemotron3", tmp_path / "m.gguf", keys, head)).checkpoint
    expected = open_model(FIXTURES / "nemotron3/model.gguf").checkpoint
    assert actual.config == expected.config
    assert_same_weights(actual, expected)
