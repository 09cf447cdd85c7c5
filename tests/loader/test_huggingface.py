import json

import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.loader import open_model
from tests.loader.models import FIXTURES, assert_same_weights, copy_fixture_directory, edit_tensors


def load_config(path, **kwargs):
    return open_model(path, **kwargs).checkpoint.config


@pytest.mark.parametrize("name", ["llama3", "mistral-linear", "qwen2-yarn", "phi3-longrope-long"])
def test_legacy_rope_keys_give_the_same_config(name, tmp_path):
    original = FIXTURES / name / "hf"
    scaling = json.loads((original / "config.json").read_text())["rope_parameters"]
    top_level = {k: scaling.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in scaling}
    scaling["type"] = scaling.pop("rope_type").replace("longrope", "su")
    old = copy_fixture_directory(
        name, tmp_path / "m", ["rope_parameters", "layer_types"], rope_scaling=scaling, **top_level
    )
    assert load_config(old) == load_config(original)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_multimodal_gemma_loads_only_its_text_model(prefix, tmp_path):
    directory = copy_fixture_directory(
        "gemma3",
        tmp_path / "m",
        ["rope_parameters", "layer_types", "tie_word_embeddings"],
        rope_theta=1e5,
        rope_local_base_freq=2e3,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    text = json.loads((directory / "config.json").read_text())
    ignored = {"rms_norm_eps": 1.0, "attention_bias": True, "sliding_window_pattern": 2}
    multimodal = {"model_type": "gemma3", "text_config": text, **ignored}
    (directory / "config.json").write_text(json.dumps(multimodal))
    vision = {"vision_tower.patch.weight": np.zeros((2, 2, 2, 2), np.int64)}
    edit_tensors(directory, lambda old: {k.replace("model.", prefix): old[k] for k in old} | vision)

    actual, expected = (
        open_model(directory).checkpoint,
        open_model(FIXTURES / "gemma3/hf").checkpoint,
    )
    assert actual.config == expected.config
    assert_same_weights(actual, expected)


def test_query_pre_attn_scalar_sets_the_attention_scale(tmp_path):
    directory = copy_fixture_directory("gemma3", tmp_path / "m", query_pre_attn_scalar=64)
    assert load_config(directory).attention_scale == 1 / 8


def test_mistral_layer_types_select_the_sliding_layers(tmp_path):
    layer_types = ["full_attention", "sliding_attention"]
    directory = copy_fixture_directory("mistral-linear", tmp_path / "m", layer_types=layer_types)
    assert load_config(directory).windows == (None, 200)


def test_longrope_factors_depend_on_the_context():
    directory = FIXTURES / "phi3-longrope-long/hf"
    assert load_config(directory).context == 64
    assert load_config(directory).ropes[0].freq_factors[-1] == 1.5
    assert load_config(directory, context=65).ropes[0].freq_factors[-1] == 12


def test_yarn_factor_extends_the_maximum_context(tmp_path):
    directory = copy_fixture_directory("qwen2-yarn", tmp_path / "m", max_position_embeddings=256)
    assert load_config(directory).context == 256
    assert load_config(directory, context=1024).context == 1024
    with pytest.raises(Error, match=r"1,025 .* 1,024"):
        load_config(directory, context=1025)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "mamba"}, "model_type = 'mamba' is not supported"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"num_key_value_heads": 3}, "4 heads are not a multiple of 3"),
        ({"hidden_size": "32"}, "hidden_size must be an integer"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
        ({"num_hidden_layers": 10**9}, "must be from 1 to 1,024"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has the tensor 'model.layers.1."),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"vocab_size": 300}, r"shape \[272, 32\], but the config requires \[300, 32\]"),
    ],
)
def test_invalid_or_unsupported_config_is_rejected_by_name(overrides, message, tmp_path):
    with pytest.raises(Error, match=message):
        open_model(copy_fixture_directory("qwen3", tmp_path / "m", **overrides))


def test_unsupported_tensor_type_is_rejected_by_name(tmp_path):
    directory = copy_fixture_directory("qwen3", tmp_path / "m")
    edit_tensors(directory, lambda old: old | {"model.norm.weight": np.ones(32, np.int8)})
    with pytest.raises(Error, match=r"'model.norm.weight' has type 'I8'"):
        open_model(directory)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_float_rows_keep_their_stored_dtype(dtype, tmp_path):
    directory = copy_fixture_directory("qwen3", tmp_path / "m")
    stored = np.random.default_rng(0).normal(size=(272, 32)).astype(dtype)
    edit_tensors(directory, lambda old: old | {"model.embed_tokens.weight": stored})
    rows = open_model(directory).checkpoint.embedding.read(3, 9)
    np.testing.assert_array_equal(rows, stored[3:9], strict=True)


def test_missing_shard_error_names_the_file(tmp_path):
    directory = copy_fixture_directory("llama", tmp_path / "m")
    (shard,) = directory.glob("model-00002-*")
    shard.unlink()
    with pytest.raises(Error, match=f"{shard.name}: No such file"):
        open_model(directory)


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{outside}", "..", "a\0b", 7])
def test_shard_outside_the_directory_is_rejected(shard, tmp_path):
    outside = tmp_path / "outside.safetensors"
    directory = copy_fixture_directory("qwen3", tmp_path / "m")
    (directory / "model.safetensors").rename(outside)
    index = {"weight_map": {"w": str(outside) if shard == "{outside}" else shard}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(Error, match="outside its directory"):
        open_model(directory)


def test_pickled_weights_are_rejected(tmp_path):
    directory = copy_fixture_directory("qwen3", tmp_path / "m")
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(Error, match="pickled"):
        open_model(directory)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_with_bom_and_crlf_is_read(encoding, tmp_path):
    directory = copy_fixture_directory("qwen3", tmp_path / "modèle [1]")
    text = json.dumps(json.loads((directory / "config.json").read_text()), indent=1)
    (directory / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert load_config(directory) == load_config(FIXTURES / "qwen3/hf")


@pytest.mark.parametrize("changed_row", [None, 0, 271])
def test_stored_lm_head_is_tied_only_if_it_equals_the_embedding(changed_row, tmp_path, monkeypatch):
    monkeypatch.setattr("llmrun.loader.huggingface._COMPARISON_CHUNK_SIZE", 1000)
    directory = copy_fixture_directory("qwen3", tmp_path / "m")
    lm_head = open_model(directory).checkpoint.embedding.dequantize()
    if changed_row is not None:
        lm_head[changed_row, 5] += 1
    edit_tensors(directory, lambda old: old | {"lm_head.weight": lm_head})
    checkpoint = open_model(directory).checkpoint
    np.testing.assert_array_equal(checkpoint.lm_head.dequantize(), lm_head)
    assert (checkpoint.lm_head is checkpoint.embedding) == (changed_row is None)
    assert checkpoint.config.tie_word_embeddings == (changed_row is None)


def test_tied_model_can_store_only_lm_head(tmp_path):
    directory = copy_fixture_directory("qwen3", tmp_path / "m")
    edit_tensors(
        directory, lambda old: {k.replace("model.embed_tokens", "lm_head"): old[k] for k in old}
    )
    expected = open_model(FIXTURES / "qwen3/hf").checkpoint
    assert_same_weights(open_model(directory).checkpoint, expected)


@pytest.mark.parametrize("has_base_model", [True, False])
def test_peft_adapter_is_rejected_by_name(has_base_model, tmp_path):
    directory = copy_fixture_directory("qwen3", tmp_path / "m") if has_base_model else tmp_path
    (directory / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(Error, match=r"PEFT adapter \(adapter_config.json\)"):
        open_model(directory)
