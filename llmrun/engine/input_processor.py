"""From a prompt and options to the validated, tokenized and compiled input of a request."""

import hashlib
import json
import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from llmrun.core.errors import ContextLengthError, Error, GrammarError
from llmrun.core.sampling_params import FALLBACK_DEFAULTS, SamplingParams
from llmrun.engine.sampler import Logits, build_logit_bias, check_token_id
from llmrun.loader.model_files import SamplingDefaults
from llmrun.tokenizer.grammar import CompiledGrammar, GrammarCompiler
from llmrun.tokenizer.json_schema import build_json_rule, normalize_embedded_schemas
from llmrun.tokenizer.parsers.chat_format import ChatFormat, find_marker_tokens
from llmrun.tokenizer.parsers.reply_grammar import build_reply_grammar
from llmrun.tokenizer.prompts import NO_TOKENIZER_MESSAGE, Prompt, encode_prompt
from llmrun.tokenizer.tokenizer import Tokenizer
from llmrun.tokenizer.tool_choice import ToolChoice

MAX_CACHED_GRAMMARS = 4


@dataclass(frozen=True)
class ProcessedInput:
    """Read-only, so that the choices of one prompt can share it."""

    prompt_ids: list[int]
    params: SamplingParams  # with the model's defaults, `seed` and `max_tokens` resolved
    tool_choice: ToolChoice
    logit_bias: Logits | None  # one value for each token id
    grammar: CompiledGrammar | None
    chat_format: ChatFormat | None  # None if the chat template was not applied
    tokenizer: Tokenizer | None
    marker_tokens: Mapping[int, bytes]  # control tokens that the reply decodes as text
    turn_start: int | None  # see `InputProcessor._find_turn_start`

    def with_choice(self, offset: int) -> Self:
        return replace(self, params=replace(self.params, choice=self.params.choice + offset))


class InputProcessor:
    """Processes the requests of one model. Thread-safe."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        defaults: SamplingDefaults,
        *,
        vocab_size: int,
        context: int,
        is_limited_by_memory: bool,
        needs_checkpoints: bool = False,
    ) -> None:
        self._tokenizer, self._defaults, self._vocab_size = tokenizer, defaults, vocab_size
        self._context, self._needs_checkpoints = context, needs_checkpoints
        self._context_name = "KV memory budget" if is_limited_by_memory else "context"
        self._compilers: dict[bool, GrammarCompiler] = {}
        self._grammars: OrderedDict[bytes, CompiledGrammar] = OrderedDict()  # in LRU order
        self._cache_lock = threading.Lock()

    def process_prompt(self, prompt: Prompt, options: Mapping[str, Any]) -> ProcessedInput:
        return self._process_prompt(prompt, *self._process_options(options), {})

    def process_prompts(
        self, prompts: Iterable[Prompt], options: Mapping[str, Any]
    ) -> list[ProcessedInput]:
        """Process `options` once. An error in a prompt names its index."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise Error(f"prompts must be a list, not {type(prompts).__name__}")
        processed_options = self._process_options(options)
        grammars: dict[ChatFormat | None, CompiledGrammar] = {}
        results = []
        for index, prompt in enumerate(prompts):
            try:
                results.append(self._process_prompt(prompt, *processed_options, grammars))
            except GrammarError:
                raise
            except Error as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        return results

    def encode_prompt(self, prompt: Prompt, options: Mapping[str, Any]) -> list[int]:
        """Return the ids that `process_prompt` would, without checking their number."""
        params, _ = _apply_tool_choice(SamplingParams.from_keywords(options))
        return encode_prompt(prompt, params, self._tokenizer)[0]

    def check_token_ids(self, token_ids: list[int]) -> list[int]:
        if not token_ids:
            raise Error("the prompt is empty, and this model has no BOS token")
        if len(token_ids) > self._context:
            raise ContextLengthError(
                f"the prompt has {len(token_ids)} tokens, "
                f"but the {self._context_name} holds {self._context}"
            )
        for token_id in (min(token_ids), max(token_ids)):
            check_token_id(token_id, self._vocab_size)
        return token_ids

    def _process_options(
        self, options: Mapping[str, Any]
    ) -> tuple[SamplingParams, ToolChoice, Logits | None]:
        params, tool_choice = _apply_tool_choice(SamplingParams.from_keywords(options))
        if self._tokenizer is None and (params.stops or params.constrains_content):
            raise Error(NO_TOKENIZER_MESSAGE)
        logit_bias = build_logit_bias(
            params.logit_bias or {}, self._defaults.suppressed_token_ids, self._vocab_size
        )
        defaults: dict[str, Any] = {}
        for name, fallback in FALLBACK_DEFAULTS.items():
            if getattr(params, name) is None:
                model_default = getattr(self._defaults, name)
                defaults[name] = fallback if model_default is None else model_default
        # A default stop string would truncate valid JSON, with the finish reason "stop".
        if self._tokenizer and options.get("stop") is None and not params.constrains_content:
            defaults["stop"] = self._defaults.stop
        return replace(params, logit_bias=None, **defaults), tool_choice, logit_bias

    def _process_prompt(
        self,
        prompt: Prompt,
        params: SamplingParams,
        tool_choice: ToolChoice,
        logit_bias: Logits | None,
        grammars: dict[ChatFormat | None, CompiledGrammar],
    ) -> ProcessedInput:
        """`grammars` holds those that earlier prompts with the same `params` have used."""
        tokenizer = self._tokenizer
        prompt_ids, is_chat = encode_prompt(prompt, params, tokenizer, self._context)
        self.check_token_ids(prompt_ids)
        chat_format = None
        if tokenizer and is_chat:
            chat_format = _detect_chat_format(tokenizer, prompt, prompt_ids, params)
        elif tool_choice.needs_grammar:
            raise Error("required and strict tools need a prompt that uses the chat template")
        needs_grammar = params.constrains_content or tool_choice.needs_grammar
        if needs_grammar and chat_format not in grammars:
            grammars[chat_format] = self._get_grammar(params, tool_choice, chat_format)
        resolved_params = replace(
            params,
            seed=secrets.randbits(32) if params.seed is None else params.seed,
            max_tokens=self._resolve_max_tokens(params.max_tokens, len(prompt_ids)),
        )
        return ProcessedInput(
            prompt_ids, resolved_params, tool_choice, logit_bias, grammars.get(chat_format),
            chat_format, tokenizer, self._marker_tokens if is_chat else {},
            self._find_turn_start(prompt, prompt_ids, params) if is_chat else None,
        )  # fmt: skip

    def _find_turn_start(
        self, prompt: Any, prompt_ids: list[int], params: SamplingParams
    ) -> int | None:
        """Return the position of the first reply to the last user message, for a checkpoint.

        After the next user message, templates drop all reasoning from there on.
        """
        if not self._needs_checkpoints:
            return None
        roles = ["user"] if isinstance(prompt, str) else [each.get("role") for each in prompt]
        message_count = max((i + 1 for i, role in enumerate(roles) if role == "user"), default=0)
        if message_count in (0, len(roles)):
            return len(prompt_ids)
        try:
            return len(encode_prompt(prompt[:message_count], params, self._tokenizer)[0])
        except Error:  # the template accepts only the whole conversation
            return None

    def _resolve_max_tokens(self, max_tokens: int | None, prompt_length: int) -> int:
        if max_tokens is None:
            max_tokens = self._defaults.max_tokens
        max_length = self._defaults.max_sequence_length
        if max_tokens is None and max_length and max_length > prompt_length:
            max_tokens = max_length - prompt_length
        remaining_tokens = self._context - prompt_length
        return remaining_tokens if max_tokens is None else min(max_tokens, remaining_tokens)

    @cached_property
    def _marker_tokens(self) -> dict[int, bytes]:
        return find_marker_tokens(self._tokenizer) if self._tokenizer else {}

    def _get_grammar(
        self, params: SamplingParams, tool_choice: ToolChoice, chat_format: ChatFormat | None
    ) -> CompiledGrammar:
        """Return the cached grammar, or compile it while the calling thread waits."""
        inputs = [params.schema, params.grammar, vars(tool_choice), repr(chat_format)]
        try:
            key = hashlib.sha256(json.dumps(inputs, default=dict).encode()).digest()
        except (TypeError, ValueError, RecursionError) as error:
            raise GrammarError(f"schema and tools must be plain JSON data: {error}") from error
        with self._cache_lock:
            if key in self._grammars and not self._grammars[key].has_failed:
                self._grammars.move_to_end(key)
                return self._grammars[key]
        grammar = self._compile_grammar(params, tool_choice, chat_format)
        with self._cache_lock:
            self._grammars[key] = grammar
            if len(self._grammars) > MAX_CACHED_GRAMMARS:
                self._grammars.popitem(last=False)
        return grammar

    def _compile_grammar(
        self, params: SamplingParams, tool_choice: ToolChoice, chat_format: ChatFormat | None
    ) -> CompiledGrammar:
        assert self._tokenizer
        marker_tokens = self._marker_tokens if chat_format else {}
        compiler = self._compilers.setdefault(
            bool(marker_tokens), GrammarCompiler(self._tokenizer, self._vocab_size, marker_tokens)
        )
        subjects = ["a tool's schema"] if chat_format and tool_choice.tools else []
        content_rule, subgrammars = None, {}
        if params.schema is not None:
            subjects.append("the JSON schema")
            content_rule = build_json_rule(params.schema, subjects[-1])
        elif params.grammar is not None:
            subjects.append("the grammar")
            content_rule = "@content"
            subgrammars["content"] = normalize_embedded_schemas(params.grammar, subjects[-1])
        lark = f"start: {content_rule}"
        if chat_format:
            lark = build_reply_grammar(chat_format, tool_choice, content_rule)
        return compiler.compile(lark, " or ".join(subjects), **subgrammars)


def _apply_tool_choice(params: SamplingParams) -> tuple[SamplingParams, ToolChoice]:
    """Remove the tools that cannot be called from `params`."""
    tool_choice = ToolChoice.from_params(params)
    if params.tools is not None:
        params = replace(params, tools=tool_choice.tools or None)
    return params, tool_choice


def _detect_chat_format(
    tokenizer: Tokenizer, prompt: Any, prompt_ids: list[int], params: SamplingParams
) -> ChatFormat:
    """`prompt` has been validated by rendering it to `prompt_ids`."""
    variables = params.chat_template_kwargs or {}
    think = params.think and params.reasoning_effort != "none"
    content: Any = ""
    if variables.get("continue_final_message", params.continue_final_message):
        content = prompt[-1].get("content") or ""
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
    return ChatFormat.from_prompt(
        tokenizer,
        prompt_ids,
        has_tools=bool(params.tools),
        think=bool(variables.get("enable_thinking", think)),
        continued_content=content,
    )
