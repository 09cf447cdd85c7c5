"""The results of generation: a `Reply`, and the `Piece`s that it is streamed in."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from llmrun.engine.sampler import Logits, find_argmax, find_top_tokens
from llmrun.tokenizer.parsers.output_parser import ToolCall

__all__ = ["FinishReason", "Logprob", "Piece", "Reply", "Timings", "ToolCall", "compute_logprob"]

FinishReason = Literal["stop", "length"]


class Logprob(NamedTuple):
    """Computed from the raw logits, before temperature, penalties and grammars."""

    token: int
    logprob: float | None  # None for the first prompt token
    top: tuple[tuple[int, float], ...] = ()  # (token id, logprob), in descending order


def compute_logprob(token_id: int, logits: Logits, top_logprob_count: int) -> Logprob:
    max_logit = logits[find_argmax(logits)]
    log_sum = float(max_logit) + float(np.log(np.exp(logits - max_logit).sum()))
    top_ids = find_top_tokens(logits, top_logprob_count).tolist() if top_logprob_count else []
    top = tuple((top_id, float(logits[top_id]) - log_sum) for top_id in top_ids)
    return Logprob(token_id, float(logits[token_id]) - log_sum, top)


class Piece(NamedTuple):
    """One increment of a `Reply`. Its strings are empty while the text is being buffered."""

    text: str
    tokens: tuple[int, ...] = ()  # generated tokens; an echoed prompt has none
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: FinishReason | None = None  # set on the last piece
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Timings:
    prompt_tokens: int
    cached_tokens: int  # prompt tokens found in the prefix cache
    prompt_seconds: float  # from submission to the first token
    generated_tokens: int
    decode_seconds: float  # from the first token to the last
    guessed_tokens: int  # draft tokens
    accepted_tokens: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


@dataclass(frozen=True)
class Reply:
    text: str  # with all markup, but without the reasoning block under a schema or grammar
    tokens: list[int]  # without the end token
    prompt_tokens: list[int]
    finish_reason: FinishReason | None  # None if unfinished or aborted
    seed: int
    logits_digest: str | None
    logprobs: list[Logprob] | None
    timings: Timings
    content: str = ""  # the text without reasoning and tool calls
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = None  # the stop string that ended the reply
