"""The interpreter, and then the engine, against llama2.c and transformers."""

from dataclasses import replace

import numpy as np
import pytest

import llmrun
from llmrun.core.errors import Error
from llmrun.graph.interpreter import evaluate_graph
from llmrun.loader import open_model
from llmrun.loader.export import write_model
from llmrun.models import build_graph, get_architectures
from tests.loader.models import FIXTURE_NAMES, FIXTURES

every_fixture = pytest.mark.parametrize("name", FIXTURE_NAMES)
both_formats = pytest.mark.parametrize("file", ["hf", "model.gguf"])


def load_expected(name, file):
    """Return the input ids, the sampled vocabulary ids, and transformers' logits for those."""
    expected = np.load(FIXTURES / name / "expected.npz")
    # llama.cpp's converter drops these families' window, which here is 200 positions wide.
    length = 200 if file != "hf" and name.startswith(("mistral", "qwen2")) else None
    return expected["tokens"][:length].tolist(), expected["ids"], expected["logits"][:length]


def compute_reference(checkpoint, token_ids, **options):
    return evaluate_graph(build_graph(checkpoint), token_ids, **options)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def compute_median_rms(rows):
    return np.median([compute_rms(row) for row in rows])


def test_every_family_and_rope_variant_has_a_fixture():
    configs = [open_model(path).checkpoint.config for path in FIXTURES.glob("**/hf")]
    assert {config.family for config in configs} == set(get_architectures())
    assert len({type(config.global_rope.scaling) for config in configs}) >= 5


@every_fixture
@both_formats
def test_interpreter_gives_transformers_logits(name, file):
    tokens, ids, logits = load_expected(name, file)
    checkpoint = open_model(FIXTURES / name / file, context=len(tokens)).checkpoint
    # transformers' float32 angles are off by up to 224 * 2**-24, and logits reach about 5.
    np.testing.assert_allclose(compute_reference(checkpoint, tokens)[:, ids], logits, atol=1e-4)


@every_fixture
@both_formats
def test_engine_error_is_within_int8_rounding_noise(name, file, tmp_path):
    tokens, ids, logits = load_expected(name, file)
    path = FIXTURES / name / file
    write_model(replace(open_model(path), load_vocabulary=lambda: None), tmp_path / "int8.gguf")
    int8 = open_model(tmp_path / "int8.gguf", context=len(tokens)).checkpoint
    # Rounding changes the selected experts at a few positions, which dominate the RMS.
    compute_error = compute_median_rms if int8.config.moe else compute_rms
    rounding = compute_error(
        compute_reference(int8, tokens, quantize_activations=True)[:, ids] - logits
    )
    assert rounding < 0.05 * compute_rms(logits)

    with llmrun.load(path, backend="sequential", context=len(tokens)) as model:
        error = model.logits(tokens)[:, ids] - logits
    assert compute_error(error) < 1.25 * rounding


@pytest.mark.parametrize("file", ["stories260K.bin", "stories260K-v1.bin"])
def test_interpreter_gives_llama2c_greedy_ids(samples, sample_outputs, file):
    runs = [run for run in sample_outputs["stories260K"] if "-t 0 " in run["flags"]]
    assert len(runs) == 3
    for run in runs:
        assert compute_greedy_ids(samples / file, run) == run["generated_ids"]


@pytest.mark.parametrize("quantize_activations", [False, True])
def test_interpreter_gives_runq_ids(samples, sample_outputs, quantize_activations):
    (runs,) = (value for key, value in sample_outputs.items() if key.startswith("random"))
    for run in runs:
        actual = compute_greedy_ids(
            samples / run["model"], run, quantize_activations=quantize_activations
        )
        assert actual == run["generated_ids"]


def test_groups_that_straddle_rows_give_llama2c_greedy_ids(samples, sample_outputs):
    run = sample_outputs["stories260K"][0]
    assert compute_greedy_ids(samples / "stories260K-v2.bin", run)[:61] == run["generated_ids"][:61]


def compute_greedy_ids(path, run, **options):
    """If each recorded token is the argmax of the previous position, greedy decoding matches."""
    tokens = run["prompt_ids"] + run["generated_ids"][:-1]
    logits = compute_reference(open_model(path).checkpoint, tokens, **options)
    return logits.argmax(axis=1)[len(run["prompt_ids"]) - 1 :].tolist()


@pytest.mark.parametrize("tokens", [[], [-1], [272]])
def test_invalid_token_ids_are_rejected(tokens):
    with pytest.raises(Error, match="from 0 to 271"):
        compute_reference(open_model(FIXTURES / "llama/hf").checkpoint, tokens)
