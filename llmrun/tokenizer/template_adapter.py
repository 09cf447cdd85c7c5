"""Adapting chats to one template, whose capabilities are found by rendering probes."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, lru_cache, partial, reduce
from typing import Any

from llmrun.core.sampling_params import REASONING_EFFORTS
from llmrun.tokenizer.coverage import (
    PROBE_TOOL,
    ChatField,
    are_fields_identified,
    build_probe,
    find_omitted_field,
    list_fields,
)
from llmrun.tokenizer.messages import (
    THINK_END,
    Chat,
    Message,
    dump_json,
    set_reasoning,
    split_reasoning,
)
from llmrun.tokenizer.rewrites import REWRITES
from llmrun.tokenizer.rewrites.base import Rewrite
from llmrun.tokenizer.rewrites.calls import (
    convert_calls_to_text,
    convert_unmatched_results,
    inline_names,
    serialize_arguments,
    sort_results,
)
from llmrun.tokenizer.rewrites.reasoning import inline_reasoning
from llmrun.tokenizer.rewrites.tools import describe_tools_in_prompt
from llmrun.tokenizer.rewrites.turns import convert_developer_to_system
from llmrun.tokenizer.sandbox import SENTINEL, TemplateRejectedError

MAX_CACHED_PLANS = 1024
_EFFORT_LEVELS = tuple(effort for effort in REASONING_EFFORTS if effort != "none")

# The variables that turn reasoning off, in templates that ignore `enable_thinking`.
_THINKING_SWITCHES: tuple[tuple[str, object], ...] = (
    ("thinking", False),
    ("reasoning", False),
    ("disable_reasoning", True),
    ("thinking_mode", "disabled"),
    ("thinking_budget", 0),
    ("reasoning_effort", "none"),
    ("reasoning_effort", "minimal"),
)
_OPEN_THINK_TAG = re.compile(r"<((?:\w+[|:])?think(?::\w+)?)>(\s*)\Z")
_MAX_TAG_LENGTH = 64
# The trailing space shows whether the template trims the final message.
_CONTINUATION_MARKER = f"CONTINUE{SENTINEL[::-1]} "

_USER = {"role": "user", "content": "PROBEuser"}
_ASSISTANT = {"role": "assistant", "content": "PROBEassistant"}
_CALL_ID = "PROBEid00"
_FUNCTION = {"name": "PROBEname", "arguments": {"value": "PROBEargument"}}
_CALLS = [{"type": "function", "id": _CALL_ID, "function": _FUNCTION}]
_CALLER = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_RESULT = {"role": "tool", "name": "PROBEname", "tool_call_id": _CALL_ID, "content": "PROBEresult"}

RewritePlan = tuple[Rewrite, ...]
PlanRenderer = Callable[[RewritePlan], str | TemplateRejectedError]

_TOOL_PROMPT_PLAN = (
    inline_names,
    convert_unmatched_results,
    convert_calls_to_text,
    describe_tools_in_prompt,
)


class TemplateAdapter:
    """Renders a chat unchanged if the template outputs all of it, else with a minimal rewrite.

    `run_template` maps template variables to the rendered text. May be used from several threads.
    """

    def __init__(self, source: str, run_template: Callable[[Mapping[str, Any]], str]) -> None:
        self._source = source
        self._run_template = run_template
        self._plans: dict[bytes, RewritePlan] = {}

    def render(self, chat: Chat, check_length: Callable[[str], None]) -> str:
        """Return the prompt, with sentinels. `check_length` sees it before it is searched."""
        chat = self._prepare_chat(chat)
        is_reasoning_optional = _has_reasoning(chat) and self._handles_reasoning
        fields = list_fields(chat, is_reasoning_optional=is_reasoning_optional)

        @lru_cache(maxsize=2)
        def render_plan(plan: RewritePlan) -> str | TemplateRejectedError:
            return self._try_render(_apply_plan(plan, chat), fields, check_length)

        prompt = render_plan(())
        other_text = self._source + dump_json(chat.variables)
        if isinstance(prompt, str) and are_fields_identified(fields, prompt, other_text):
            return _close_think_tag(prompt, chat)

        # Finding a short or repeated text proves nothing, so a probe of the same structure must
        # render completely too. Its result depends on no text, and is cached.
        probe = build_probe(chat)
        probe_fields = list_fields(probe, is_reasoning_optional=is_reasoning_optional)

        def render_probe_plan(plan: RewritePlan) -> str | TemplateRejectedError:
            return self._try_render(_apply_plan(plan, probe), probe_fields)

        def render_both(plan: RewritePlan) -> str | TemplateRejectedError:
            probe_prompt = render_probe_plan(plan)
            return render_plan(plan) if isinstance(probe_prompt, str) else probe_prompt

        plan = self._find_cached_plan(probe, render_probe_plan)
        if not isinstance(render_plan(plan), str):  # the cause is in a text or a tool's schema
            plan = _find_plan(chat, render_both)
        prompt = render_plan(plan)
        if not isinstance(prompt, str):
            raise prompt
        return _close_think_tag(prompt, chat)

    @cached_property
    def has_native_tools(self) -> bool:
        return "PROBEname" in self._render_probe([_USER], [PROBE_TOOL])

    def _prepare_chat(self, chat: Chat) -> Chat:
        """Apply the rewrites whose need does not show as an error or as omitted text."""
        if any(m["role"] == "developer" for m in chat.messages) and not self._has_developer_role:
            chat = convert_developer_to_system(chat)
        uses_tool_prompt = bool(chat.tools) and not self.has_native_tools
        sorted_chat = sort_results(chat)
        if sorted_chat != chat and (uses_tool_prompt or not self._renders_result_ids):
            chat = sorted_chat
        if uses_tool_prompt:
            chat = _apply_plan(_TOOL_PROMPT_PLAN, chat)
        return replace(chat, variables=self._resolve_reasoning_variables(chat.variables))

    def _resolve_reasoning_variables(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        if variables.get("enable_thinking") is False:
            variables = {**self._thinking_switch, **variables}
        if (effort := variables.get("reasoning_effort")) in _EFFORT_LEVELS:
            variables = {**variables, "reasoning_effort": self._reasoning_efforts[effort]}
        return variables

    def _find_cached_plan(self, probe: Chat, render_plan: PlanRenderer) -> RewritePlan:
        key = hashlib.sha256(dump_json(vars(probe)).encode(errors="replace")).digest()
        if (plan := self._plans.get(key)) is None:
            plan = () if isinstance(render_plan(()), str) else _find_plan(probe, render_plan)
            if len(self._plans) >= MAX_CACHED_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def _try_render(
        self, chat: Chat, fields: list[ChatField], check_length: Callable[[str], None] | None = None
    ) -> str | TemplateRejectedError:
        """Return the prompt, or the error if the template rejects `chat` or omits a field."""
        try:
            prompt = self._render_chat(chat)
        except TemplateRejectedError as error:
            return error
        if check_length:
            check_length(prompt)
        if field := find_omitted_field(fields, prompt.replace(SENTINEL, ""), self._source):
            return TemplateRejectedError(f"the chat template omits {field.location}")
        return prompt

    def _render_chat(self, chat: Chat) -> str:
        if any("tool_calls" in m for m in chat.messages) and self._needs_serialized_arguments:
            chat = serialize_arguments(chat)
        if not chat.continue_final_message:
            return self._run_with_defaults(chat)
        *history, final = chat.messages
        final = {**final, "content": final["content"] + _CONTINUATION_MARKER}
        prompt = self._run_with_defaults(replace(chat, messages=[*history, final]))
        prefix, marker, suffix = prompt.rpartition(_CONTINUATION_MARKER.strip())
        if not marker:
            raise TemplateRejectedError("the chat template omits the final message")
        return prefix if suffix.startswith(" ") else prefix.rstrip()

    def _run_with_defaults(self, chat: Chat) -> str:
        variables = {
            "tools": chat.tools or None,
            "documents": None,
            "add_generation_prompt": not chat.continue_final_message,
            **chat.variables,
            "messages": chat.messages,
        }
        try:
            return self._run_template(variables)
        except TemplateRejectedError:
            if not self._needs_extra_variables:
                raise
        return self._run_template({**_make_extra_variables(chat), **variables, "tools": chat.tools})

    # Capability probes. Each runs once, when a request first depends on it.

    def _render_probe(
        self, messages: Sequence[Message], tools: Sequence[Any] = (), **variables: Any
    ) -> str:
        """Return the rendered text, or an empty string if the template rejects the input."""
        try:
            return self._run_with_defaults(Chat(list(messages), list(tools), variables))
        except TemplateRejectedError:
            return ""

    @cached_property
    def _needs_extra_variables(self) -> bool:
        try:
            self._run_template({"messages": [_USER], "tools": None, "add_generation_prompt": True})
        except TemplateRejectedError:
            return True
        return False

    @cached_property
    def _needs_serialized_arguments(self) -> bool:
        chat = Chat([_USER, set_reasoning(_CALLER, ""), _RESULT])
        return "PROBEargument" not in self._render_probe(chat.messages) and (
            "PROBEargument" in self._render_probe(serialize_arguments(chat).messages)
        )

    @cached_property
    def _renders_result_ids(self) -> bool:
        return self._render_probe([_USER, _CALLER, _RESULT]).count(_CALL_ID) > 1

    @cached_property
    def _has_developer_role(self) -> bool:
        return _is_recognized(
            "developer", lambda role: self._render_probe([{"role": role, "content": "x"}, _USER])
        )

    @cached_property
    def _handles_reasoning(self) -> bool:
        """Whether the template outputs the reasoning field anywhere, or strips reasoning blocks."""
        reasoning = "PROBEreasoning"
        answer = set_reasoning(_ASSISTANT, reasoning)
        variables: dict[str, Any] = {"add_generation_prompt": False, "enable_thinking": True}
        for messages in ([_USER, set_reasoning(_CALLER, reasoning), _RESULT], [_USER, answer]):
            prompt = self._render_probe(messages, **variables)
            if reasoning in prompt or THINK_END in prompt:
                return True
        inlined = inline_reasoning(Chat([_USER, answer, _USER, _ASSISTANT, _USER]))
        prompt = self._render_probe(inlined.messages)
        return _ASSISTANT["content"] in prompt and reasoning not in prompt

    @cached_property
    def _thinking_switch(self) -> dict[str, object]:
        def render_with(name: str, value: object) -> str:
            return self._render_probe([_USER], **{name: value})  # type: ignore[arg-type]

        default_prompt = render_with("enable_thinking", False)
        if default_prompt != render_with("enable_thinking", True):
            return {}
        for name, value in _THINKING_SWITCHES:
            if render_with(name, value) not in ("", default_prompt) and (
                not isinstance(value, str) or _is_recognized(value, partial(render_with, name))
            ):
                return {name: value}
        return {}

    @cached_property
    def _reasoning_efforts(self) -> dict[str, str]:
        """Map each effort to the nearest one that the template accepts; ties go to the higher."""
        ranks = {effort: rank for rank, effort in enumerate(_EFFORT_LEVELS)}
        accepted = [e for e in reversed(ranks) if self._render_probe([_USER], reasoning_effort=e)]
        return {
            effort: min(accepted, key=lambda other: abs(ranks[other] - rank), default=effort)
            for effort, rank in ranks.items()
        }


def _has_reasoning(chat: Chat) -> bool:
    return any(m.get("reasoning_content") or split_reasoning(m)[0] for m in chat.messages)


def _make_extra_variables(chat: Chat) -> dict[str, str]:
    """FireFunction's template reads these without a default."""
    return {"functions": dump_json(chat.tools), "datetime": date.today().strftime("%b %d %Y")}


def _is_recognized(value: str, render_with: Callable[[str], str]) -> bool:
    """Whether the template accepts `value` and treats it unlike an arbitrary string."""
    prompt = render_with(value)
    return bool(prompt) and prompt != render_with("PROBEvalue").replace("PROBEvalue", value)


def _apply_plan(plan: RewritePlan, chat: Chat) -> Chat:
    return reduce(lambda result, rewrite: rewrite(result), plan, chat)


def _find_plan(chat: Chat, render_plan: PlanRenderer) -> RewritePlan:
    """Start from all rewrites, and remove one at a time until each remaining one is necessary."""
    # Calls written as text make other rewrites look unnecessary, so that is decided first.
    plan = tuple(rewrite for rewrite in REWRITES if rewrite is not convert_calls_to_text)
    if not isinstance(render_plan(plan), str):
        plan = REWRITES
        if isinstance(error := render_plan(plan), TemplateRejectedError):
            raise error
    rewritten = _apply_plan(plan, chat)
    previous_plan = None
    while plan != previous_plan:
        previous_plan = plan
        for rewrite in previous_plan:
            candidate_plan = tuple(other for other in plan if other is not rewrite)
            candidate = _apply_plan(candidate_plan, chat)
            if candidate == rewritten or isinstance(render_plan(candidate_plan), str):
                plan, rewritten = candidate_plan, candidate
    return plan


def _close_think_tag(prompt: str, chat: Chat) -> str:
    """With reasoning turned off, close a reasoning block that the generation prompt opens."""
    match = _OPEN_THINK_TAG.search(prompt[-_MAX_TAG_LENGTH:])
    is_thinking_off = chat.variables.get("enable_thinking") is False
    if not match or not is_thinking_off or chat.continue_final_message:
        return prompt
    end_tag = f"{SENTINEL}</{match[1]}>"
    return f"{prompt}\n{end_tag}\n\n" if match[2] else prompt + end_tag
