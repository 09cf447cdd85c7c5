"""The fixture models, and functions that derive variants with the formats' own libraries."""

import json
import shutil
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (registers bfloat16 with numpy, for safetensors)
import numpy as np
import safetensors.numpy

from llmrun.graph.interpreter import evaluate_graph
from llmrun.models import build_graph
from tests.loader.families import load_families

FIXTURES = Path(__file__).parent.parent / "fixtures"
FIXTURE_NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.npz"))
FAMILIES = load_families()


def dequantize_weights(checkpoint):
    return {name: tensor.dequantize() for name, tensor in checkpoint.weights.items()}


def compute_reference_logits(checkpoint, token_ids):
    return evaluate_graph(build_graph(checkpoint), list(token_ids))


def assert_same_weights(actual, expected):
    np.testing.assert_equal(dequantize_weights(actual), dequantize_weights(expected))


def copy_fixture_directory(name, directory, drop=(), **overrides):
    """Copy a fixture's directory, with text config keys removed (`drop`) or overridden."""
    shutil.copytree(FIXTURES / name / "hf", directory)
    config = json.loads((directory / "config.json").read_text())
    text_config = config.get("text_config", config)
    for key in drop:
        text_config.pop(key, None)
    text_config |= overrides
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def create_phi3_with_added_tokens(directory):
    """As in Phi-3, the last token strips the whitespace after it."""
    added = {
        270: {"content": "<|endoftext|>", "special": True},
        271: {"content": "<|end|>", "special": True, "rstrip": True},
    }
    path = copy_fixture_directory("phi3", directory) / "tokenizer_config.json"
    path.write_text(json.dumps({"added_tokens_decoder": added}))
    return directory


def edit_tensors(directory, edit):
    path = directory / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


def create_plain_llama(directory, **overrides):
    """Create a model that llama2.c can represent, with grouped-query attention."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16} | overrides
    dim, hidden_dim, head_dim = sizes["hidden_size"], sizes["intermediate_size"], sizes["head_dim"]
    copy_fixture_directory(
        "llama3", directory, drop=["rope_parameters"], rms_norm_eps=1e-5, **sizes
    )
    rng = np.random.default_rng(0)
    widths = {32: dim, 64: 4 * head_dim, 96: hidden_dim}  # maps the fixture's sizes to the new ones

    def create_resized_tensor(name, old):
        shape = [widths.get(size, size) for size in old.shape]
        if "k_proj" in name or "v_proj" in name:
            shape[0] = 2 * head_dim
        return rng.normal(old.ndim == 1, shape[-1] ** -0.5, shape).astype(np.float32)

    edit_tensors(
        directory,
        lambda old: {name: create_resized_tensor(name, old[name]) for name in sorted(old)},
    )
    return directory


def copy_gguf(name, path, keys=None, tensors=None, **writer_kwargs):
    """Copy a fixture's GGUF, with `keys` and `tensors` overridden. None removes one."""
    reader = gguf.GGUFReader(FIXTURES / name / "model.gguf")
    values = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    values |= keys or {}
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **writer_kwargs)
    for key, value in values.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    for tensor_name, entry in (stored | (tensors or {})).items():
        if entry is not None:
            writer.add_tensor(tensor_name, entry[0], raw_dtype=entry[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
