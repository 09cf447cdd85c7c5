import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from llmrun.core.errors import Error
from llmrun.loader import open_model
from llmrun.models import get_architecture
from tests.loader.models import (
    FIXTURE_NAMES,
    FIXTURES,
    assert_same_weights,
    copy_fixture_directory,
    copy_gguf,
)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_converted_gguf_matches_source_directory(name):
    converted, source = (open_model(FIXTURES / name / f).checkpoint for f in ("model.gguf", "hf"))
    assert converted.weights.keys() == source.weights.keys()
    for spec in get_architecture(source.config.family).iterate_tensor_specs(source.config):
        actual, expected = (each.weights[spec.name].dequantize() for each in (converted, source))
        # The converter computes some parameters, such as -exp(A_log), in float32.
        tolerance = 2**-22 if spec.tensor_kind == "parameter" else 0
        np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=spec.name, strict=True)
    # The converter drops some windows, and computes Llama 3's freq_factors in float32.
    assert replace(converted.config, windows=(), ropes=()) == replace(
        source.config, windows=(), ropes=()
    )
    assert name == "llama3" or converted.config.ropes == source.config.ropes


def test_sharded_model_opens_from_any_shard(tmp_path):
    copy_gguf("llama3", tmp_path / "m.gguf", split_max_tensors=8)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3
    for shard in shards:
        files = open_model(shard)
        assert (files.name, files.paths) == ("m", tuple(shards))
        assert_same_weights(files.checkpoint, open_model(FIXTURES / "llama3/hf").checkpoint)

    renamed = shards[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(Error, match=f"{shards[1].name}: No such file"):
        open_model(shards[0])
    with pytest.raises(Error, match="shard 2 of 3"):
        open_model(renamed)


def test_custom_alignment_is_applied(tmp_path):
    path = copy_gguf("qwen3", tmp_path / "m.gguf", {"general.alignment": 4096})
    assert_same_weights(open_model(path).checkpoint, open_model(FIXTURES / "qwen3/hf").checkpoint)


def test_fused_tensor_can_be_quantized_in_one_layer(tmp_path):
    values = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    blocks = gguf.quantize(values, Type.Q5_1)
    path = copy_gguf(
        "phi3", tmp_path / "m.gguf", {}, {"blk.1.attn_qkv.weight": (blocks, Type.Q5_1)}
    )
    weights = open_model(path).checkpoint.weights
    first, second = weights["layers.0.key"], weights["layers.1.key"]
    assert (first.dtype_name, second.dtype_name) == ("BF16", "Q5_1")
    expected = gguf.dequantize(blocks, Type.Q5_1)[32:48]
    np.testing.assert_array_equal(second.dequantize(), expected)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba' is not supported"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count = 8 is not supported"),
        ({"llama.rope.scaling.type": "cubic"}, {}, "'cubic' is not supported"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count must be an integer"),
        ({"llama.block_count": None}, {}, "llama.block_count must be .* missing"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({}, {"blk.0.extra.weight": (np.ones(4, "f4"), Type.F32)}, "'blk.0.extra.weight'"),
        ({}, {"output.weight": (np.ones((2, 84), "u1"), Type.Q2_K)}, "has type Q2_K"),
        ({}, {"rope_freqs.weight": (np.zeros(8, "f4"), Type.F32)}, "8 positive numbers"),
    ],
)
def test_unsupported_metadata_and_tensors_are_rejected_by_name(keys, tensors, message, tmp_path):
    with pytest.raises(Error, match=message):
        open_model(copy_gguf("llama3", tmp_path / "m.gguf", keys, tensors))


def test_big_endian_file_is_rejected(tmp_path):
    path = copy_gguf("llama3", tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(Error, match="big-endian"):
        open_model(path)


def test_gguf_converted_with_fuse_qkv_matches_source_directory():
    path = FIXTURES / "llama/fused-qkv.gguf"
    assert "blk.0.attn_qkv.bias" in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    fused, source = open_model(path).checkpoint, open_model(FIXTURES / "llama/hf").checkpoint
    assert fused.config == source.config
    assert_same_weights(fused, source)


@pytest.mark.parametrize("name", ["llama", "qwen2-yarn", "qwen3", "gemma3"])
def test_one_layer_can_have_fused_qkv_weights_with_separate_biases(name, tmp_path):
    stored = {each.name: each for each in gguf.GGUFReader(FIXTURES / name / "model.gguf").tensors}
    names = [f"blk.1.attn_{letter}.weight" for letter in "qkv"]
    fused = np.concatenate([stored[each].data for each in names])
    tensors = dict.fromkeys(names) | {"blk.1.attn_qkv.weight": (fused, Type.BF16)}
    actual = open_model(copy_gguf(name, tmp_path / "m.gguf", {}, tensors)).checkpoint
    assert_same_weights(actual, open_model(FIXTURES / name / "hf").checkpoint)


def test_phi3_can_have_separate_qkv_weights(tmp_path):
    source = open_model(FIXTURES / "phi3/hf").checkpoint
    tensors = {"blk.0.attn_qkv.weight": None} | {
        f"blk.0.attn_{name[0]}.weight": (source.weights[f"layers.0.{name}"].dequantize(), Type.F32)
        for name in ("query", "key", "value")
    }
    actual = open_model(copy_gguf("phi3", tmp_path / "m.gguf", {}, tensors)).checkpoint
    assert_same_weights(actual, source)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 1.1386),
        ({"yarn_attn_factor": 0.8782}, 1.1386),  # DeepSeek-R1-0528-Qwen3-8B, converted
        ({"yarn_attn_factor": 0.8782, "yarn_truncate": True}, 1.1386),
        ({"attn_factor": 0.5}, 0.5693),
    ],
)
def test_yarn_attention_factor_matches_llama_cpp(keys, expected, tmp_path):
    keys = {f"qwen2.rope.scaling.{key}": value for key, value in keys.items()}
    config = open_model(copy_gguf("qwen2-yarn", tmp_path / "m.gguf", keys)).checkpoint.config
    assert config.global_rope.attention_factor == pytest.approx(expected, abs=1e-4)


def test_yarn_file_from_version_0_1_0_keeps_its_attention_factor(tmp_path):
    """The file is `llmrun quantize` of the directory below, at version 0.1.0."""
    config = json.loads((FIXTURES / "qwen3-yarn-options/hf/config.json").read_text())
    parameters = config["rope_parameters"] | {"attention_factor": 1.1}
    source = copy_fixture_directory(
        "qwen3-yarn-options", tmp_path / "m", rope_parameters=parameters
    )
    actual = open_model(FIXTURES / "released/yarn-0.1.0.gguf").checkpoint.config
    assert actual.global_rope.attention_factor == np.float32(1.1)
    assert actual == open_model(source).checkpoint.config
