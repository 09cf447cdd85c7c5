"""Reporting of a finished reply: its JSON object, its summary line and any truncation."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from llmrun.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from llmrun.api import Model, Reply

_FINISH_SUFFIXES = {"length": " · cut off at the limit", None: " · interrupted"}


def serialize_reply(reply: "Reply") -> dict[str, Any]:
    """Return the object that `--json` and `--batch` print. Its keys are a public interface."""
    timings = reply.timings
    result: dict[str, Any] = {
        "text": reply.text,
        "content": reply.content,
        "reasoning": reply.reasoning,
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": call.arguments}
            for call in reply.tool_calls
        ],
        "tokens": reply.tokens,
        "prompt_tokens": reply.prompt_tokens,
        "finish_reason": reply.finish_reason,
        "seed": reply.seed,
        "logits_digest": reply.logits_digest,
        "timings": {
            "prompt_tokens": timings.prompt_tokens,
            "cached_tokens": timings.cached_tokens,
            "prompt_seconds": timings.prompt_seconds,
            "generated_tokens": timings.generated_tokens,
            "decode_seconds": timings.decode_seconds,
            "guessed_tokens": timings.guessed_tokens,
            "accepted_tokens": timings.accepted_tokens,
            "prefill_tokens_per_s": timings.prefill_tokens_per_s,
            "decode_tokens_per_s": timings.decode_tokens_per_s,
        },
    }
    if reply.logprobs:
        result["logprobs"] = [
            {"token": entry.token, "logprob": entry.logprob, "top": entry.top}
            for entry in reply.logprobs
        ]
    return result


def format_summary(reply: "Reply") -> str:
    timings = reply.timings
    cached = f" ({timings.cached_tokens} cached)" if timings.cached_tokens else ""
    return (
        f"{timings.prompt_tokens} tokens in{cached}{_format_rate(timings.prefill_tokens_per_s)}"
        f" · {timings.generated_tokens} out{_format_rate(timings.decode_tokens_per_s)}"
        f" · seed {reply.seed}{_FINISH_SUFFIXES.get(reply.finish_reason, '')}"
    )


def format_kv_limit_note(model: "Model") -> str | None:
    """Return a note if the KV cache budget holds fewer tokens than the model's context length."""
    if model.context >= model.config.context:
        return None
    return (
        f"note: the KV cache budget limits the context to {model.context} of "
        f"{model.config.context} tokens; increase --kv-memory"
    )


def has_filled_context(reply: "Reply", model: "Model") -> bool:
    token_count = len(reply.prompt_tokens) + len(reply.tokens)
    return reply.finish_reason == "length" and token_count >= model.context


def find_truncation_error(reply: "Reply", model: "Model", options: Mapping[str, Any]) -> str | None:
    """Return an error message if output that `options` constrain is incomplete."""
    from llmrun.tokenizer.tool_choice import ToolChoice

    params = SamplingParams.from_keywords(options)
    is_constrained = params.constrains_content or ToolChoice.from_params(params).is_required
    if params.constrains_content and reply.stop_string is not None:
        cause = f"the stop string {reply.stop_string!r}"
    elif not is_constrained or reply.finish_reason != "length":
        return None
    elif has_filled_context(reply, model):
        cause = f"the context length of {model.context} tokens"
    else:
        cause = f"max_tokens={len(reply.tokens)}"
    return (
        f"the {'constrained' if params.schema is None else 'JSON'} output was truncated by {cause}"
    )


def _format_rate(tokens_per_s: float) -> str:
    return f", {tokens_per_s:.{0 if tokens_per_s >= 100 else 1}f}/s" if tokens_per_s else ""
