"""LFM2-VL's layout, and the LFM2 configs that GGUF cannot represent."""

import json

import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.loader import open_model
from llmrun.loader.export import write_model
from tests.loader.models import FIXTURES, assert_same_weights, copy_fixture_directory, edit_tensors


def create_multimodal_directory(directory, text_model_type):
    def nest_tensors(tensors):
        nested = {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
        others = ("vision_tower.vision_model.post_layernorm", "multi_modal_projector.linear_1")
        return nested | {f"model.{module}.weight": np.ones(4, np.float32) for module in others}

    edit_tensors(
        copy_fixture_directory("lfm2", directory, model_type=text_model_type), nest_tensors
    )
    path = directory / "config.json"
    text_config = json.loads(path.read_text())
    path.write_text(json.dumps({"model_type": "lfm2_vl", "text_config": text_config}))
    return directory


def test_multimodal_directory_loads_as_its_text_model(tmp_path):
    actual = open_model(create_multimodal_directory(tmp_path / "m", "lfm2")).checkpoint
    expected = open_model(FIXTURES / "lfm2/hf").checkpoint
    assert actual.config == expected.config
    assert_same_weights(actual, expected)


def test_multimodal_directory_with_another_text_model_is_rejected(tmp_path):
    with pytest.raises(Error, match="text_model_type = 'lfm3' is not supported"):
        open_model(create_multimodal_directory(tmp_path / "m", "lfm3"))


@pytest.mark.parametrize(
    ("key", "value"),
    [("norm_topk_prob", False), ("use_expert_bias", False), ("routed_scaling_factor", 2.5)],
)
def test_routing_that_llama_cpp_would_ignore_is_not_exported(key, value, tmp_path):
    directory = copy_fixture_directory("lfm2-moe", tmp_path / "m", **{key: value})
    with pytest.raises(Error, match=f"GGUF cannot represent .* {key} = "):
        write_model(open_model(directory, random_weights=True), tmp_path / "m.gguf")
