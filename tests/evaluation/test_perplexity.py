from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import llmrun
from llmrun.backends import open_backend
from llmrun.core.backend_config import BackendConfig
from llmrun.evaluation.perplexity import evaluate_perplexity, open_baseline, split_into_windows
from llmrun.graph.interpreter import evaluate_graph
from llmrun.loader import open_model
from llmrun.loader.export import write_model
from llmrun.models import build_graph
from tests.loader.test_export_interop import find_program, read_metric

MODEL_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "llama" / "hf"
TEXT = " ".join(f"word{n} and naïve 🦙,\n" for n in range(60))


@pytest.fixture(scope="module")
def model():
    with llmrun.load(MODEL_DIRECTORY) as loaded:
        yield loaded


def compute_log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def test_second_half_of_each_window_is_scored_after_bos(model):
    ids, losses = model.tokenizer.encode(TEXT), []
    for start in range(0, 200, 50):
        window = [ids[0], *ids[start + 1 : start + 50]]
        logprobs = compute_log_softmax(model.logits(window))
        losses += [-logprobs[position - 1, window[position]] for position in range(26, 50)]
    result = evaluate_perplexity(model, split_into_windows(model, TEXT, 50, max_tokens=249))
    assert (result.scored_token_count, result.window_count, result.stride) == (len(losses), 4, 50)
    assert result.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
    error = np.std(losses, ddof=1) / np.sqrt(len(losses))
    assert result.standard_error == pytest.approx(result.perplexity * error, rel=1e-4)


def test_perplexity_of_uniform_logits_equals_vocab_size(model):
    checkpoint = model.files.checkpoint
    row_count, column_count = checkpoint.lm_head.row_count, checkpoint.lm_head.column_count
    zeros = np.zeros((row_count, column_count), np.float32)
    lm_head = replace(checkpoint.lm_head, read=lambda start, stop: zeros[start:stop])
    graph = build_graph(checkpoint.replace_weights({"lm_head": lm_head}))
    with open_backend(graph, BackendConfig()) as backend:
        uniform_model = llmrun.Model(model.files, model.tokenizer, [backend])
        assert evaluate_perplexity(
            uniform_model, split_into_windows(uniform_model, TEXT, 64)
        ).perplexity == pytest.approx(row_count)


def test_float_baseline_is_not_quantized(model):
    (window,) = windows = split_into_windows(model, TEXT, 80, max_tokens=80)
    reference_logits = evaluate_graph(build_graph(model.files.checkpoint), window)
    expected = compute_log_softmax(reference_logits)[40:-1]
    actual = compute_log_softmax(model.logits(window.tolist()))[40:-1]
    with open_baseline(model.files, model, 80) as baseline:
        result = evaluate_perplexity(model, windows, baseline)
    assert result.kl_divergence == pytest.approx(
        (np.exp(expected) * (expected - actual)).sum(-1).mean(), rel=0.01
    )
    assert result.kl_divergence > 1e-5
    assert result.top1_agreement == np.mean(expected.argmax(-1) == actual.argmax(-1))


def test_quantized_baseline_runs_in_engine(model, tmp_path):
    write_model(model.files, tmp_path / "q8.gguf")
    with open_baseline(open_model(tmp_path / "q8.gguf"), model, 64) as baseline:
        result = evaluate_perplexity(model, split_into_windows(model, TEXT, 64), baseline)
    assert (result.kl_divergence, result.top1_agreement, result.baseline_perplexity) == (
        0,
        1,
        result.perplexity,
    )


def test_perplexity_matches_llama_perplexity(model, tmp_path):
    executable = find_program("LLMRUN_LLAMA_CPP", "build", "bin", "llama-perplexity")
    gguf, text = tmp_path / "q8.gguf", tmp_path / "text.txt"
    write_model(model.files, gguf)
    text.write_text(TEXT.strip(), encoding="utf-8")
    expected = read_metric("PPL =", executable, "-m", gguf, "-f", text, "-c", "256", "-t", "1")
    actual = evaluate_perplexity(model, split_into_windows(model, TEXT.strip(), 256)).perplexity
    assert actual == pytest.approx(expected, rel=0.005)
