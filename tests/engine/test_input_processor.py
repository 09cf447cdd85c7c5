import llguidance
import pytest

from llmrun.core.errors import ContextLengthError, Error
from llmrun.engine.input_processor import MAX_CACHED_GRAMMARS
from tests.scripted import ScriptedModel, build_object_schema, build_tool

TOOLS = [build_tool("weather"), build_tool("clock")]


@pytest.fixture
def compiled_grammars(monkeypatch):
    """The source of each grammar that llguidance compiles during the test."""
    sources, create_matcher = [], llguidance.LLMatcher

    def record_source(tokenizer, source, **kwargs):
        sources.append(source)
        return create_matcher(tokenizer, source, **kwargs)

    monkeypatch.setattr(llguidance, "LLMatcher", record_source)
    return sources


def test_model_defaults_apply_unless_the_request_sets_the_option():
    defaults = dict(
        temperature=0.3, top_p=0.8, top_k=5, min_p=0.1, repeat_penalty=1.2, presence_penalty=0.5,
        frequency_penalty=0.25, max_tokens=9, stop=("x",),
    )  # fmt: skip
    neutral = dict.fromkeys(defaults, 0) | {"repeat_penalty": 1, "stop": ()}
    processor = ScriptedModel(**defaults).processor
    for options, expected in [
        ({}, defaults),
        (dict.fromkeys(defaults), defaults),
        (neutral, neutral),
    ]:
        params = processor.process_prompt("Hi", options).params
        assert {name: getattr(params, name) for name in defaults} == expected


@pytest.mark.parametrize(("prompt_length", "expected"), [(4, 6), (10, 8182)])
def test_max_sequence_length_includes_the_prompt(prompt_length, expected):
    processor = ScriptedModel(max_sequence_length=10).processor
    assert processor.process_prompt([5] * prompt_length, {}).params.max_tokens == expected


def test_suppressed_tokens_are_never_sampled():
    (token_id,) = ScriptedModel().tokenizer.encode("x")
    model = ScriptedModel(suppressed_token_ids=(token_id,))
    assert model.generate("yx", logit_bias={token_id: 100}).text == "y"


def test_a_grammar_is_compiled_once_across_prompts_and_requests(compiled_grammars):
    processor = ScriptedModel().processor
    schema = build_object_schema(**{f"key_{index}": {"type": "integer"} for index in range(2000)})
    options = {"schema": schema, "logit_bias": dict.fromkeys(range(256), 1)}
    inputs = processor.process_prompts(["a", "b", "c"], options)
    assert inputs[0].logit_bias is inputs[2].logit_bias
    processor.process_prompt("d", options)
    assert len(compiled_grammars) == 1


def test_the_grammar_cache_evicts_the_least_recently_used(compiled_grammars):
    model = ScriptedModel()
    values = [*range(MAX_CACHED_GRAMMARS), 0, MAX_CACHED_GRAMMARS, 0, 1]
    assert [int(model.generate("", schema={"const": value}).text) for value in values] == values
    assert len(compiled_grammars) == MAX_CACHED_GRAMMARS + 2


def test_an_invalid_prompt_is_named_by_its_index():
    processor = ScriptedModel().processor
    with pytest.raises(ContextLengthError, match=r"^prompts\[1\]: .*9000 tokens.* 8192"):
        processor.process_prompts([[5], [5] * 9000], {})
    with pytest.raises(Error, match=r"^temperature"):
        processor.process_prompts([[5]], {"temperature": -1})


def test_the_prompt_lists_only_the_callable_tools():
    model = ScriptedModel()

    def list_tool_names(tool_choice):
        ids = model.processor.encode_prompt("Hi", {"tools": TOOLS, "tool_choice": tool_choice})
        return [name for name in ("weather", "clock") if name in model.tokenizer.decode(ids)]

    assert list_tool_names("auto") == ["weather", "clock"]
    assert list_tool_names(TOOLS[1]) == ["clock"]
    assert list_tool_names("none") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": build_tool("other")}, "'other'"),
        ({"tools": TOOLS * 2}, "two functions named 'weather'"),
        ({"tools": [build_tool(f"f{index}") for index in range(129)]}, "128"),
        ({"tools": [{**TOOLS[0], "type": "custom"}]}, r"tools\[0\]"),
        ({"tools": [5]}, r"tools\[0\]"),
        ({"tools": [build_tool("f", {"type": "array"}, strict=True)]}, "'f'.*object"),
        ({"tools": TOOLS, "tool_choice": "required", "raw": True}, "chat template"),
        ({"logit_bias": {10**6: 1}}, "1000000"),
    ],
)
def test_invalid_options_are_rejected_with_the_cause(options, message):
    with pytest.raises(Error, match=message):
        ScriptedModel().processor.process_prompt("Hi", options)


def test_default_stop_strings_do_not_truncate_constrained_output():
    model, script = ScriptedModel(stop=("User:",)), '"User: Ada"'
    assert model.generate(script).text == '"'
    assert model.generate(script, schema={"type": "string"}).text == script
    assert model.generate(script, schema={"type": "string"}, stop="Ada").text == '"User: '
