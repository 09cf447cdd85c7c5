"""Request bodies. `SamplingParams` checks the ranges of the sampling options."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, Strict, ValidationError

from llmrun.core.sampling_params import ReasoningEffort
from llmrun.server.async_engine import MAX_CHOICES
from llmrun.server.errors import APIError
from llmrun.server.json_body import Json

MAX_TOP_LOGPROBS = 20

# Without `fail_fast`, a list of a million invalid items would produce a million errors.
ObjectList = Annotated[list[Json], Field(fail_fast=True)]
MessageList = Annotated[ObjectList, Field(min_length=1)]
TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0)]


class RequestBody(BaseModel):
    """Unknown fields are rejected, since the client may expect them to change the output."""

    model_config = ConfigDict(extra="forbid", strict=True)

    # These cannot change the output.
    IGNORED_FIELDS: ClassVar = {
        "user", "metadata", "store", "service_tier", "safety_identifier", "prediction",
        "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    }  # fmt: skip
    # These are unsupported, except with values that have no effect.
    NO_OP_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {
        "modalities": (["text"],), "verbosity": ("medium",), "functions": ([],),
        "function_call": ("none", "auto"), "suffix": ("",), "best_of": (1,),
    }  # fmt: skip

    model: str = ""

    @classmethod
    def from_json(cls, data: Json) -> Self:
        """A null selects the field's default."""
        fields = {
            name: value
            for name, value in data.items()
            if name not in cls.IGNORED_FIELDS
            and value not in (None, *cls.NO_OP_VALUES.get(name, ()))
        }
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            detail = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, detail["loc"]))[:100]
        if detail["type"] == "extra_forbidden":
            raise APIError(f"{param} is not supported", param=param, code="unsupported_parameter")
        raise APIError(f"{param or 'the body'}: {detail['msg']}", param=param or None)


class SamplingFields(BaseModel):
    """Fields that `SamplingParams` has under the same name."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Strict(False)], float] | None = None  # JSON keys are strings
    seed: int | None = None
    speculate: bool = True
    max_tokens: TokenCount | None = None
    stop: Any = None
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str | None = None

    def get_sampling_options(self) -> Json:
        options = {name: getattr(self, name) for name in SamplingFields.model_fields}
        if self.top_k == -1:  # vLLM's value for no limit
            options["top_k"] = 0
        return options


class TemplateFields(BaseModel):
    """The fields, other than `messages`, that determine a chat prompt."""

    tools: ObjectList = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # default: unless `continue_final_message`
    chat_template_kwargs: Json = {}

    def get_template_options(self) -> Json:
        variables = self.chat_template_kwargs
        if self.continue_final_message and self.add_generation_prompt:
            raise APIError(
                "continue_final_message and add_generation_prompt cannot both be true",
                param="add_generation_prompt",
            )
        if self.add_generation_prompt is False:
            variables = {**variables, "add_generation_prompt": False}
        return {
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "continue_final_message": self.continue_final_message,
            "chat_template_kwargs": variables,
        }


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(SamplingFields, RequestBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Json = {"type": "text"}

    def get_response_schema(self) -> Json | None:
        match self.response_format:
            case {"type": "text"}:
                return None
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "json_object", "schema": dict(schema)}:
                return schema
            case {"type": "json_object"}:
                return {"type": "object"}
        raise APIError(
            "response_format must have the type text, json_object, or json_schema with an object "
            "at json_schema.schema",
            param="response_format",
        )


class CompletionRequest(GenerationBody):
    prompt: Any = ""
    parse_special: bool = True
    echo: bool = False
    logprobs: TopLogprobCount | None = None


class ChatRequest(TemplateFields, GenerationBody):
    messages: MessageList
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0


class TokenizeRequest(TemplateFields, RequestBody):
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = Field(
        True, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    parse_special: bool = True
    messages: MessageList | None = None


class DetokenizeRequest(RequestBody):
    tokens: Annotated[list[int], Field(fail_fast=True)]
