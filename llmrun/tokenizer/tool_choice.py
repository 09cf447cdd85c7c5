"""Resolution of `tools`, `tool_choice` and `parallel_tool_calls`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from llmrun.core.errors import Error
from llmrun.core.sampling_params import SamplingParams
from llmrun.tokenizer.messages import get_function

MAX_TOOLS = 128

type Tool = Mapping[str, Any]


@dataclass(frozen=True)
class ToolChoice:
    tools: Sequence[Tool] = ()  # the callable tools; the prompt lists only these
    is_required: bool = False
    is_parallel: bool = True

    @classmethod
    def from_params(cls, params: SamplingParams) -> Self:
        offered = _index_tools(params.tools or (), "tools")
        is_parallel = params.parallel_tool_calls
        match params.tool_choice:
            case "none":
                mode, names = "auto", []
            case "auto" | "required" as mode:
                names = list(offered)
            case {"type": "function", "function": {"name": str(name)}}:
                mode, names, is_parallel = "required", [name], False
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]},
            }:
                names = list(_index_tools(allowed, "tool_choice.allowed_tools.tools"))
            case _:
                raise Error("tool_choice must be none, auto, required, a function or allowed_tools")
        if missing := [name for name in names if name not in offered]:
            raise Error(f"tool_choice names {missing[0]!r:.80}, which is not in tools")
        if mode == "required" and not names:
            raise Error("tool_choice requires a call, but there are no tools")
        return cls([offered[name] for name in names], mode == "required", is_parallel)

    @property
    def functions(self) -> dict[str, Mapping[str, Any]]:
        return {function["name"]: function for function in map(get_function, self.tools)}

    @property
    def needs_grammar(self) -> bool:
        return self.is_required or any(each.get("strict") for each in self.functions.values())


def _index_tools(tools: Sequence[Tool], path: str) -> dict[str, Tool]:
    if len(tools) > MAX_TOOLS:
        raise Error(f"{path} has {len(tools)} entries; the limit is {MAX_TOOLS}")
    tools_by_name: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        name = get_function(tool, f"{path}[{index}]")["name"]
        if tool.get("type", "function") != "function" or not name:
            raise Error(f"{path}[{index}] must have the type function, and a non-empty name")
        if name in tools_by_name:
            raise Error(f"{path} has two functions named {name!r:.80}")
        tools_by_name[name] = tool
    return tools_by_name
