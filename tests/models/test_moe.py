"""The layouts in which files store experts."""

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

EXPERTS = "model.layers.1.mlp.experts"


def open_checkpoint(path):
    return open_model(path).checkpoint


def pop_experts(tensors, projection):
    return np.stack([tensors.pop(f"{EXPERTS}.{i}.{projection}_proj.weight") for i in range(5)])


def test_fused_safetensors_experts_equal_separate_ones(tmp_path):
    def fuse(tensors):
        gate, up, down = (pop_experts(tensors, name) for name in ("gate", "up", "down"))
        fused = np.concatenate([gate, up], axis=1)
        return tensors | {f"{EXPERTS}.gate_up_proj": fused, f"{EXPERTS}.down_proj": down}

    edit_tensors(directory := copy_fixture_directory("qwen3-moe", tmp_path / "m"), fuse)
    actual, expected = open_checkpoint(directory), open_checkpoint(FIXTURES / "qwen3-moe/hf")
    assert_same_weights(actual, expected)
    rows = (each.weights["layers.1.up_experts"].dequantize(30, 70) for each in (actual, expected))
    np.testing.assert_array_equal(*rows)


def test_fused_gguf_experts_equal_separate_ones(tmp_path):
    path = FIXTURES / "qwen3-moe/model.gguf"
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    names = [f"blk.0.ffn_{name}_exps.weight" for name in ("gate", "up")]
    fused = np.concatenate([stored[name] for name in names], axis=1), gguf.GGMLQuantizationType.BF16
    tensors = dict.fromkeys(names) | {"blk.0.ffn_gate_up_exps.weight": fused}
    fused_path = copy_gguf("qwen3-moe", tmp_path / "m.gguf", tensors=tensors)
    assert_same_weights(open_checkpoint(fused_path), open_checkpoint(path))


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (3, None, r"lacks the tensor .+experts\.3\.up_proj"),
        (3, (16, 32), r"experts\.3\.up_proj\.weight differs from"),
        (5, (32, 32), r"experts\.5\.up_proj\.weight', which its config does not describe"),
    ],
)
def test_missing_extra_or_misshapen_expert_is_rejected(index, shape, message, tmp_path):
    def edit(tensors):
        tensors.pop(name := f"{EXPERTS}.{index}.up_proj.weight", None)
        return tensors | ({name: np.zeros(shape, np.float32)} if shape else {})

    edit_tensors(directory := copy_fixture_directory("qwen3-moe", tmp_path / "m"), edit)
    with pytest.raises(Error, match=message):
        open_model(directory)


def test_dense_layer_equals_experts_that_are_all_the_same(tmp_path):
    def use_first_expert(tensors, modules):
        for projection in ("gate", "up", "down"):
            weight = pop_experts(tensors, projection)[0]
            tensors |= {f"{module}.{projection}_proj.weight": weight for module in modules}
        if len(modules) == 1:
            del tensors["model.layers.1.mlp.gate.weight"]
        return tensors

    sparse = copy_fixture_directory("qwen3-moe", tmp_path / "sparse")
    edit_tensors(sparse, lambda old: use_first_expert(old, [f"{EXPERTS}.{i}" for i in range(5)]))
    keys = {"mlp_only_layers": [1], "intermediate_size": 32}
    dense = copy_fixture_directory("qwen3-moe", tmp_path / "dense", **keys)
    edit_tensors(dense, lambda old: use_first_expert(old, ["model.layers.1.mlp"]))
    logits = (compute_reference_logits(open_checkpoint(path), range(9)) for path in (dense, sparse))
    np.testing.assert_allclose(*logits, atol=1e-9)
    with pytest.raises(Error, match="it has layers without experts"):
        write_model(open_model(dense), tmp_path / "m.gguf")
