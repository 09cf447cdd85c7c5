"""llama.cpp and runq.c run exported files. Each test skips if its program is missing."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from llmrun.loader import open_model
from llmrun.loader.export import write_model
from tests.loader.models import FIXTURE_NAMES, FIXTURES


def find_program(variable, *parts):
    path = Path(os.environ.get(variable, ""), *parts)
    if variable not in os.environ or not path.is_file():
        pytest.skip(f"{variable} does not name a directory with {Path(*parts)}")
    return path


def run_command(*command):
    result = subprocess.run(command, capture_output=True, check=True, timeout=60)
    return (result.stdout + result.stderr).decode(errors="replace")


def read_metric(label, *command):
    """llama.cpp can exit before its log is flushed, so retry until the line is complete."""
    for _ in range(20):
        if match := re.search(rf"{label} +(\S+)\s", run_command(*command)):
            return float(match[1])
    pytest.fail(f"{command[0]} never printed {label}")


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_llama_cpp_logits_match_those_of_the_converted_file(name, tmp_path):
    perplexity = find_program("LLMRUN_LLAMA_CPP", "build", "bin", "llama-perplexity")
    write_model(files := open_model(FIXTURES / name / "hf"), tmp_path / "m.gguf")
    # Rounding changes the selected experts at a few positions, which dominate the mean.
    label = "Median +KLD:" if files.checkpoint.config.moe else "Mean +KLD:"
    options = ["-c", "256", "-b", "256", "-t", "1", "--kl-divergence-base", tmp_path / "logits"]
    run_command(
        perplexity, "-m", FIXTURES / name / "model.gguf", "-f", __file__, "--chunks", "1", *options
    )
    kl = read_metric(label, perplexity, "-m", tmp_path / "m.gguf", "--kl-divergence", *options)
    # Logits have a standard deviation of 1, so an int8 error of 5% gives a KL of 0.05**2 / 2.
    assert kl < 0.00125


def test_runq_output_matches_the_float_checkpoint(samples, sample_outputs, tmp_path):
    runq = find_program("LLMRUN_LLAMA2C", "runq")
    model, tokenizer = write_model(
        open_model(samples / "stories260K.bin"), tmp_path / "m.bin"
    ).paths
    story = run_command(runq, model, "-z", tokenizer, "-t", "0", "-n", "60").partition("\n")[0]
    assert len(story) > 100
    assert sample_outputs["stories260K"][0]["text"].startswith(story)
