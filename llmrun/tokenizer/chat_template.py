"""Rendering a chat with the model's template, tracking which control tokens the template wrote.

Before rendering, each control token in the template's own strings is prefixed with a random
sentinel, and only prefixed occurrences become control tokens. Messages therefore cannot inject
one, even in fragments that the template concatenates.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from llmrun.core.errors import Error
from llmrun.core.vocabulary import AddedToken, Vocabulary
from llmrun.tokenizer import sandbox
from llmrun.tokenizer.added_tokens import AddedTokenMatcher
from llmrun.tokenizer.messages import ROLES, THINK_END, Chat, normalize_messages, validate_tools
from llmrun.tokenizer.rewrites.reasoning import extract_reasoning
from llmrun.tokenizer.sandbox import SENTINEL
from llmrun.tokenizer.template_adapter import TemplateAdapter


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        control_tokens = [token for token in vocabulary.added_tokens if token.control]
        self._control_matcher = AddedTokenMatcher(control_tokens)
        self._control_texts = [token.text for token in control_tokens]
        # A template may also concatenate a control token, as in '<|' + role + '|>'.
        self._role_prefixes = sorted(
            {
                text[:offset]
                for text in self._control_texts
                for role in ROLES
                if (offset := text.find(role)) > 0
            }
        )
        self._adapters: dict[str, TemplateAdapter] = {}
        if vocabulary.templates:
            sandbox.start_worker()

    def get_source(self, *, with_tools: bool = False) -> str:
        templates = self._vocabulary.templates
        name = "tool_use" if with_tools and "tool_use" in templates else "default"
        if name not in templates:
            raise Error(f"{self._vocabulary.source} has no default chat template")
        if not isinstance(templates[name], str):
            raise Error(f"the chat template of {self._vocabulary.source} is not text")
        return templates[name]

    @property
    def has_native_tools(self) -> bool:
        """False if tools are described by llmrun's own `<tool_call>` prompt."""
        return self._get_adapter(with_tools=True).has_native_tools

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
        check_length: Callable[[str], None] = lambda text: None,
    ) -> list[str | AddedToken]:
        """Return the prompt as text, control token, text, ..., text.

        `variables` may include `continue_final_message`, as in transformers. `check_length` is
        called with the rendered text, and may raise to skip the remaining work.
        """
        chat = self._build_chat(messages, tools, dict(variables))
        adapter = self._get_adapter(with_tools=bool(chat.tools))
        try:
            prompt = adapter.render(chat, lambda text: check_length(text.replace(SENTINEL, "")))
        except RecursionError:
            raise Error("the messages or tools are nested too deeply") from None
        return self._split_control_tokens(prompt)

    def _build_chat(self, messages: object, tools: object, variables: dict[str, Any]) -> Chat:
        reserved_names = {"messages", "tools", "chat_template", *self._vocabulary.named_tokens}
        if conflicts := sorted(variables.keys() & reserved_names):
            raise Error(f"{conflicts[0]} cannot be set as a template variable")
        is_continuation = bool(variables.pop("continue_final_message", False))
        valid_tools = [] if tools is None else validate_tools(tools)
        chat = Chat(normalize_messages(messages), valid_tools, variables, is_continuation)
        if is_continuation:
            if chat.messages[-1]["role"] != "assistant" or "tool_calls" in chat.messages[-1]:
                raise Error(
                    "continue_final_message requires a final assistant message without tool calls"
                )
            if variables.get("add_generation_prompt"):
                raise Error("continue_final_message and add_generation_prompt cannot both be true")
        # The template's `</think>` then has a sentinel, and would not match the tag in a message.
        return extract_reasoning(chat) if self._control_matcher.match_at(THINK_END, 0) else chat

    def _get_adapter(self, *, with_tools: bool) -> TemplateAdapter:
        source = self.get_source(with_tools=with_tools)
        if source not in self._adapters:
            named_tokens = {
                name: SENTINEL + text for name, text in self._vocabulary.named_tokens.items()
            }
            template = sandbox.Template(
                source, self._control_texts, self._role_prefixes, named_tokens
            )
            self._adapters[source] = TemplateAdapter(source, partial(sandbox.render, template))
        return self._adapters[source]

    def _split_control_tokens(self, prompt: str) -> list[str | AddedToken]:
        head, *segments = prompt.split(SENTINEL)
        parts: list[str | AddedToken] = []
        texts = [head]
        for segment in segments:
            if token := self._control_matcher.match_at(segment, 0):
                parts += ["".join(texts), token]
                texts = [segment.removeprefix(token.text)]
            else:
                texts.append(segment)
        return [*parts, "".join(texts)]
