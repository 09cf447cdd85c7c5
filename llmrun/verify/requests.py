"""Batching, prefix reuse, preemption, speculation and device argmax must not change a reply."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from llmrun.api import Model, Reply
from llmrun.backends import Backend
from llmrun.core.batch import KV_BLOCK_SIZE, count_blocks
from llmrun.engine.spec_decode.cost_model import CostModel
from llmrun.graph.caches import AttentionGroup, RecurrentGroup
from llmrun.graph.graph import Graph
from llmrun.loader import ModelFiles
from llmrun.verify.checks import MismatchError, SkipCheck

_MIN_TOKEN_COUNT = 100
_NEW_TOKEN_COUNT = 12
_MARGIN = 50  # tokens after the long prompt: for its variants, their suffixes and the reply
_MAX_WINDOW = 1024  # prompts that pass a longer one would dominate the run time
_OPTIONS: dict[str, Any] = {
    "max_tokens": _NEW_TOKEN_COUNT, "ignore_eos": True, "digest": True, "speculate": False,
    "seed": 1, "temperature": 1.0, "top_p": 0.9, "top_k": 0,
}  # fmt: skip
# With a digest, the host takes the argmax. A model's default penalty would force that too.
_HOST_GREEDY_OPTIONS = _OPTIONS | {
    "temperature": 0.0, "repeat_penalty": 1.0, "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}  # fmt: skip


def compute_kv_memory(backend: Backend) -> int:
    """Return the peak KV memory of these checks, in bytes."""
    byte_count = 4 * backend.compute_cache_bytes(2 * KV_BLOCK_SIZE)
    if (window := _find_min_window(backend.graph)) and window <= _MAX_WINDOW:
        position_count = _compute_window_prompt_length(window) + _MARGIN
        return max(byte_count, 2 * backend.compute_cache_bytes(position_count))
    return byte_count


class _ZeroCostModel(CostModel):
    """Never pauses drafting, so that the checks see many accepted and rejected drafts."""

    def _compute_verification_cost(self, draft_count: int) -> float:
        return 0.0


class RequestChecks:
    """Each compares replies with the same requests run alone, uncached and without speculation."""

    def __init__(self, files: ModelFiles, backend: Backend, token_ids: Sequence[int]) -> None:
        self._files, self._backend, self._token_ids = files, backend, tuple(token_ids)
        self._long_length = len(token_ids) - _MARGIN  # a reply crosses into a second block
        self._window = _find_min_window(backend.graph)
        self._get_expected_reply = cache(self._generate_unbatched)

    def get_checks(self) -> dict[str, Callable[[], str]]:
        checks = {
            "batching": self._check_batching,
            "prefix reuse": self._check_prefix_reuse,
            "eviction": lambda: self._check_eviction(self._token_ids),
            "speculation": self._check_speculation,
            "device argmax": self._check_device_argmax,
        }
        if self._window:
            checks["sliding window, prefix reuse"] = self._check_window_prefix_reuse
            checks["sliding window, eviction"] = lambda: self._check_eviction(
                self._create_window_token_ids()
            )
        return checks

    def _check_batching(self) -> str:
        prompts = self._create_batch_prompts()
        with self._create_model() as model:
            self._check_replies(model.generate_many(prompts, **_OPTIONS))
        return f"{len(prompts)} requests together"

    def _check_prefix_reuse(self) -> str:
        lengths = self._long_length + 12, self._long_length + 10, 30
        cached_counts = self._check_shared_prefixes(self._token_ids, lengths)
        _require_cache_hits(cached_counts[1:])
        return f"{sum(cached_counts)} tokens reused"

    def _check_window_prefix_reuse(self) -> str:
        """Resume after the released blocks and within them: first cached, and then overwritten."""
        token_ids = self._create_window_token_ids()
        length = len(token_ids) - _MARGIN
        lengths = length + 12, length + 10, KV_BLOCK_SIZE + 2, 30
        cached_counts = self._check_shared_prefixes(token_ids, lengths)
        _require_cache_hits(cached_counts[1:2])
        min_kv_memory = self._backend.compute_cache_bytes(len(token_ids))
        cached_counts += self._check_shared_prefixes(token_ids, lengths, min_kv_memory)
        return f"{sum(cached_counts)} tokens reused"

    def _check_eviction(self, token_ids: Sequence[int]) -> str:
        """If the replies cross into another block, two requests start, and one is preempted."""
        length = len(token_ids) - _MARGIN
        running_count = 1 + (count_blocks(length + _NEW_TOKEN_COUNT) > count_blocks(length))
        prompts = [token_ids[start : start + length] for start in (2, 3, 2)]
        with self._create_model(running_count * self._backend.compute_cache_bytes(length)) as model:
            self._check_replies(model.generate_many(prompts, **_OPTIONS))
        return f"{len(prompts)} requests in the memory of {running_count} of their prompts"

    def _check_speculation(self) -> str:
        """A text of two distinct tokens repeats often enough for accepted and rejected drafts."""
        pair = self._token_ids[:2]
        prompt = [pair[token_id % 2] for token_id in self._token_ids[: self._long_length - 10]]
        options = {"max_tokens": 48, "logit_bias": dict.fromkeys(pair, 100)}
        options |= {"temperature": 2.0, "top_p": 1.0}
        reply = self._generate_unbatched(prompt, **options, speculate=True)
        _check_equal(reply, self._generate_unbatched(prompt, **options))
        timings = reply.timings
        if not timings.guessed_tokens:
            raise SkipCheck("the reply had no repetition to propose draft tokens from")
        return f"{timings.accepted_tokens} of {timings.guessed_tokens} draft tokens accepted"

    def _check_device_argmax(self) -> str:
        """Greedy requests get `OutputKind.TOKENS`, at first beside a request that needs logits."""
        prompts = self._create_batch_prompts()
        device_options = _HOST_GREEDY_OPTIONS | {"digest": False, "speculate": True}
        with self._create_model() as model:
            sampled = model.stream(prompts[1], **_OPTIONS | {"max_tokens": 6})
            replies = model.generate_many(prompts, **device_options)
            _check_equal(sampled.finish(), self._generate_unbatched(prompts[1], max_tokens=6))
        for prompt, reply in zip(prompts, replies):
            _check_tokens(reply, self._generate_unbatched(prompt, **_HOST_GREEDY_OPTIONS))
        return f"{len(prompts)} greedy requests match the host's argmax"

    def _check_shared_prefixes(
        self, token_ids: tuple[int, ...], lengths: Sequence[int], kv_memory: int | None = None
    ) -> list[int]:
        """Run a prompt that starts with each of `lengths` tokens. Return their cached counts."""
        suffixes = [token_ids[:-6:-1]]
        if any(isinstance(group, RecurrentGroup) for group in self._backend.graph.cache_groups):
            suffixes.append(token_ids[-7:])  # a branch point gets a snapshot only after a miss
        replies, cached_counts = [], []
        with self._create_model(kv_memory) as model:
            for length in lengths:
                replies += [model.generate(token_ids[:length] + s, **_OPTIONS) for s in suffixes]
                cached_counts.append(replies[-1].timings.cached_tokens)
        self._check_replies(replies)
        return cached_counts

    def _create_batch_prompts(self) -> list[tuple[int, ...]]:
        lengths = 1, 7, self._long_length, 40, 2
        return [self._token_ids[start : start + length] for start, length in enumerate(lengths)]

    def _create_window_token_ids(self) -> tuple[int, ...]:
        assert self._window
        graph = self._backend.graph
        if self._window > _MAX_WINDOW:
            raise SkipCheck(f"the window of {self._window} tokens is longer than {_MAX_WINDOW}")
        token_count = _compute_window_prompt_length(self._window) + _MARGIN
        if token_count > graph.context_length:
            raise SkipCheck(f"needs a context of {token_count}")
        return tuple(np.random.default_rng(1).integers(graph.vocab_size, size=token_count).tolist())

    def _create_model(self, kv_memory: int | None = None) -> Model:
        """Return a model with an empty cache."""
        if self._backend.config.reduce == "native":
            raise SkipCheck("MPI's own all-reduce may round differently in each batch")
        if len(self._token_ids) < _MIN_TOKEN_COUNT:
            raise SkipCheck(f"needs a context of {_MIN_TOKEN_COUNT}")
        kv_memory = kv_memory or compute_kv_memory(self._backend)
        return Model(
            self._files, None, [self._backend], kv_memory, owns_backends=False,
            draft_costs=_ZeroCostModel(self._backend.graph),
        )  # fmt: skip

    def _generate_unbatched(self, prompt: Sequence[int], **options: Any) -> Reply:
        with self._create_model() as model:
            return model.generate(prompt, **_OPTIONS | options)

    def _check_replies(self, replies: list[Reply]) -> None:
        for reply in replies:
            _check_equal(reply, self._get_expected_reply(tuple(reply.prompt_tokens)))


def _find_min_window(graph: Graph) -> int | None:
    groups = (group for group in graph.cache_groups if isinstance(group, AttentionGroup))
    return min((group.window for group in groups if group.window), default=None)


def _compute_window_prompt_length(window: int) -> int:
    """The prompt releases its first block, and its reply crosses into a new one."""
    tokens_before_boundary = _NEW_TOKEN_COUNT // 2
    block_count = 1 + count_blocks(window + tokens_before_boundary)
    return block_count * KV_BLOCK_SIZE - tokens_before_boundary


def _require_cache_hits(cached_counts: Sequence[int]) -> None:
    if not all(cached_counts):
        raise MismatchError("a shared prefix was recomputed")


def _check_tokens(actual: Reply, expected: Reply) -> None:
    subject = _describe_reply(expected)
    for index, (actual_id, expected_id) in enumerate(zip(actual.tokens, expected.tokens)):
        if actual_id != expected_id:
            raise MismatchError(f"token {index} of {subject} is {actual_id}, not {expected_id}")
    if len(actual.tokens) != len(expected.tokens):
        raise MismatchError(
            f"{subject} has {len(actual.tokens)} tokens, not {len(expected.tokens)}"
        )


def _check_equal(actual: Reply, expected: Reply) -> None:
    _check_tokens(actual, expected)
    if actual.logits_digest != expected.logits_digest:
        raise MismatchError(f"the logits of {_describe_reply(expected)} differ from the baseline's")


def _describe_reply(reply: Reply) -> str:
    return f"the reply to a prompt of {len(reply.prompt_tokens)} tokens"
