"""The options of one request, validated here for all interfaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, Self, get_args

from llmrun.core.backend_config import require_integer
from llmrun.core.errors import Error

DEFAULT_TEMPERATURE, DEFAULT_TOP_P = 0.7, 0.9
# For the options that neither the request nor the model's files set.
FALLBACK_DEFAULTS = {
    "temperature": DEFAULT_TEMPERATURE, "top_p": DEFAULT_TOP_P, "top_k": 0, "min_p": 0.0,
    "repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0,
}  # fmt: skip
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
MAX_LOGPROBS = 100
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
REASONING_EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    # Prompt rendering
    system: str | None = None
    raw: bool = False  # continue the text, without the chat template
    think: bool = True
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"  # in OpenAI's form
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None  # a chat template variable
    continue_final_message: bool = False
    parse_special: bool = True  # whether control-token text in a raw prompt becomes control tokens
    chat_template_kwargs: Mapping[str, Any] | None = None

    # Prefix caching
    cache_prompt: bool = True  # False recomputes the whole prompt
    cache_salt: str | None = None  # only requests with equal salts share cached blocks

    # Sampling. None selects the model's default.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None  # applies to prompt and output tokens
    presence_penalty: float | None = None  # these two apply to output tokens only
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    schema: Mapping[str, Any] | None = None
    grammar: str | None = None  # in llguidance's dialect of Lark
    seed: int | None = None
    choice: int = 0  # selects an independent random stream for the same seed
    speculate: bool = True

    # Stop conditions
    max_tokens: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False

    # Additional outputs
    echo: bool = False  # the text starts with the prompt, and so do the logprobs
    logprobs: int | None = None  # the number of top logprobs beside each token's own
    digest: bool = False

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Validate keyword arguments or JSON members. None selects the default."""
        if unknown := sorted(keywords.keys() - {field.name for field in fields(cls)}):
            raise Error(f"there is no option {unknown[0]!r}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    @property
    def stops(self) -> Sequence[str]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop

    @property
    def constrains_content(self) -> bool:
        return self.schema is not None or self.grammar is not None

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _NUMBER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                _require_number(name, value, minimum, maximum)
        for name, (min_integer, max_integer) in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                require_integer(name, value, min_integer, max_integer)
        for description, (expected_type, names) in _FIELD_TYPES.items():
            for name in names:
                value = getattr(self, name)
                if value is not None and not isinstance(value, expected_type):
                    raise Error(f"{name} must be {description}, not {type(value).__name__}")
        for token_id, bias in (self.logit_bias or {}).items():
            require_integer("a token id in logit_bias", token_id, 0)
            _require_number("a logit_bias", bias, -100, 100)
        if len(self.stops) > MAX_STOPS or not all(
            isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in self.stops
        ):
            raise Error(f"stop takes up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        if self.reasoning_effort not in (None, *REASONING_EFFORTS):
            raise Error(
                f"reasoning_effort must be one of {', '.join(REASONING_EFFORTS)}, "
                f"not {self.reasoning_effort!r:.40}"
            )
        if self.schema is not None and self.grammar is not None:
            raise Error("schema and grammar cannot both be set")
        if self.raw and self.system is not None:
            raise Error("a system message needs the chat template, which raw turns off")


_NUMBER_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2), "top_p": (0, 1), "min_p": (0, 1), "repeat_penalty": (0.01, 100),
    "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2),
}  # fmt: skip
_INTEGER_RANGES: dict[str, tuple[int, int | None]] = {
    "top_k": (0, None), "max_tokens": (0, None), "seed": (-(2**63), 2**64 - 1), "choice": (0, None),
    "logprobs": (0, MAX_LOGPROBS),
}  # fmt: skip
_FIELD_TYPES: dict[str, tuple[Any, list[str]]] = {
    "a bool": (bool, [
        "raw", "think", "parallel_tool_calls", "continue_final_message", "parse_special",
        "cache_prompt", "speculate", "ignore_eos", "echo", "digest",
    ]),
    "a string": (str, ["system", "grammar", "cache_salt"]),
    "a list": (list | tuple, ["tools"]),
    "a mapping": (Mapping, ["chat_template_kwargs", "logit_bias", "schema"]),
    "a string or a list": (Sequence, ["stop"]),
    "a string or a mapping": (str | Mapping, ["tool_choice"]),
}  # fmt: skip


def _require_number(name: str, value: Any, minimum: float, maximum: float) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and minimum <= value <= maximum):
        raise Error(f"{name} must be a number from {minimum} to {maximum}, not {value!r}")
