import gguf
import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.core.quant_types import MXFP4
from llmrun.loader import create_random_checkpoint, open_model
from llmrun.loader.export import write_model
from tests.loader.models import FIXTURES, copy_fixture_directory, copy_gguf, edit_tensors

ROOT = FIXTURES / "gpt-oss"
GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"


def read_experts(path):
    return {t.name: t for t in gguf.GGUFReader(path).tensors if t.name.endswith("exps.weight")}


@pytest.mark.parametrize("file_name", ["hf", "model.gguf"])
def test_mxfp4_experts_keep_their_type_and_match_the_gguf_package(file_name):
    weights = open_model(ROOT / file_name).checkpoint.weights
    stored = read_experts(ROOT / "model.gguf")
    for name in ("gate", "up", "down"):
        tensor, data = weights[f"layers.1.{name}_experts"], stored[f"blk.1.ffn_{name}_exps.weight"]
        expected = gguf.dequantize(data.data, data.tensor_type).reshape(tensor.row_count, -1)
        assert tensor.read(5, 71).quant_type == MXFP4
        np.testing.assert_array_equal(tensor.dequantize(5, 71), expected[5:71])


def test_row_ranges_of_transposed_experts_match_the_converter():
    actual, expected = (
        open_model(FIXTURES / "gpt-oss-bf16" / name).checkpoint.weights
        for name in ("hf", "model.gguf")
    )
    for start, stop in [(5, 71), (3, 4), (90, 96)]:
        for name in (f"layers.0.{each}_experts" for each in ("gate", "up", "down")):
            rows = (weights[name].dequantize(start, stop) for weights in (actual, expected))
            np.testing.assert_array_equal(*rows)


@pytest.mark.parametrize("weight_type", ["q8_0", "q4_0"])
def test_export_copies_mxfp4_experts(weight_type, tmp_path):
    write_model(open_model(ROOT / "hf"), tmp_path / "m.gguf", weight_type)
    actual, expected = (
        {name: (t.tensor_type, t.data.tobytes()) for name, t in read_experts(path).items()}
        for path in (tmp_path / "m.gguf", ROOT / "model.gguf")
    )
    assert len(actual) == 6
    assert actual == expected


def test_seeded_experts_are_mxfp4():
    weights = create_random_checkpoint(open_model(ROOT / "hf").checkpoint.config).weights
    assert weights["layers.0.up_experts"].quant_type == MXFP4


def test_gguf_without_yarn_truncate_key_is_not_truncated(tmp_path):
    path = copy_gguf("gpt-oss", tmp_path / "m.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert open_model(path).checkpoint.config == open_model(ROOT / "hf").checkpoint.config


@pytest.mark.parametrize(
    ("suffix", "edit", "message"),
    [
        ("_scales", None, "lacks the tensor .+gate_up_proj_scales"),
        ("_scales", lambda array: array[:2], r"gate_up_proj_scales has shape \[2,"),
        ("_blocks", lambda array: array.astype(np.float32), "unexpected type F32"),
        ("_bias", lambda array: array.astype(np.uint8), "unexpected type U8"),
    ],
)
def test_malformed_expert_tensor_is_rejected(suffix, edit, message, tmp_path):
    def edit_one_tensor(tensors):
        original = tensors.pop(GATE_UP + suffix)
        return tensors | ({GATE_UP + suffix: edit(original)} if edit else {})

    edit_tensors(directory := copy_fixture_directory("gpt-oss", tmp_path / "m"), edit_one_tensor)
    with pytest.raises(Error, match=message):
        open_model(directory)
