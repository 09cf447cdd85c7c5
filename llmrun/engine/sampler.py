"""Token sampling and logit penalties. The random numbers depend on (seed, choice, position)."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from llmrun.core.errors import Error
from llmrun.core.progress import Progress
from llmrun.core.sampling_params import SamplingParams

GREEDY_TEMPERATURE = 1e-6  # below this temperature, sampling is greedy
NON_FINITE_LOGITS = "the model returned NaN or infinite logits; its weights may be corrupt"

Logits = NDArray[np.float32]


def prepare_sampling(progress: Progress) -> None:
    """Compile the sampling kernel at load, so that no request's timing includes it."""
    from llmrun.compiler.cache import report_compilation
    from llmrun.engine.sampling_kernel import compile_sampling_kernel

    with report_compilation(progress):
        compile_sampling_kernel()


def find_argmax(logits: Logits) -> int:
    token_id = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[token_id]):
        raise Error(NON_FINITE_LOGITS)
    return token_id


def find_top_tokens(logits: Logits, count: int) -> NDArray[np.intp]:
    """Return the ids of the `count` largest logits in descending order; ties go to the lower id."""
    # The maxima of disjoint groups give a lower bound that few logits exceed.
    group_count = min(len(logits), max(1024, count))
    maxima = logits[: len(logits) // group_count * group_count].reshape(-1, group_count).max(axis=0)
    threshold = np.partition(maxima, -min(count, group_count))[-min(count, group_count)]
    candidates = np.flatnonzero(logits >= max(threshold, np.finfo(np.float32).min))
    return candidates[np.argsort(-logits[candidates], kind="stable")[:count]]


class Sampler:
    """Applies temperature, then top-k, top-p and min-p. No filter removes the argmax."""

    def __init__(self, params: SamplingParams) -> None:
        from llmrun.engine.sampling_kernel import compile_sampling_kernel

        self._kernel = compile_sampling_kernel()
        temperature, top_p = params.temperature, params.top_p
        assert temperature is not None and top_p is not None
        self._top_k = params.top_k or math.inf
        self.is_greedy = temperature < GREEDY_TEMPERATURE or params.top_k == 1 or top_p == 0
        self._filters = float(temperature), float(top_p), float(params.min_p or 0)
        digest = hashlib.sha256(f"{params.seed} {params.choice}".encode()).digest()
        self._rng_key = np.uint64(int.from_bytes(digest[:8], "little"))

    def sample_token(self, logits: Logits, position: int) -> int:
        argmax = find_argmax(logits)
        if self.is_greedy:
            return argmax
        if self._top_k < len(logits):
            top_ids, unfiltered = find_top_tokens(logits, int(self._top_k)), logits
            logits = np.full_like(unfiltered, -np.inf)
            logits[top_ids] = unfiltered[top_ids]
        return int(self._kernel(logits, argmax, *self._filters, self._rng_key, position))


def build_logit_bias(
    logit_bias: Mapping[int, float], suppressed_token_ids: Sequence[int], vocab_size: int
) -> Logits | None:
    """Return the value to add to each logit, or None if there is no bias."""
    if not logit_bias and not suppressed_token_ids:
        return None
    check_token_id(max(logit_bias, default=0), vocab_size)
    biases = np.zeros(vocab_size, np.float32)
    biases[list(logit_bias)] = list(logit_bias.values())
    biases[[token_id for token_id in suppressed_token_ids if 0 <= token_id < vocab_size]] = -np.inf
    return biases


class Penalties:
    """Applies the repeat penalty, then the logit bias and the presence and frequency penalties."""

    @classmethod
    def from_params(
        cls,
        params: SamplingParams,
        prompt_ids: Sequence[int],
        logit_bias: Logits | None,
        vocab_size: int,
    ) -> Self | None:
        """Return None if the logits would stay unchanged. `logit_bias` is not modified."""
        if params.presence_penalty or params.frequency_penalty:
            logit_bias = (
                np.zeros(vocab_size, np.float32) if logit_bias is None else logit_bias.copy()
            )
        if logit_bias is None and params.repeat_penalty in (None, 1):
            return None
        return cls(params, prompt_ids, logit_bias)

    def __init__(
        self, params: SamplingParams, prompt_ids: Sequence[int], biases: Logits | None
    ) -> None:
        self._repeat_penalty = np.float32(params.repeat_penalty or 1)
        self._presence_penalty = params.presence_penalty or 0
        self._frequency_penalty = params.frequency_penalty or 0
        self._biases = biases
        self._output_token_ids: set[int] = set()
        # An id may appear twice, from the prompt and from the output; it is penalized once.
        self._repeated_ids = np.unique(np.array(prompt_ids, np.intp))

    def apply(self, logits: Logits) -> None:
        if (penalty := self._repeat_penalty) != 1:
            values = logits[self._repeated_ids]
            logits[self._repeated_ids] = np.where(values > 0, values / penalty, values * penalty)
        if self._biases is not None:
            logits += self._biases

    def record_token(self, token_id: int) -> None:
        penalty = self._frequency_penalty
        if token_id not in self._output_token_ids:
            self._output_token_ids.add(token_id)
            self._repeated_ids = np.append(self._repeated_ids, token_id)
            penalty += self._presence_penalty
        if penalty and self._biases is not None:
            self._biases[token_id] -= penalty


def check_token_id(token_id: int, vocab_size: int) -> None:
    if not 0 <= token_id < vocab_size:
        raise Error(f"token id {token_id} is outside the vocabulary, which has {vocab_size} tokens")
