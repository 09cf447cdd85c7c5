"""Perplexity on a text, and KL divergence from a baseline model.

As in `llama-perplexity`, the text is split into non-overlapping windows and only the second half
of each is scored, so that every scored token has context.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llmrun.api import Model
from llmrun.backends import Backend, open_backend
from llmrun.core.errors import Error
from llmrun.core.progress import Progress, ignore_progress
from llmrun.engine.sampler import Logits
from llmrun.evaluation.chunked_encoding import encode_in_chunks
from llmrun.graph.interpreter import evaluate_graph
from llmrun.loader import ModelFiles
from llmrun.models import build_graph

DEFAULT_WINDOW = 512
MAX_MEAN_LOSS = 700  # nats; `math.exp` overflows near 710

LogitsFunction = Callable[[list[int], int], Logits]
"""Maps (token ids, first position) to the logits of the positions from there on."""


@dataclass(frozen=True)
class PerplexityResult:
    perplexity: float
    standard_error: float
    scored_token_count: int
    window_length: int
    stride: int
    window_count: int
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None  # the mean of KL(baseline || model), in nats
    top1_agreement: float | None = None  # the fraction of positions with the same argmax


def split_into_windows(
    model: Model, text: str, window_length: int | None = None, max_tokens: int | None = None
) -> NDArray[np.int32]:
    """Return ids as [window, position]. BOS, if the model uses it, replaces each first token."""
    window_length = window_length or min(DEFAULT_WINDOW, model.context)
    if window_length > model.context:
        raise Error(
            f"a window of {window_length} tokens is longer than the context of {model.context}"
        )
    token_ids = np.array(encode_in_chunks(model.tokenizer, text, max_tokens))
    if len(token_ids) < window_length:
        cause = "only" if len(token_ids) == max_tokens else "the text has"
        raise Error(
            f"too few tokens for one window of {window_length}: {cause} {len(token_ids)}; "
            "set a smaller window"
        )
    window_count = len(token_ids) // window_length
    windows = token_ids[: window_count * window_length].reshape(window_count, window_length)
    prefix_ids = model.tokenizer.vocabulary.prefix_ids[: window_length // 2]
    windows[:, : len(prefix_ids)] = prefix_ids
    return windows


def evaluate_perplexity(
    model: Model,
    windows: NDArray[np.int32],
    baseline: LogitsFunction | None = None,
    progress: Progress = ignore_progress,
) -> PerplexityResult:
    window_count, window_length = windows.shape
    accumulator, start = _LossAccumulator(), window_length // 2
    with _create_scoring_model(model.files, model.backend, window_length) as scoring_model:
        for window_index, window in enumerate(windows):
            progress("Scoring", window_index, window_count)
            token_ids = window.tolist()
            baseline_logits = baseline(token_ids[:-1], start) if baseline else None
            accumulator.start_window(token_ids, start, baseline_logits)
            scoring_model.score(token_ids[:-1], accumulator.add_logits, start)
    progress("Scoring", window_count, window_count)

    token_count = accumulator.token_count
    mean_loss = accumulator.loss_sum / token_count
    variance = max(0.0, accumulator.squared_loss_sum / token_count - mean_loss * mean_loss)
    perplexity = _compute_perplexity(mean_loss)
    standard_error = perplexity * math.sqrt(variance / max(1, token_count - 1))
    comparison = (
        _compute_perplexity(accumulator.baseline_loss_sum / token_count),
        max(0.0, accumulator.kl_sum / token_count),
        accumulator.top1_match_count / token_count,
    )
    return PerplexityResult(
        perplexity, standard_error, token_count, window_length, window_length, window_count,
        *(comparison if baseline else ()),
    )  # fmt: skip


def _compute_perplexity(mean_loss: float) -> float:
    if mean_loss > MAX_MEAN_LOSS:
        raise Error(f"the perplexity, e^{mean_loss:.0f}, overflows; the weights may be corrupt")
    return math.exp(mean_loss)


def _create_scoring_model(files: ModelFiles, backend: Backend, window_length: int) -> Model:
    """Limit the KV cache to one window, so that the prefix cache does not retain earlier ones."""
    kv_memory = backend.compute_cache_bytes(window_length)
    kv_memory += backend.compute_scratch_bytes(window_length)
    return Model(files, None, [backend], kv_memory, max_context=window_length, owns_backends=False)


class _LossAccumulator:
    """Processes one row of logits at a time, while that row is in the CPU cache."""

    def __init__(self) -> None:
        self.token_count = self.top1_match_count = 0
        self.loss_sum = self.squared_loss_sum = self.baseline_loss_sum = self.kl_sum = 0.0

    def start_window(
        self, token_ids: list[int], start: int, baseline_logits: Logits | None
    ) -> None:
        self._token_ids, self._start, self._baseline_logits = token_ids, start, baseline_logits

    def add_logits(self, first_position: int, rows: Logits) -> None:
        for position, logits in enumerate(rows, first_position):
            target_id, log_sum = self._token_ids[position + 1], _compute_logsumexp(logits)
            loss = log_sum - float(logits[target_id])
            self.token_count += 1
            self.loss_sum += loss
            self.squared_loss_sum += loss * loss
            if self._baseline_logits is not None:
                baseline_logits = self._baseline_logits[position - self._start]
                self._add_comparison(logits, log_sum, baseline_logits, target_id)

    def _add_comparison(
        self, logits: Logits, log_sum: float, baseline_logits: Logits, target_id: int
    ) -> None:
        baseline_log_sum = _compute_logsumexp(baseline_logits)
        baseline_probabilities = np.exp(baseline_logits - np.float32(baseline_log_sum))
        log_ratios = baseline_logits - logits + np.float32(log_sum - baseline_log_sum)
        self.kl_sum += float((baseline_probabilities * log_ratios).sum())
        self.baseline_loss_sum += baseline_log_sum - float(baseline_logits[target_id])
        self.top1_match_count += int(logits.argmax() == baseline_logits.argmax())


def _compute_logsumexp(logits: Logits) -> float:
    max_logit = logits.max()
    return float(max_logit) + math.log(np.exp(logits - max_logit).sum())


@contextmanager
def open_baseline(
    files: ModelFiles, model: Model, window_length: int, progress: Progress = ignore_progress
) -> Iterator[LogitsFunction]:
    """Open the baseline for `model`. Float weights run in the reference, without quantization."""
    _check_comparable(files, model, window_length)
    checkpoint, graph = files.checkpoint, build_graph(files.checkpoint)
    if not any(tensor.quant_type for tensor in checkpoint.weights.values()):

        def compute_reference_logits(token_ids: list[int], start: int) -> Logits:
            logits = evaluate_graph(graph, token_ids)[start:].astype(np.float32)
            if not np.isfinite(logits).all():
                raise Error(f"{files.name} returned NaN or infinite logits")
            return logits

        yield compute_reference_logits
        return
    with (
        open_backend(graph, model.backend.config, progress) as backend,
        _create_scoring_model(files, backend, window_length) as baseline_model,
    ):
        yield lambda token_ids, start: baseline_model.logits(token_ids)[start:]


def _check_comparable(files: ModelFiles, model: Model, window_length: int) -> None:
    config, baseline_vocabulary = files.checkpoint.config, files.load_vocabulary()
    if config.vocab_size != model.config.vocab_size:
        sizes = f"{config.vocab_size} tokens, but {model.name} has {model.config.vocab_size}"
        raise Error(f"{files.name} has {sizes}")
    if baseline_vocabulary and any(
        baseline_token != token
        for baseline_token, token in zip(
            baseline_vocabulary.tokens, model.tokenizer.vocabulary.tokens
        )
    ):
        raise Error(f"{files.name} cannot be compared with {model.name}: their tokens differ")
    if window_length > config.context:
        raise Error(
            f"a window of {window_length} is longer than {files.name}'s context, {config.context}"
        )
