import json

import gguf
import pytest

import llmrun
from tests.loader.models import FIXTURES


def test_report_matches_the_gguf_file(run_cli, base_model):
    path = base_model.parent / "model.gguf"
    report, tensors = run_cli("inspect", path, "--json").json(), gguf.GGUFReader(path).tensors
    config = json.loads((base_model / "config.json").read_text())
    assert report["config"]["dim"] == config["hidden_size"]
    assert report["config"]["n_kv_heads"] == config["num_key_value_heads"]
    assert report["file_bytes"] == path.stat().st_size
    assert report["parameters"] == sum(tensor.n_elements for tensor in tensors)
    for dtype_name, counts in report["tensor_types"].items():
        assert counts["tensors"] == sum(tensor.tensor_type.name == dtype_name for tensor in tensors)


def test_reported_memory_matches_the_loaded_model(run_cli, base_model):
    memory = run_cli("inspect", base_model, "--context", 700, "--json").json()["memory"]
    with llmrun.load(base_model, context=700, kv_memory=memory["kv_bytes"]) as model:
        assert model.backend.weight_bytes == memory["weight_bytes"]
    insufficient_bytes = memory["kv_bytes"] - 1
    assert (
        run_cli(
            "generate", base_model, "--context", 700, "--kv-memory", insufficient_bytes
        ).exit_code
        == 1
    )


def test_table_shows_parameter_and_head_counts(run_cli, smollm):
    lines = run_cli("inspect", smollm).stdout.splitlines()
    assert "Parameters  134,515,008" in lines
    assert "Heads       9 of size 64, over 3 KV heads" in lines


@pytest.mark.parametrize(
    ("name", "rope_theta", "rope_scaling"),
    [
        ("qwen3", 1e6, None),
        ("gemma3", 1e5, "linear"),
        ("llama3", 5e3, "divisors"),
        ("qwen3-yarn-options", 1e3, "yarn"),
        ("phi3-longrope-long", 1e4, "longrope"),
    ],
)
def test_json_config_has_stable_keys(run_cli, name, rope_theta, rope_scaling):
    config = run_cli("inspect", FIXTURES / name / "hf", "--json").json()["config"]
    assert list(config) == [
        *("family", "dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "head_dim"),
        *("vocab_size", "context", "norm_eps", "attention_scale", "windows", "activation"),
        *("embedding_scale", "logit_cap", "rope_theta", "rope_scaling", "tied_classifier"),
    ]
    assert (config["rope_theta"], config["rope_scaling"]) == (rope_theta, rope_scaling)
    assert config["tied_classifier"] is True


def test_hybrid_report_separates_recurrent_state_from_kv_bytes(run_cli):
    report = run_cli("inspect", FIXTURES / "qwen3.5-moe/hf", "--json").json()
    config, memory = report["config"], report["memory"]
    assert (config["expert_count"], config["experts_per_token"]) == (3, 2)
    assert (config["recurrent_layer_count"], config["mtp_layer_count"]) == (1, 1)
    # float32: three earlier inputs of 128 channels, and a 32 x 32 state for each of two heads.
    assert memory["recurrent_state_bytes"] == 4 * (3 * 128 + 2 * 32 * 32)
    assert memory["kv_bytes_per_token"] < 4 * 2 * 32  # one head's key and value
    assert "2 of 3, each 32 wide" in run_cli("inspect", FIXTURES / "qwen3.5-moe/hf").stdout


def test_drafter_has_weights_but_no_cache(run_cli):
    memory = run_cli("inspect", FIXTURES / "gemma4/assistant/hf", "--json").json()["memory"]
    assert memory["weight_bytes"] > 0 and memory["kv_bytes_per_token"] == 0
