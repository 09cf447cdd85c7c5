"""Sort-free token sampling. Weights are integers, so sums do not depend on their order.

Top-p uses rejection: sample from the remaining tokens, and accept the token if those ranked above
it weigh less than top-p. Otherwise only they remain. This is exact, and rarely takes two rounds.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from llmrun.compiler.cache import compile_cached, jit_internal
from llmrun.compiler.jit import make_scalar_intrinsic
from llmrun.compiler.math import LOG2_E, exp2

_MAX_WEIGHT = 2**30  # the weight of the argmax
_CHUNK_SIZE = 512  # tokens whose weights are summed together
_UNIFORM_BITS = 44  # of a random number, for the acceptance test; the low bits select the index
_exp2 = make_scalar_intrinsic(exp2)


def _sample_token(
    logits: NDArray[np.float32], argmax: int, temperature: float, top_p: float, min_p: float,
    key: np.uint64, position: int,
) -> int:  # fmt: skip
    weights = np.empty(len(logits), np.int32)
    chunk_count = 1
    while chunk_count * _CHUNK_SIZE < len(logits):
        chunk_count *= 2
    chunk_sums, chunk_weights = np.empty(chunk_count, np.int64), np.empty(_CHUNK_SIZE, np.int64)
    max_logit, scale = logits[argmax], np.float32(LOG2_E / temperature)
    for index in range(len(logits)):
        exponent = (logits[index] - max_logit) * scale
        weights[index] = np.int32(_exp2(exponent) * np.float32(_MAX_WEIGHT))

    pivot_weight, pivot_id = 0, 0
    mass = _sum_above_pivot(weights, pivot_weight, pivot_id, chunk_sums)
    nucleus_mass = top_p * mass
    if min_p > 0:
        pivot_weight, pivot_id = int(min_p * _MAX_WEIGHT), len(logits)
        mass = _sum_above_pivot(weights, pivot_weight, pivot_id, chunk_sums)
    key = _generate_random_bits(key, position)
    while True:
        token_id: int = _sample_above_pivot(
            weights, pivot_weight, pivot_id, chunk_sums, chunk_weights, key
        )
        if token_id == argmax or top_p == 1:
            return token_id
        pivot_weight, pivot_id, key = weights[token_id], token_id, _generate_random_bits(key, 3)
        mass = _sum_above_pivot(weights, pivot_weight, pivot_id, chunk_sums)
        if mass == 0 or mass < nucleus_mass:
            return token_id


@jit_internal
def _mask_weight(weight: int, token_id: int, pivot_weight: int, pivot_id: int) -> np.int32:
    """Return `weight` if it exceeds the pivot's, or equals it at a lower id. Otherwise 0."""
    threshold = np.int32(np.int32(pivot_weight) - np.int32(np.int32(token_id) < np.int32(pivot_id)))
    return np.int32(weight) if np.int32(weight) > threshold else np.int32(0)


@jit_internal
def _sum_above_pivot(
    weights: NDArray[np.int32], pivot_weight: int, pivot_id: int, chunk_sums: NDArray[np.int64]
) -> int:
    mass = 0
    for chunk_index in range(len(chunk_sums)):
        start = chunk_index * _CHUNK_SIZE
        chunk, chunk_sum = weights[start : start + _CHUNK_SIZE], 0
        for index in range(len(chunk)):
            chunk_sum += _mask_weight(chunk[index], index, pivot_weight, pivot_id - start)
        chunk_sums[chunk_index], mass = chunk_sum, mass + chunk_sum
    return mass


@jit_internal
def _sample_above_pivot(
    weights: NDArray[np.int32], pivot_weight: int, pivot_id: int, chunk_sums: NDArray[np.int64],
    chunk_weights: NDArray[np.int64], key: np.uint64,
) -> int:  # fmt: skip
    """Sample a token that ranks above the pivot: first its chunk, then its index in the chunk."""
    start: int = _rejection_sample(chunk_sums, _generate_random_bits(key, 1)) * _CHUNK_SIZE
    for index in range(_CHUNK_SIZE):
        weight = weights[start + index] if start + index < len(weights) else 0
        chunk_weights[index] = _mask_weight(weight, start + index, pivot_weight, pivot_id)
    return start + int(_rejection_sample(chunk_weights, _generate_random_bits(key, 2)))


@jit_internal
def _rejection_sample(weights: NDArray[np.int64], key: np.uint64) -> int:
    """Return an index with probability proportional to its weight.

    With the same key, similar weights mostly give the same index, which a draft model relies on.
    """
    scale, attempt = sum(weights) * 2.0**-_UNIFORM_BITS, 0
    while True:
        attempt += 1
        bits = _generate_random_bits(key, attempt)
        index = np.int64(bits) & (len(weights) - 1)  # the length is a power of two
        if np.int64(bits >> np.uint64(64 - _UNIFORM_BITS)) * scale < weights[index]:
            return int(index)


@jit_internal
def _generate_random_bits(key: np.uint64, counter: int) -> np.uint64:
    """Return output number `counter` of SplitMix64, seeded with `key`."""
    x = key + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@cache
def compile_sampling_kernel() -> Any:
    signature = "int64(float32[::1], int64, float64, float64, float64, uint64, int64)"
    return compile_cached(numba.njit, signature, _sample_token)
