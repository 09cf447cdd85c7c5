import signal
import time
from pathlib import Path

import pytest


def test_q8_0_logits_digest_equals_the_source_digest(run_cli, chat_model, tmp_path):
    result = run_cli("quantize", chat_model, output_path := tmp_path / "small é.gguf")
    assert result.exit_code == 0
    assert str(output_path) in result.stdout
    arguments = ["-i", "Hi", "-n", 8, "-s", 1, "--json"]
    source, copy = (
        run_cli("generate", model, *arguments).json() for model in (chat_model, output_path)
    )
    assert copy["logits_digest"] == source["logits_digest"]


def test_overwrite_requires_force(run_cli, base_model, tmp_path):
    (output_path := tmp_path / "existing.gguf").write_text("original")
    result = run_cli("quantize", base_model, output_path)
    assert (result.exit_code, output_path.read_text()) == (1, "original")
    assert "--force" in result.stderr
    assert run_cli("quantize", base_model, output_path, "--force", "--type", "q4_0").exit_code == 0
    assert "Q4_0" in run_cli("inspect", output_path, "--json").json()["tensor_types"]


@pytest.mark.parametrize(
    ("file_name", "flags", "expected_types"),
    [
        ("smol.gguf", ["--type", "Q4_0"], {"F32", "Q8_0", "Q4_0"}),
        ("smol-Q4_0.gguf", [], {"F32", "Q8_0", "Q4_0"}),
        ("smol-f16-q4.GGUF", [], {"F32", "Q8_0", "Q4_0"}),
        ("smol-Q8_0.gguf", ["--type", "q8_0"], {"F32", "Q8_0"}),
        ("seq4-qwen3.gguf", [], {"F32", "Q8_0"}),
    ],
)
def test_type_comes_from_the_flag_or_the_file_name_in_any_case(
    run_cli, base_model, tmp_path, file_name, flags, expected_types
):
    assert run_cli("quantize", base_model, tmp_path / file_name, *flags).exit_code == 0
    report = run_cli("inspect", tmp_path / file_name, "--json").json()
    assert set(report["tensor_types"]) == expected_types


def test_unknown_type_is_a_usage_error(run_cli):
    result = run_cli("quantize", "./model", "out.gguf", "--type", "q3")
    assert result.exit_code == 2
    assert "q4_0" in result.stderr


@pytest.mark.parametrize(
    ("output_path", "flags", "cause"),
    [
        ("m.onnx", [], "must end in .gguf"),
        ("no/m.gguf", [], "there is no directory"),
        ("existing.gguf", [], "already exists"),
        ("m.bin", ["--type", "q4_0"], "no q4_0 weights"),
        ("smol-Q4_0.gguf", ["--type", "q8_0"], "says q4_0, but --type is q8_0"),
        ("smol.q8.gguf", ["--type", "Q4_0"], "says q8_0, but --type is q4_0"),
        ("smol-Q4_K_M.gguf", [], "cannot write the type 'q4_k_m' in the name"),
        ("smol_f16.gguf", [], "cannot write the type 'f16' in the name"),
        ("smol-IQ4_XS.gguf", ["--type", "q4_0"], "says iq4_xs"),
    ],
)
def test_invalid_output_is_rejected_before_the_model_is_opened(
    run_cli, tmp_path, output_path, flags, cause
):
    (tmp_path / "existing.gguf").touch()
    result = run_cli("quantize", "./no-such-model", tmp_path / output_path, *flags)
    assert result.exit_code == 1
    assert cause in result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_removes_the_temp_file(spawn_cli, tmp_path, signal_number):
    config_path = Path(__file__).parents[2] / "models/llama-2-7b.json"  # minutes of work
    process = spawn_cli("quantize", config_path, tmp_path / "m.gguf", "--random-weights")
    while process.poll() is None and not any(tmp_path.iterdir()):
        time.sleep(0.01)
    process.send_signal(signal_number)
    assert process.wait(60) == 128 + signal_number
    assert not any(tmp_path.iterdir())
