"""The Python API: `load` and `Model`."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from llmrun.backends import Backend, mpi, open_backend
from llmrun.core.backend_config import (
    BackendConfig,
    parse_shares,
    require_integer,
)
from llmrun.core.checkpoint import Checkpoint
from llmrun.core.errors import Error
from llmrun.core.progress import Progress, ignore_progress
from llmrun.core.sampling_params import SamplingParams
from llmrun.core.sizes import parse_size
from llmrun.engine.engine import ENGINE
from llmrun.engine.generation import GenerationRequest
from llmrun.engine.input_processor import InputProcessor, ProcessedInput
from llmrun.engine.outputs import Piece, Reply, ToolCall
from llmrun.engine.request import LogitsRequest
from llmrun.engine.sampler import Logits, Sampler, prepare_sampling
from llmrun.engine.scheduler import MAX_STREAMS
from llmrun.engine.spec_decode.cost_model import CostModel
from llmrun.engine.spec_decode.drafters import DraftHead, DraftModel
from llmrun.engine.spec_decode.proposer import Proposer
from llmrun.engine.stream import Stream
from llmrun.loader import DEFAULT_MODEL, ModelFiles, open_model
from llmrun.models import build_graph, get_architecture
from llmrun.runtime.backend import DeviceBackend
from llmrun.tokenizer.prompts import NO_TOKENIZER_MESSAGE, Prompt, validate_token_ids
from llmrun.tokenizer.tokenizer import Tokenizer

__all__ = ["Model", "Piece", "Reply", "Stream", "ToolCall", "load"]

DEFAULT_STREAMS = 18  # three tiles of rows
_DRAFT_HEAD_BATCH_TOKENS = 48
StrPath = str | os.PathLike[str]


def load(
    model: StrPath = DEFAULT_MODEL,
    *,
    context: int | None = None,
    kv_memory: int | str | None = None,
    tokenizer: StrPath | None = None,
    random_weights: bool = False,
    draft: StrPath | None = None,
    max_streams: int = DEFAULT_STREAMS,
    max_batch_tokens: int | None = None,
    progress: Progress = ignore_progress,
    threads: int | None = None,
    backend: str = "threaded",
    isa: str | None = None,
    split: str = "rows",
    shares: str | Iterable[float] | None = None,
    reduce: str = "ordered",
) -> "Model":
    """Open a llama2.c or GGUF file, a Hugging Face directory or a hub name. See docs/python.md."""
    config = BackendConfig(
        backend, threads, isa, split, parse_shares(shares), reduce, max_batch_tokens or 0
    )
    if backend == "mpi":  # only rank 0 returns
        mpi.join_process_group({"model": model, "draft": draft, "context": context, **vars(config)})
    require_integer("max_streams", max_streams, 1, MAX_STREAMS)
    kv_bytes = parse_size(kv_memory) if isinstance(kv_memory, str) else kv_memory
    for name, value in (("context", context), ("kv_memory", kv_bytes)):
        if value is not None:
            require_integer(name, value, 1)

    kwargs: dict[str, Any] = dict(
        tokenizer=tokenizer, random_weights=random_weights, progress=progress
    )
    all_files = [files := open_model(model, context=context, **kwargs)]
    if draft is not None:
        all_files.append(open_model(draft, **kwargs))
        _check_draft_vocabulary(*all_files)
    vocabulary = files.load_vocabulary()
    text_tokenizer = None if vocabulary is None else Tokenizer(vocabulary)

    with ExitStack() as on_failure:
        backends = [
            on_failure.enter_context(backend)
            for backend in _open_backends([each.checkpoint for each in all_files], config, progress)
        ]
        prepare_sampling(progress)
        loaded = Model(
            files, text_tokenizer, backends, kv_bytes, max_streams=max_streams,
            required_context=context, progress=progress,
        )  # fmt: skip
        on_failure.pop_all()
    return loaded


def _open_backends(
    checkpoints: list[Checkpoint], config: BackendConfig, progress: Progress
) -> Iterator[Backend]:
    """Yield the backend of the first checkpoint, and then that of its draft model or draft head."""
    target, draft = checkpoints[0], checkpoints[-1]
    graph, architecture, head = build_graph(target), get_architecture(draft.config.family), None
    if architecture.needs_target and config.backend == "mpi":
        raise Error(f"the mpi backend cannot run a {architecture.name} draft head")
    if architecture.needs_target or (draft is target and config.backend != "mpi"):
        head = architecture.build_draft_head(draft, target, graph)
    backend = open_backend(graph.with_hidden_state_output() if head else graph, config, progress)
    yield backend
    if head and isinstance(backend, DeviceBackend):
        config = replace(config, max_batch_tokens=_DRAFT_HEAD_BATCH_TOKENS)
        yield open_backend(head, config, progress, backend)
    elif draft is not target:
        yield open_backend(build_graph(draft), config, progress)


def _check_draft_vocabulary(target: ModelFiles, draft: ModelFiles) -> None:
    target_size, draft_size = (files.checkpoint.config.vocab_size for files in (target, draft))
    target_vocab, draft_vocab = target.load_vocabulary(), draft.load_vocabulary()
    if target_vocab and draft_vocab:
        if any(a != b for a, b in zip(target_vocab.tokens, draft_vocab.tokens)):
            raise Error(f"{draft.name} cannot draft for {target.name}: their tokens differ")
    elif target_size != draft_size:
        raise Error(f"{draft.name} has {draft_size} tokens, but {target.name} has {target_size}")


class Model:
    """A loaded model. Several threads may use it at once; their requests share its batches.

    `options` are the fields of `llmrun.core.sampling_params.SamplingParams`.
    """

    def __init__(
        self, files: ModelFiles, tokenizer: Tokenizer | None, backends: list[Backend],
        kv_memory: int | None = None, *, max_streams: int = DEFAULT_STREAMS,
        required_context: int | None = None, max_context: int | None = None,
        owns_backends: bool = True, draft_costs: CostModel | None = None,
        progress: Progress = ignore_progress,
    ) -> None:  # fmt: skip
        """`backends` are the model's and then any draft model's. Use `load` to get a model."""
        self.name, self.config, self.files = files.name, files.checkpoint.config, files
        self.backend, self._owned_backends = backends[0], backends if owns_backends else []
        self.max_streams, self._tokenizer, self._progress = max_streams, tokenizer, progress
        max_context = min(max_context or self.config.context, self.config.context)
        self._scheduler = ENGINE.add_model(
            backends, kv_memory, required_context, max_context, max_streams
        )
        self._draft_costs = draft_costs or CostModel(
            *(each.graph for each in backends), isa=self.backend.config.isa
        )
        self.context = self._scheduler.context  # the model's, or what the KV budget can hold

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise Error(NO_TOKENIZER_MESSAGE)
        return self._tokenizer

    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        return self.stream(prompt, **options).finish()

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Reply]:
        """Return the reply to each prompt. All prompts are validated before any is run."""
        streams = map(self._submit, self._input_processor.process_prompts(prompts, options))
        with closing(self.ahead(streams)) as started:  # a traceback would keep them running
            return [stream.finish() for stream in started]

    def ahead(self, streams: Iterable[Stream]) -> Generator[Stream, None, None]:
        """Yield `streams`, starting enough of them in advance to keep the batches full."""
        started: deque[Stream] = deque()
        try:
            for stream in streams:
                started.append(stream)
                if len(started) >= 8 * self.max_streams:
                    yield started.popleft()
            while started:
                yield started.popleft()
        finally:
            for stream in started:
                stream.close()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Validate and queue a request. It runs whenever any stream of this model is awaited."""
        return self._submit(self._input_processor.process_prompt(prompt, options))

    def stream_choices(self, prompt: Prompt, n: int, **options: Any) -> list[Stream]:
        """Queue `n` requests with consecutive `choice` values. The input is processed once."""
        return self._submit_choices([self._input_processor.process_prompt(prompt, options)], n)

    def stream_many(self, prompts: Iterable[Prompt], n: int = 1, **options: Any) -> list[Stream]:
        """Validate all `prompts`, then queue `n` choices for each, in the order of the prompts."""
        return self._submit_choices(self._input_processor.process_prompts(prompts, options), n)

    def encode_prompt(self, prompt: Prompt, **options: Any) -> list[int]:
        """Return the token ids that `generate` would use, even if they exceed the context."""
        return self._input_processor.encode_prompt(prompt, options)

    def advance(self) -> bool:
        """Run one step for all streams, for callers that `poll`. False once no work is left."""
        self._scheduler.advance()
        return self._scheduler.has_requests

    def logits(self, ids: Sequence[int]) -> Logits:
        """Return a float32 array with one row for each position."""
        ids = self._input_processor.check_token_ids(validate_token_ids(ids))
        result = np.empty((len(ids), self.config.vocab_size), np.float32)
        self.score(ids, lambda first, rows: np.copyto(result[first : first + len(rows)], rows))
        return result

    def score(
        self, ids: Sequence[int], take: Callable[[int, Logits], None], start: int = 0
    ) -> None:
        """`logits` in bounded memory: calls `take(position, rows)` for the rows from `start` on."""
        request = LogitsRequest(
            self._input_processor.check_token_ids(validate_token_ids(ids)), start, take
        )
        require_integer("start", start, 0, len(ids) - 1)
        try:
            self._scheduler.submit(request)
            self._scheduler.run_until(lambda: request.done)
        finally:
            request.done = True
        if request.error:
            raise request.error

    def close(self) -> None:
        """Fail any unfinished requests, and free the weights, the caches and the threads."""
        self._scheduler.close()
        for backend in self._owned_backends:
            backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _input_processor(self) -> InputProcessor:
        return InputProcessor(
            self._tokenizer,
            self.files.defaults,
            vocab_size=self.config.vocab_size,
            context=self.context,
            is_limited_by_memory=self.context < self.config.context,
            needs_checkpoints=not all(g.keeps_all_blocks for g in self.backend.graph.cache_groups),
        )

    def _submit_choices(self, all_inputs: list[ProcessedInput], n: int) -> list[Stream]:
        require_integer("n", n, 1)
        return [self._submit(inputs.with_choice(i)) for inputs in all_inputs for i in range(n)]

    def _submit(self, inputs: ProcessedInput) -> Stream:
        request = GenerationRequest(inputs, self._create_proposer(inputs.params), self._progress)
        return Stream(request, self._scheduler)

    def _create_proposer(self, params: SamplingParams) -> Proposer | None:
        if not params.speculate:
            return None
        if not self._scheduler.draft_caches:
            return Proposer(self._draft_costs)
        (cache,), vocab_size = self._scheduler.draft_caches, self.config.vocab_size
        if cache.backend.graph.target:
            return Proposer(self._draft_costs, Sampler(params), DraftHead(cache, vocab_size))
        drafter = DraftModel(cache, vocab_size, params.cache_salt)
        return Proposer(self._draft_costs, Sampler(params), drafter)
