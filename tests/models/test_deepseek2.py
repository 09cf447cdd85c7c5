import gguf
import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.graph.ops import Attention
from llmrun.loader import open_model
from llmrun.models import build_graph
from tests.loader.models import (
    FIXTURES,
    assert_same_weights,
    copy_fixture_directory,
    copy_gguf,
    edit_tensors,
)

NAME = "glm4-moe-lite"
PLACEHOLDER = np.zeros((32, 64), np.float32)


def assert_equals_fixture(path):
    actual, expected = (open_model(each).checkpoint for each in (path, FIXTURES / NAME / "hf"))
    assert actual.config == expected.config
    assert_same_weights(actual, expected)


def test_cache_has_one_head_with_the_rope_key_and_the_latent():
    graph = build_graph(open_model(FIXTURES / NAME / "hf").checkpoint)
    caches = [op.cache for op in graph.ops if isinstance(op, Attention)]
    assert [(cache.kv_head_count, cache.head_dim) for cache in caches] == [(1, 32 + 64)] * 2


def test_safetensors_mtp_layer_is_skipped(tmp_path):
    modules = "eh_proj", "self_attn.kv_b_proj", "mlp.experts.0.up_proj", "shared_head.head"
    added = {f"model.layers.2.{module}.weight": PLACEHOLDER for module in modules}
    directory = copy_fixture_directory(NAME, tmp_path / "m", num_nextn_predict_layers=1)
    edit_tensors(directory, lambda tensors: tensors | added)
    assert_equals_fixture(directory)


def test_gguf_mtp_layer_is_skipped(tmp_path):
    keys = {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    entry = PLACEHOLDER, gguf.GGMLQuantizationType.F32
    tensors = {f"blk.2.{name}.weight": entry for name in ("nextn.eh_proj", "attn_q_a")}
    assert_equals_fixture(copy_gguf(NAME, tmp_path / "m.gguf", keys, tensors))


def test_extra_decoder_layer_is_rejected(tmp_path):
    with pytest.raises(Error, match=r"model\.layers\.1\..+ does not describe"):
        open_model(copy_fixture_directory(NAME, tmp_path / "m", num_hidden_layers=1))


def test_gguf_without_gating_key_uses_sigmoid_scores(tmp_path):
    keys = {"deepseek2.expert_gating_func": None}
    assert_equals_fixture(copy_gguf(NAME, tmp_path / "m.gguf", keys))


def test_yarn_is_rejected_by_name(tmp_path):
    directory = copy_fixture_directory(
        NAME, tmp_path / "m", rope_scaling={"type": "yarn", "factor": 4}
    )
    with pytest.raises(Error, match="rope_type = 'yarn' is not supported"):
        open_model(directory)
