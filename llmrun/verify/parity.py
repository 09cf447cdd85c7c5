"""Bitwise comparison with a baseline backend, and the search for the first difference."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.backends import Backend, open_backend
from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import OutputKind, ScheduledSequence, count_blocks
from llmrun.graph.graph import Graph
from llmrun.verify.checks import MismatchError
from llmrun.verify.runner import compute_logits, describe_op, split_into_chunks

BASELINE_CONFIG = BackendConfig("sequential")
_STRESS_TOKEN_COUNT, _STRESS_SECONDS = 21, 0.15


class Baseline:
    """The logits of a backend that ran the tokens in full batches."""

    def __init__(self, graph: Graph, token_ids: list[int], backend: Backend) -> None:
        self._graph, self._config, self.token_ids = graph, backend.config, token_ids
        self.logits = compute_logits(backend, token_ids)

    def check_parity(self, backend: Backend, chunk_sizes: Sequence[int]) -> str:
        self._compare_logits(backend, split_into_chunks(self._graph, self.token_ids, chunk_sizes))
        return "bit-identical"

    def run_stress_test(self, backend: Backend) -> str:
        """Short steps consist mostly of barriers, so they are most likely to expose a race."""
        chunks = split_into_chunks(self._graph, self.token_ids[:_STRESS_TOKEN_COUNT], (1, 2, 1, 7))
        run_count, deadline = 0, time.perf_counter() + _STRESS_SECONDS
        while run_count < 5 or time.perf_counter() < deadline:
            self._compare_logits(backend, chunks)
            run_count += 1
        return f"bit-identical in {run_count * len(chunks)} steps"

    def _compare_logits(self, backend: Backend, chunks: list[ScheduledSequence]) -> None:
        self._clear_blocks(backend)
        for chunk in chunks:
            result = backend.step([chunk], (OutputKind.LOGITS, OutputKind.TOKENS))
            actual, expected = result.logits, self.logits[chunk.start : chunk.end]
            for row in np.flatnonzero(_find_differences(actual, expected).any(axis=1))[:1]:
                position = chunk.start + int(row)
                observed = _describe_difference("logits", position, actual[row], expected[row])
                raise MismatchError(
                    self._locate_difference(backend, chunk, position)
                    or f"{observed}, but it is not reproducible, which indicates a race"
                )
            actual_ids, expected_ids = result.token_ids[:, 0], expected.argmax(axis=1)
            for row in np.flatnonzero(actual_ids != expected_ids)[:1]:
                raise MismatchError(
                    f"the device argmax at position {chunk.start + row} "
                    f"is {actual_ids[row]}, not {expected_ids[row]}"
                )

    def _clear_blocks(self, backend: Backend) -> None:
        """The previous run's cache entries would hide a failure to store them."""
        block_count = max(2, count_blocks(len(self.token_ids)))
        for group_index in range(len(self._graph.cache_groups)):
            for block_id in range(block_count):  # the block after them is never written
                backend.copy_block(group_index, block_count, block_id)

    def _locate_difference(
        self, backend: Backend, chunk: ScheduledSequence, position: int
    ) -> str | None:
        """Compare each op's outputs on both backends, each with its original chunks."""
        other_ids = [(token_id + 1) % self._graph.vocab_size for token_id in chunk.token_ids]
        with open_backend(self._graph, self._config) as baseline:
            chunks = split_into_chunks(self._graph, self.token_ids)
            *earlier_chunks, baseline_chunk = (each for each in chunks if each.start <= position)
            for each in earlier_chunks:
                baseline.step([each])
            for index, op in enumerate(backend.graph.ops):
                # Overwrite the buffers first, or a stale input would have the expected value.
                backend.read_intermediates([chunk._replace(token_ids=other_ids)], index)
                outputs = backend.read_intermediates([chunk], index)
                baseline_outputs = baseline.read_intermediates([baseline_chunk], index)
                for buffer, rows, baseline_rows in zip(op.outputs, outputs, baseline_outputs):
                    if rows is None or baseline_rows is None:
                        continue
                    actual = rows[position - chunk.start]
                    expected = baseline_rows[position - baseline_chunk.start]
                    if _find_differences(actual, expected).any():
                        difference = _describe_difference(buffer.name, position, actual, expected)
                        return f"{describe_op(op)}: {difference}"
        return None


def _find_differences(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
    return np.not_equal(actual.view(np.int32), expected.view(np.int32))


def _describe_difference(
    name: str, position: int, actual: NDArray[Any], expected: NDArray[Any]
) -> str:
    i = int(_find_differences(actual, expected).argmax())
    return f"{name}[position {position}, element {i}] is {actual[i]!s}, not {expected[i]!s}"
