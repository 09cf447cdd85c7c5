"""Seeded, agent-like chat histories that use every role and text field of OpenAI's API.

Each text is a unique word, so a substring search shows whether it reached the prompt.
"""

import json
import random
from dataclasses import dataclass, field

CALL_ID_FORMATS = ["call_{:024d}", "c{:08d}", "{}", "functions.search:{}", "toolu-{}-é"]


@dataclass
class History:
    messages: list[dict] = field(default_factory=list)
    tools: list[dict] = field(default_factory=list)
    required_words: list[str] = field(default_factory=list)
    reasoning_words: list[str] = field(default_factory=list)  # a template may remove these


def generate_history(seed: int) -> History:
    return _HistoryGenerator(seed).generate()


class _HistoryGenerator:
    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._history = History()
        self._word_count = 0

    def generate(self) -> History:
        rng, history = self._rng, self._history
        history.tools = [self._make_tool() for _ in range(rng.choice([0, 1, 2]))]
        for _ in range(rng.choice([0, 1, 1, 2, 3])):
            self._add_system_message()
        if rng.random() < 0.8:
            self._add_user_message()
        steps = [self._add_user_message, self._add_assistant_message, self._add_calls] * 3
        steps += [self._add_system_message, self._add_legacy_call, self._add_unmatched_result]
        for _ in range(rng.randint(1, 5)):
            rng.choice(steps)()
        return history

    def _make_word(self, kind: str) -> str:
        self._word_count += 1
        word = f"{kind}{self._word_count}z"
        is_reasoning = kind == "reasoning"
        (self._history.reasoning_words if is_reasoning else self._history.required_words).append(
            word
        )
        return word

    def _make_content(self, kind: str) -> str | list[dict]:
        if self._rng.random() < 0.15:
            return [{"type": "text", "text": self._make_word(kind)} for _ in range(2)]
        return self._make_word(kind) + self._rng.choice(["", "", ' "é" <&>\n\n🦙 '])

    def _make_tool(self) -> dict:
        function = {"name": self._make_word("tool")}
        if self._rng.random() < 0.8:
            function["description"] = self._make_word("description")
        if self._rng.random() < 0.8:
            name = self._make_word("parameter")
            function["parameters"] = {"type": "object", "properties": {name: self._make_schema()}}
            if self._rng.random() < 0.7:
                function["parameters"]["required"] = [name]
        return {"type": "function", "function": function}

    def _make_schema(self) -> dict:
        match self._rng.randrange(7):
            case 0:
                return {"type": "string", "enum": [self._make_word("enum")]}
            case 1:
                return {"anyOf": [{"type": "integer"}, {"type": "null"}]}
            case 2:
                properties = {self._make_word("parameter"): self._make_schema()}
                return {"type": "array", "items": {"type": "object", "properties": properties}}
        return {"type": "string", "description": self._make_word("description")}

    def _make_function(self) -> dict:
        name = self._make_word("call")
        match self._rng.randrange(10):
            case 0:
                arguments = '{"truncated": "' + self._make_word("argument")
            case 1:
                arguments = json.dumps([self._make_word("argument")])
            case 2:
                arguments = self._rng.choice(["", "{}"])
            case _:
                arguments = json.dumps({self._make_word("key"): self._make_word("argument")})
        return {"name": name, "arguments": arguments}

    def _add_message(self, role: str, **fields: object) -> None:
        if role not in ("tool", "function") and self._rng.random() < 0.1:
            fields["name"] = self._make_word("name")
        if role == "assistant" and self._rng.random() < 0.15:
            fields["reasoning_content"] = self._make_word("reasoning")
        self._history.messages.append({"role": role, **fields})

    def _add_system_message(self) -> None:
        role = self._rng.choice(["system", "system", "developer"])
        self._add_message(role, content=self._make_content("rule"))

    def _add_user_message(self) -> None:
        self._add_message("user", content=self._make_content("question"))

    def _add_assistant_message(self) -> None:
        match self._rng.randrange(8):
            case 0:
                fields = {"content": None, "refusal": self._make_word("refusal")}
            case 1:
                fields = {"content": [{"type": "refusal", "refusal": self._make_word("refusal")}]}
            case 2:
                block = f"<think>\n{self._make_word('reasoning')}\n</think>\n\n"
                fields = {"content": block + self._make_word("answer")}
            case _:
                fields = {"content": self._make_content("answer"), "annotations": []}
        self._add_message("assistant", **fields)

    def _add_calls(self) -> None:
        rng, calls = self._rng, []
        for _ in range(rng.choice([1, 1, 2, 3])):
            if rng.random() < 0.1:
                custom = {"name": self._make_word("call"), "input": self._make_word("argument")}
                call = {"type": "custom", "custom": custom}
            else:
                call = {"type": "function", "function": self._make_function()}
            calls.append({"id": rng.choice(CALL_ID_FORMATS).format(self._word_count), **call})
        content = self._make_content("answer") if rng.random() < 0.3 else None
        self._add_message("assistant", content=content, tool_calls=calls)
        result_count = len(calls) - (rng.random() < 0.1)  # a call may have been cancelled
        for call in rng.sample(calls, result_count):
            self._add_message("tool", tool_call_id=call["id"], content=self._make_content("result"))

    def _add_legacy_call(self) -> None:
        function = self._make_function()
        self._add_message("assistant", content=None, function_call=function)
        content = self._make_word("result") if self._rng.random() < 0.8 else None
        self._add_message("function", name=function["name"], content=content)

    def _add_unmatched_result(self) -> None:
        self._add_message("tool", tool_call_id="truncated", content=self._make_content("result"))
