"""Converting a prompt (text, token ids or messages) to token ids."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from llmrun.core.errors import Error
from llmrun.core.sampling_params import SamplingParams
from llmrun.tokenizer.prompt_length import check_request_length, check_text_length
from llmrun.tokenizer.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
NO_TOKENIZER_MESSAGE = "this model has no tokenizer; specify one with --tokenizer"


def encode_prompt(
    prompt: Prompt,
    params: SamplingParams,
    tokenizer: Tokenizer | None,
    max_token_count: int | None = None,
) -> tuple[list[int], bool]:
    """Return the prompt's token ids, and whether the chat template was applied.

    Raises ContextLengthError for a text that is too far above `max_token_count` to be worth
    tokenizing. The caller compares the exact length of the returned ids with its context length.
    """
    if not isinstance(prompt, str | list | tuple | range | np.ndarray):
        type_name = type(prompt).__name__
        raise Error(f"a prompt is text, a list of token ids or a list of messages, not {type_name}")
    if not isinstance(prompt, str) and not any(isinstance(item, Mapping) for item in prompt):
        if params.system is not None:
            raise Error("a system message cannot be added to token ids")
        _check_no_tools(params)
        return validate_token_ids(prompt), False
    if tokenizer is None:
        raise Error(NO_TOKENIZER_MESSAGE)
    if isinstance(prompt, str):
        if params.raw or (not tokenizer.has_template and params.system is None):
            _check_no_tools(params)
            parse_special = params.parse_special
            if max_token_count is not None:
                check_text_length(prompt, tokenizer, max_token_count, parse_special=parse_special)
            return tokenizer.encode(prompt, special=parse_special), False
        prompt = [{"role": "user", "content": prompt}]
    return _encode_messages(list(prompt), params, tokenizer, max_token_count), True


def _check_no_tools(params: SamplingParams) -> None:
    if params.tools:
        raise Error("tools need the chat template, which is not applied to raw text or token ids")


def _encode_messages(
    messages: list[Any], params: SamplingParams, tokenizer: Tokenizer, max_token_count: int | None
) -> list[int]:
    if params.system is not None:
        messages = [{"role": "system", "content": params.system}, *messages]
    variables = _build_template_variables(params)
    if max_token_count is None:
        return tokenizer.encode_rendered(
            tokenizer.template.render(messages, params.tools, variables)
        )
    check_request_length([messages, params.tools, variables], tokenizer, max_token_count)
    check_length = partial(
        check_text_length, tokenizer=tokenizer, max_token_count=max_token_count, parse_special=True
    )
    rendered = tokenizer.template.render(messages, params.tools, variables, check_length)
    return tokenizer.encode_rendered(rendered)


def _build_template_variables(params: SamplingParams) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if not params.think or params.reasoning_effort == "none":
        variables["enable_thinking"] = False
    elif params.reasoning_effort is not None:
        variables["reasoning_effort"] = params.reasoning_effort
    if params.continue_final_message:
        variables["continue_final_message"] = True
    variables.update(params.chat_template_kwargs or {})
    return variables


def validate_token_ids(items: Any) -> list[int]:
    if not isinstance(items, Sequence | np.ndarray):
        raise Error(f"token ids must be a list, not {type(items).__name__}")
    for item in items:
        if type(item) is not int and (isinstance(item, bool) or not isinstance(item, Integral)):
            raise Error(f"a token id must be an integer, not {type(item).__name__}")
    return [int(item) for item in items]
