"""A new architecture is one module in `llmrun.models`, with no other edit."""

import pickle
import sys

import gguf
import numpy as np
import pytest

import llmrun.models
from llmrun.loader import open_model
from llmrun.loader.export import write_model
from llmrun.models import build_graph, get_architectures, registry
from tests.loader.models import (
    FIXTURES,
    assert_same_weights,
    compute_reference_logits,
    copy_fixture_directory,
    edit_tensors,
)

LLAMA_LIKE_MODULE = """
from llmrun.models.decoder import DenseDecoder
from llmrun.models.registry import register_architecture

@register_architecture
class Example(DenseDecoder):
    name = "example"
    hf_model_types = {"example": {}}
"""

# A config subclass, and 3-D weights in one layer, which only the safetensors format fuses.
EXPERTS_MODULE = """
from dataclasses import dataclass
from llmrun.core.config import ModelConfig
from llmrun.models.decoder import DenseDecoder
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec

@dataclass(frozen=True)
class ExampleConfig(ModelConfig):
    expert_count: int = 0

@register_architecture
class Example(DenseDecoder):
    name = "example"
    hf_model_types = {"example": {}}

    def parse_hf_config(self, metadata):
        base = super().parse_hf_config(metadata)
        return ExampleConfig(**vars(base), expert_count=metadata.get_int("num_experts"))

    def parse_gguf_config(self, metadata, tensors):
        base = super().parse_gguf_config(metadata, tensors)
        return ExampleConfig(**vars(base), expert_count=metadata.get_int("example_expert_count"))

    def export_gguf_config(self, config):
        return super().export_gguf_config(config) | {"example_expert_count": config.expert_count}

    def get_layer_tensors(self, config, layer):
        specs = super().get_layer_tensors(config, layer)
        if layer == 1:
            shape = (config.expert_count, 5, config.dim)
            specs.append(TensorSpec.from_module("gate_experts", shape, "experts", "FFN_GATE_EXP"))
            specs.append(TensorSpec.from_module("up_experts", shape, "experts", "FFN_UP_EXP"))
        return specs
"""


@pytest.fixture
def install_module(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_ARCHITECTURES", dict(get_architectures()))
    monkeypatch.setattr(llmrun.models, "__path__", [*llmrun.models.__path__, str(tmp_path)])

    def install(source):
        (tmp_path / "example.py").write_text(source)
        get_architectures.cache_clear()

    yield install
    sys.modules.pop("llmrun.models.example", None)
    get_architectures.cache_clear()


def test_llama_like_module_loads_runs_and_exports(install_module, tmp_path):
    install_module(LLAMA_LIKE_MODULE)
    files = open_model(
        copy_fixture_directory("mistral-linear", tmp_path / "m", model_type="example")
    )
    recording = np.load(FIXTURES / "mistral-linear/expected.npz")
    actual = compute_reference_logits(files.checkpoint, recording["tokens"][:32])
    np.testing.assert_allclose(actual[:, recording["ids"]], recording["logits"][:32], atol=1e-4)

    write_model(files, tmp_path / "m.gguf")
    assert open_model(tmp_path / "m.gguf").checkpoint.config == files.checkpoint.config


def test_config_subclass_and_3d_weights_round_trip(install_module, tmp_path):
    install_module(EXPERTS_MODULE)
    directory = copy_fixture_directory(
        "mistral-linear", tmp_path / "m", model_type="example", num_experts=3
    )
    experts = np.random.default_rng(0).integers(-127, 128, (3, 10, 32)).astype(np.float32)
    experts[..., 0] = 127  # so that Q8_0 is lossless
    edit_tensors(directory, lambda old: old | {"model.layers.1.experts.weight": experts})
    source = open_model(directory)
    write_model(source, tmp_path / "m.gguf")
    exported = open_model(tmp_path / "m.gguf").checkpoint

    assert exported.config == source.checkpoint.config
    assert exported.config.expert_count == 3
    stored = {each.name: each for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert stored["blk.1.ffn_up_exps.weight"].shape.tolist() == [32, 5, 3]
    for checkpoint in (source.checkpoint, exported):
        tensor = checkpoint.weights["layers.1.up_experts"]
        assert (tensor.shape, tensor.row_count) == ((3, 5, 32), 15)
        np.testing.assert_array_equal(tensor.dequantize(5, 10), experts[1, 5:])
    random_weights = open_model(directory, random_weights=True).checkpoint.weights
    assert random_weights["layers.1.up_experts"].shape == (3, 5, 32)


@pytest.mark.parametrize("random_weights", [False, True])
def test_origins_are_picklable(random_weights):
    checkpoint = open_model(FIXTURES / "gemma3/hf", random_weights=random_weights).checkpoint
    assert_same_weights(pickle.loads(pickle.dumps(checkpoint.origin))(), checkpoint)
    graph = build_graph(checkpoint)
    rebuild_graph = pickle.loads(pickle.dumps(graph.origin))
    assert len(rebuild_graph().ops) == len(graph.ops)
    assert len(rebuild_graph(name=FIXTURES / "qwen3/hf").ops) < len(graph.ops)
