"""Each key that changes transformers' or llama.cpp's output is applied, or rejected by name.

The last three tests fail if either library defines a key that the tables here do not classify.
They cover the dense decoders, and tests/loader/families has the other families'.
"""

import json
import os
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.loader import SamplingDefaults, open_model
from llmrun.loader.export import write_model
from tests.loader.models import (
    FAMILIES,
    FIXTURES,
    compute_reference_logits,
    copy_fixture_directory,
    copy_gguf,
)

CONFIG_VARIANTS = json.loads((FIXTURES / "config_variants.json").read_text())
ALL_CONFIG_VARIANTS = {
    f"{variant['fixture']}-{name}": (path, name, variant)
    for path in sorted(FIXTURES.glob("**/config_variants.json"))
    for name, variant in json.loads(path.read_text()).items()
}
TRANSFORMERS_KEYS = json.loads((FIXTURES / "transformers_keys.json").read_text())

# (fixture, key, rejected value, neutral value)
REJECTED_CONFIG_KEYS = [
    ("qwen3", "attention_chunk_size", 8, None),
    ("qwen3", "hidden_act", "gelu", "silu"),
    ("qwen3", "is_causal", False, True),
    ("qwen3", "kv_sharing_modes", ["reuse", "reuse"], None),
    ("qwen3", "partial_rotary_factor", 0.5, 1.0),
    ("qwen3", "per_layer_config", {"0": {"rms_norm_eps": 1.0}}, {}),
    ("qwen3", "quantization_config", {"quant_method": "fp8"}, None),
    ("qwen3", "rope_parameters", {"full_attention": {"rope_theta": 5.0}}, None),
    ("qwen3", "transformers_weights", "other.safetensors", "model.safetensors"),
    ("mistral-linear", "layer_types", ["chunked_attention"] * 2, None),
    ("gemma3", "attn_logit_softcapping", 50.0, None),
    ("gemma3", "hidden_activation", "gelu", "gelu_pytorch_tanh"),
    ("gemma3", "is_causal", False, True),
    ("gemma3", "partial_rotary_factor", 0.5, 1.0),
    ("gemma3", "use_bidirectional_attention", True, False),
]
CONFIG_KEYS_CHECKED_AGAINST_SHAPES = {
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "vocab_size",
}
CONFIG_KEYS_WITHOUT_EFFECT_ON_LOGITS = {
    *("architectures", "bos_token_id", "chunk_size_feed_forward", "dtype", "eos_token_id"),
    *("id2label", "is_encoder_decoder", "label2id", "output_hidden_states", "problem_type"),
    *("return_dict", "transformers_version"),
}

# (generation_config.json, the resulting fields of SamplingDefaults)
APPLIED_GENERATION_KEYS = [
    ({}, {}),
    ({"temperature": 0.6, "top_p": 0.95, "top_k": 20}, dict(temperature=0.6, top_p=0.95, top_k=20)),
    ({"do_sample": False, "temperature": 0.6, "typical_p": 0.5}, dict(temperature=0)),
    ({"repetition_penalty": 1.05, "min_p": 0.1}, dict(repeat_penalty=1.05, min_p=0.1)),
    ({"presence_penalty": 1.5}, dict(presence_penalty=1.5)),
    ({"frequency_penalty": -1}, dict(frequency_penalty=-1)),
    ({"top_k": 0, "top_p": 0}, dict(top_p=0)),
    ({"top_k": -1, "temperature": None}, {}),
    ({"suppress_tokens": [9, 3, 5000]}, dict(suppressed_token_ids=(3, 9))),
    ({"bad_words_ids": [[7], [2]], "eos_token_id": 2}, dict(suppressed_token_ids=(7,))),
    ({"stop_strings": "END"}, dict(stop=("END",))),
    ({"stop_strings": ["a", "b"]}, dict(stop=("a", "b"))),
    ({"max_new_tokens": 5, "max_length": 100}, dict(max_tokens=5)),
    ({"max_length": 100}, dict(max_sequence_length=100)),
    ({"max_length": 20}, {}),
    ({"max_length": 1024}, {}),
]
# (key, rejected value, neutral value)
REJECTED_GENERATION_KEYS = [
    ("bad_words_ids", [[3, 4]], []),
    ("begin_suppress_tokens", [3], []),
    ("constraints", [{}], None),
    ("dola_layers", "high", None),
    ("encoder_no_repeat_ngram_size", 2, 0),
    ("encoder_repetition_penalty", 1.2, 1.0),
    ("epsilon_cutoff", 3e-4, 0.0),
    ("eta_cutoff", 3e-4, 0.0),
    ("exponential_decay_length_penalty", [5, 1.1], None),
    ("force_words_ids", [[3]], None),
    ("forced_bos_token_id", 0, None),
    ("forced_eos_token_id", 2, None),
    ("guidance_scale", 1.5, 1.0),
    ("max_time", 1.0, None),
    ("min_length", 10, 0),
    ("min_new_tokens", 1, 0),
    ("no_repeat_ngram_size", 3, 0),
    ("num_beams", 4, 1),
    ("num_return_sequences", 2, 1),
    ("penalty_alpha", 0.6, 0),
    ("repetition_penalty", 0, None),
    ("sequence_bias", [[[3], -1.0]], None),
    ("suppress_tokens", ["a"], []),
    ("temperature", -1, None),
    ("token_healing", True, False),
    ("top_h", 0.4, None),
    ("top_p", "high", None),
    ("typical_p", 0.9, 1.0),
    ("watermarking_config", {"bias": 2.0}, None),
]
GENERATION_KEYS_WITHOUT_EFFECT = {
    # Beam search only
    *("diversity_penalty", "early_stopping", "length_penalty", "low_memory", "num_beam_groups"),
    # Speculative decoding
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight"),
    *("assistant_lookbehind", "is_assistant", "max_matching_ngram_size", "num_assistant_tokens"),
    *("num_assistant_tokens_schedule", "prompt_lookup_num_tokens", "speculation_type"),
    *("target_lookbehind", "use_mtp"),
    # Execution
    *("cache_config", "cache_implementation", "compile_config", "continuous_batching_config"),
    *("disable_compile", "max_cache_len", "prefill_chunk_size", "use_cache"),
    # The format of the return value
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values"),
    *("bos_token_id", "decoder_start_token_id", "pad_token_id", "transformers_version"),
}

# (GGUF keys under general.sampling, the resulting fields of SamplingDefaults)
APPLIED_GGUF_SAMPLING_KEYS = [
    ({"temp": 0.6, "top_p": 0.95, "top_k": 20}, dict(temperature=0.6, top_p=0.95, top_k=20)),
    ({"min_p": 0.15}, dict(min_p=0.15)),
    ({"penalty_repeat": 1.05}, dict(repeat_penalty=1.05)),
    ({"penalty_repeat": 1.05, "penalty_last_n": -1}, dict(repeat_penalty=1.05)),
    ({"penalty_repeat": 1.05, "penalty_last_n": 0}, {}),
    ({"penalty_repeat": 1.0, "penalty_last_n": 64}, dict(repeat_penalty=1)),
    ({"xtc_threshold": 0.2, "mirostat_tau": 4.0, "mirostat_eta": 0.2}, {}),
]
# (key, rejected value, neutral value)
REJECTED_GGUF_KEYS = [
    ("general.sampling.mirostat", 2, 0),
    ("general.sampling.penalty_last_n", 64, 1024),
    ("general.sampling.sequence", "temperature;top_k", None),
    ("general.sampling.xtc_probability", 0.5, 0.0),
    ("general.type", "adapter", "model"),
    ("prism.hadamard.version", 1, None),
    ("qwen2.attention.causal", False, True),
    ("qwen2.attention.clamp_kqv", 8.0, 0.0),
    ("qwen2.attention.key_length_swa", 4, 8),
    ("qwen2.attention.max_alibi_bias", 8.0, 0.0),
    ("qwen2.attention.scale", 0.5, 8**-0.5),
    ("qwen2.attention.value_length", 4, 8),
    ("qwen2.attention.value_length_swa", 4, 8),
    ("qwen2.attn_logit_softcapping", 50.0, 0.0),
    ("qwen2.classifier_free_guidance", True, False),
    ("qwen2.embedding_length_out", 16, 32),
    ("qwen2.expert_count", 8, 0),
    ("qwen2.nextn_predict_layers", 1, 0),
    ("qwen2.rope.dimension_count_swa", 4, 8),
    ("qwen2.rope.scaling.alpha", 1000.0, 0.0),
    ("qwen2.rope.scaling.yarn_ext_factor", 0.5, 1.0),
    ("qwen2.rope.scaling.yarn_log_multiplier", 0.1, 0.0),
]
# (fixture, key, value): each must change the config.
APPLIED_GGUF_KEYS = [
    ("gemma3", "attention.layer_norm_rms_epsilon", 0.01),
    ("gemma3", "attention.sliding_window", 8),
    ("gemma3", "attention.sliding_window_pattern", 2),
    ("gemma3", "context_length", 512),
    ("gemma3", "final_logit_softcapping", 7.0),
    ("gemma3", "rope.freq_base", 500.0),
    ("gemma3", "rope.freq_base_swa", 500.0),
    ("gemma3", "rope.scaling.factor", 3.0),
    ("gemma3", "rope.scaling.type", "none"),
    ("phi3", "rope.dimension_count", 8),
    ("phi3", "rope.scale_linear", 2.0),
    ("qwen2-yarn", "rope.scaling.attn_factor", 0.5),
    ("qwen2-yarn", "rope.scaling.original_context_length", 32),
]
GGUF_KEYS_CHECKED_AGAINST_SHAPES = {
    *("attention.head_count", "attention.head_count_kv", "attention.key_length", "block_count"),
    *("embedding_length", "feed_forward_length", "vocab_size"),
}
# Keys for experts, classifier heads, multi-axis RoPE, audio models, or display only.
GGUF_KEYS_WITHOUT_EFFECT = re.compile(
    r"expert_(used|group)_\w+|classifier\..+|decision\..+|pooling_type|rope\.section_order"
    r"|features_length|posnet\..+|convnext\..+|rope\.scaling\.finetuned|general\.name|tokenizer\..+"
)


def collect_rows(table_name):
    return [row for family in FAMILIES.values() for row in getattr(family, table_name)]


def assert_only_neutral_value_opens(key, rejected_value, neutral_value, create_model):
    open_model(create_model("neutral", {key: neutral_value}))
    with pytest.raises(Error, match=rf": {re.escape(key)} (=|must be) "):
        open_model(create_model("rejected", {key: rejected_value}))


def copy_with_generation_config(directory, values):
    (copy_fixture_directory("qwen3", directory) / "generation_config.json").write_text(
        json.dumps(values)
    )
    return directory


@pytest.mark.parametrize("case", ALL_CONFIG_VARIANTS)
def test_config_variant_gives_transformers_logits(case, tmp_path):
    path, name, variant = ALL_CONFIG_VARIANTS[case]
    fixture = variant["fixture"]
    directory = copy_fixture_directory(
        fixture, tmp_path / "m", variant.get("drop", ()), **variant["set"]
    )
    recording = np.load(FIXTURES / fixture / "expected.npz")
    checkpoint = open_model(directory, context=64).checkpoint
    actual = compute_reference_logits(checkpoint, recording["tokens"][:64])[60:, recording["ids"]]
    np.testing.assert_allclose(actual, np.load(path.with_suffix(".npz"))[name], atol=1e-4)


@pytest.mark.parametrize(
    ("fixture", "key", "rejected", "neutral"),
    REJECTED_CONFIG_KEYS + collect_rows("rejected_config_keys"),
)
def test_unsupported_config_key_is_rejected_by_name(fixture, key, rejected, neutral, tmp_path):
    assert_only_neutral_value_opens(
        key,
        rejected,
        neutral,
        lambda name, keys: copy_fixture_directory(fixture, tmp_path / name, **keys),
    )


@pytest.mark.parametrize(("values", "fields"), APPLIED_GENERATION_KEYS)
def test_generation_config_is_applied_and_survives_export(values, fields, tmp_path):
    files = open_model(copy_with_generation_config(tmp_path / "m", values))
    assert files.defaults == SamplingDefaults(**fields)
    write_model(files, tmp_path / "m.gguf")
    assert open_model(tmp_path / "m.gguf").defaults == files.defaults


def test_export_uses_llama_cpp_sampling_keys(tmp_path):
    values = {"min_p": 0.5, "repetition_penalty": 1.25, "suppress_tokens": [3]}
    write_model(
        open_model(copy_with_generation_config(tmp_path / "m", values)), tmp_path / "m.gguf"
    )
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert fields[gguf.Keys.General.SAMPLING_MIN_P].contents() == 0.5
    assert fields[gguf.Keys.General.SAMPLING_PENALTY_REPEAT].contents() == 1.25
    assert fields[gguf.Keys.General.SAMPLING_PENALTY_LAST_N].contents() == 1024
    suppressed = fields["tokenizer.ggml.suppress_tokens"]
    assert (suppressed.contents(), suppressed.types[1]) == ([3], gguf.GGUFValueType.INT32)


def test_config_json_supplies_defaults_only_without_generation_config(tmp_path):
    directory = copy_fixture_directory("qwen3", tmp_path / "m", repetition_penalty=1.2)
    assert open_model(directory).defaults == SamplingDefaults()
    (directory / "generation_config.json").unlink()
    assert open_model(directory).defaults == SamplingDefaults(repeat_penalty=1.2)


@pytest.mark.parametrize(("key", "rejected", "neutral"), REJECTED_GENERATION_KEYS)
def test_unsupported_generation_key_is_rejected_by_name(key, rejected, neutral, tmp_path):
    assert_only_neutral_value_opens(
        key,
        rejected,
        neutral,
        lambda name, keys: copy_with_generation_config(tmp_path / name, keys),
    )


@pytest.mark.parametrize(("values", "fields"), APPLIED_GGUF_SAMPLING_KEYS)
def test_gguf_sampling_key_is_applied(values, fields, tmp_path):
    keys = {f"general.sampling.{key}": value for key, value in values.items()}
    files = open_model(copy_gguf("qwen3", tmp_path / "m.gguf", keys))
    assert files.defaults == SamplingDefaults(**fields)


@pytest.mark.parametrize(
    ("fixture", "key", "value"), APPLIED_GGUF_KEYS + collect_rows("applied_gguf_keys")
)
def test_gguf_hyperparameter_changes_the_config(fixture, key, value, tmp_path):
    original = open_model(FIXTURES / fixture / "model.gguf").checkpoint.config
    path = copy_gguf(fixture, tmp_path / "m.gguf", {f"{original.family}.{key}": value})
    assert open_model(path).checkpoint.config != original


@pytest.mark.parametrize(("key", "rejected", "neutral"), REJECTED_GGUF_KEYS)
def test_unsupported_gguf_key_is_rejected_by_name(key, rejected, neutral, tmp_path):
    def create_model(name, keys):
        keys = {"general.sampling.penalty_repeat": 1.1, **keys}
        return copy_gguf("qwen2-yarn", tmp_path / f"{name}.gguf", keys)

    assert_only_neutral_value_opens(key, rejected, neutral, create_model)


@pytest.mark.parametrize(
    ("fixture", "key", "rejected", "neutral"), collect_rows("rejected_gguf_keys")
)
def test_unsupported_family_gguf_key_is_rejected_by_name(fixture, key, rejected, neutral, tmp_path):
    family = open_model(FIXTURES / fixture / "model.gguf").checkpoint.config.family
    assert_only_neutral_value_opens(
        f"{family}.{key}",
        rejected,
        neutral,
        lambda name, keys: copy_gguf(fixture, tmp_path / f"{name}.gguf", keys),
    )


def test_every_fixture_with_recorded_keys_belongs_to_a_family():
    recorded = {path.parent.name for path in FIXTURES.glob("*/config_keys.json")}
    assert recorded == set(collect_rows("fixtures"))


@pytest.mark.parametrize("family_name", ["dense", *FAMILIES])
def test_every_transformers_config_key_is_classified(family_name):
    classified = {key for variant in CONFIG_VARIANTS.values() for key in variant["set"]}
    classified |= {key for _, key, _, _ in REJECTED_CONFIG_KEYS}
    classified |= CONFIG_KEYS_CHECKED_AGAINST_SHAPES | CONFIG_KEYS_WITHOUT_EFFECT_ON_LOGITS
    keys = set(TRANSFORMERS_KEYS["config"])
    if family := FAMILIES.get(family_name):
        paths = [FIXTURES / fixture / "config_keys.json" for fixture in family.fixtures]
        keys = {key for path in paths for key in json.loads(path.read_text())}
        variants = [
            v for _, _, v in ALL_CONFIG_VARIANTS.values() if v["fixture"] in family.fixtures
        ]
        classified |= {key for variant in variants for key in variant["set"]}
        classified |= {key for _, key, _, _ in family.rejected_config_keys}
        classified |= {*family.config_keys_checked_against_shapes}
        classified |= {*family.config_keys_without_effect}
    assert keys - classified == set()


def test_every_transformers_generation_key_is_classified():
    classified = {key for values, _ in APPLIED_GENERATION_KEYS for key in values}
    classified |= {key for key, _, _ in REJECTED_GENERATION_KEYS} | GENERATION_KEYS_WITHOUT_EFFECT
    assert set(TRANSFORMERS_KEYS["generation_config"]) - classified == set()


@pytest.mark.parametrize("family_name", ["dense", *FAMILIES])
def test_every_llama_cpp_key_is_classified(family_name):
    if not os.environ.get("LLMRUN_LLAMA_CPP"):
        pytest.skip("LLMRUN_LLAMA_CPP does not name llama.cpp's source directory")
    source = Path(os.environ["LLMRUN_LLAMA_CPP"], "src")
    key_table = (source / "llama-arch.cpp").read_text()
    names = dict(re.findall(r'\{ *(LLM_KV_\w+), +"(?:%s\.)?([^"]+)"', key_table))
    code = re.search(r"(?s)::load_hparams\(.*?\n}", (source / "llama-model.cpp").read_text())[0]
    family = FAMILIES.get(family_name)
    dense_sources = ("llama", "qwen2", "qwen3", "gemma3", "phi3")
    for architecture in family.llama_cpp_sources if family else dense_sources:
        code += (source / "models" / f"{architecture}.cpp").read_text()
    keys = {names[constant] for constant in re.findall(r"LLM_KV_\w+", code)}
    keys |= {name for name in names.values() if name.startswith("general.sampling.")}
    assert {"rope.freq_base", "general.sampling.min_p"} <= keys

    classified = {f"general.sampling.{k}" for each, _ in APPLIED_GGUF_SAMPLING_KEYS for k in each}
    classified |= {key.removeprefix("qwen2.") for key, _, _ in REJECTED_GGUF_KEYS}
    classified |= {key for _, key, _ in APPLIED_GGUF_KEYS} | GGUF_KEYS_CHECKED_AGAINST_SHAPES
    if family:
        classified |= {row[1] for row in [*family.rejected_gguf_keys, *family.applied_gguf_keys]}
        classified |= {*family.gguf_keys_checked_against_shapes, *family.gguf_keys_without_effect}
    assert {
        key for key in keys - classified if not GGUF_KEYS_WITHOUT_EFFECT.fullmatch(key)
    } == set()
