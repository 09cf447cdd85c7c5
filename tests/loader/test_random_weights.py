from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from llmrun.core.quant_types import QUANT_TYPES
from llmrun.loader import create_random_checkpoint, open_model
from tests.loader.models import FIXTURES, compute_reference_logits

MODELS = Path(__file__).parents[2] / "models"
# In millions, of the text model without any MTP head: published, or counted by transformers.
PARAMETER_COUNTS = {
    "lfm2-1.2b": 1170,
    "lfm2-8b-a1b": 8340,
    "granite-4.0-h-tiny": 6939,
    "nemotron-3-nano-30b-a3b": 31578,
    "stories-15m": 15,
    "stories-110m": 110,
    "smollm2-135m": 135,
    "smollm2-360m": 362,
    "smollm2-1.7b": 1711,
    "qwen3.5-0.8b": 752,
    "qwen3.5-4b": 4206,
    "qwen3.5-9b": 8954,
    "qwen3.5-27b": 26896,
    "qwen3.5-35b-a3b": 34661,
    "qwen3-30b-a3b": 30532,
    "qwen3-0.6b": 596,
    "ministral-3-3b": 3429,
    "ministral-3-8b": 8490,
    "gpt-oss-20b": 20915,
    "gpt-oss-120b": 116829,
    "glm-4.7-flash": 29943,
    "gemma-3-1b": 1000,
    "gemma-4-e2b": 4629,
    "gemma-4-e4b": 7463,
    "gemma-4-12b": 11907,
    "gemma-4-26b-a4b": 25233,
    "gemma-4-31b": 30697,
    "llama-3.2-1b": 1236,
    "llama-2-7b": 6738,
    "llama-3.1-8b": 8030,
}


@pytest.fixture(scope="module")
def config():
    return replace(open_model(FIXTURES / "llama/hf").checkpoint.config, dim=256, hidden_dim=172)


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.json")), ids=lambda path: path.stem)
def test_bundled_configs_have_the_expected_parameter_counts(path):
    files = open_model(path, random_weights=True)
    weights = files.checkpoint.weights
    count = sum(weights[name].element_count for name in weights if not name.startswith("mtp."))
    assert round(count / 1e6) == PARAMETER_COUNTS[files.name]
    assert files.load_vocabulary() is None


@pytest.mark.parametrize("quant_type", [None, *QUANT_TYPES], ids=lambda e: e and e.name)
def test_weights_preserve_variance_and_are_independent_of_chunking(config, quant_type):
    checkpoint = create_random_checkpoint(
        config, biases=True, head_norms=True, post_norms=True, quant_type=quant_type
    )
    gate, down = checkpoint.weights["layers.0.gate"], checkpoint.weights["layers.0.down"]
    assert (gate.quant_type, down.quant_type) == (quant_type, None)
    for tensor in (gate, down):
        chunks = [tensor.dequantize(0, 1), tensor.dequantize(1, 38), tensor.dequantize(38)]
        np.testing.assert_array_equal(np.concatenate(chunks), tensor.dequantize())
    assert 0.5 < compute_reference_logits(checkpoint, range(8)).std() < 2


def test_weights_differ_by_seed_and_tensor(config):
    def read_gate(seed, layer):
        return (
            create_random_checkpoint(config, seed)
            .weights[f"layers.{layer}.gate"]
            .dequantize()
            .tobytes()
        )

    assert read_gate(0, 0) == read_gate(0, 0)
    assert len({read_gate(0, 0), read_gate(0, 1), read_gate(1, 0)}) == 3
