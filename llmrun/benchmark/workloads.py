"""The work that is timed. It goes through `Model`, so it includes sampling and detokenizing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from llmrun.api import Model
from llmrun.backends import Backend
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.runtime.costs import SequenceShape


@dataclass(frozen=True)
class Workload:
    """Each of `stream_count` sequences of `depth` tokens grows by `token_count` more."""

    phase: Literal["prefill", "decode"]
    token_count: int
    depth: int = 0
    stream_count: int = 1

    @property
    def position_count(self) -> int:
        return self.depth + self.token_count + (2 if self.phase == "decode" else 0)

    @property
    def mean_batch(self) -> list[SequenceShape]:
        if self.phase == "prefill":
            return [SequenceShape(self.depth, self.position_count, 1)] * self.stream_count
        position = self.depth + 1 + self.token_count // 2
        return [SequenceShape(position, position + 1, 1)] * self.stream_count

    def compute_cache_bytes(self, backend: Backend) -> int:
        """With a depth, each stream also needs space for the cached state at that depth."""
        sequence_bytes = backend.compute_cache_bytes(self.position_count)
        if self.depth:
            is_full = all(group.keeps_all_blocks for group in backend.graph.cache_groups)
            sequence_bytes += backend.compute_cache_bytes(KV_BLOCK_SIZE if is_full else self.depth)
        return self.stream_count * sequence_bytes


class WorkloadTimer:
    """Runs a workload repeatedly on new random ids, which miss the prefix cache."""

    def __init__(self, model: Model, workload: Workload) -> None:
        self._model, self._workload, self._rng = model, workload, np.random.default_rng()
        self._prefixes = [
            self._generate_random_ids(workload.depth) for _ in range(workload.stream_count)
        ]

    def run(self, on_start: Callable[[], object] = bool) -> tuple[int, float]:
        """Return the number of tokens computed, and the seconds that they took."""
        model, workload = self._model, self._workload
        if workload.depth:  # from the second run on, these are cached
            model.generate_many([[*prefix, 0] for prefix in self._prefixes], max_tokens=1)
        is_decode = workload.phase == "decode"
        prompt_length = 1 if is_decode else workload.token_count
        max_tokens = workload.token_count + 1 if is_decode else 1
        prompts = [prefix + self._generate_random_ids(prompt_length) for prefix in self._prefixes]
        start_time = time.perf_counter()
        streams = [
            model.stream(prompt, max_tokens=max_tokens, ignore_eos=True, speculate=False)
            for prompt in prompts
        ]
        if is_decode:
            while not all(stream.reply.tokens for stream in streams) and model.advance():
                pass
            start_time = time.perf_counter()
        untimed_count = sum(len(stream.reply.tokens) for stream in streams)
        on_start()
        while model.advance():
            pass
        seconds = time.perf_counter() - start_time
        replies = [stream.finish() for stream in streams]
        if is_decode:
            return sum(len(reply.tokens) for reply in replies) - untimed_count, seconds
        return sum(r.timings.prompt_tokens - r.timings.cached_tokens for r in replies), seconds

    def _generate_random_ids(self, count: int) -> list[int]:
        ids: list[int] = self._rng.integers(self._model.config.vocab_size, size=count).tolist()
        return ids
