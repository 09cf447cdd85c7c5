import json
import random
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest

from llmrun.core.errors import GrammarError
from llmrun.tokenizer.grammar import GrammarCompiler
from llmrun.tokenizer.json_schema import MAX_GRAMMAR_CHARACTERS, build_lenient_json_rule
from llmrun.tokenizer.tokenizer import Tokenizer
from tests.scripted import ScriptedModel, build_object_schema, build_tool, get_calls

INT64 = {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}


@pytest.fixture(scope="module")
def model():
    return ScriptedModel()


def find_allowed_ids(matcher, vocab_size):
    logits = np.ones(vocab_size, np.float32)
    matcher.apply_mask(logits)
    assert set(logits) <= {1, -np.inf}
    return set(np.flatnonzero(logits == 1))


def generate_call(model, schema, value, strict):
    """Return the argument that a model which prefers `value` generates in a required call."""
    script = (
        f'<tool_call>\n{{"name": "f", "arguments": {{"x": {json.dumps(value)}}}}}\n</tool_call>'
    )
    tools = [build_tool("f", build_object_schema(x=schema), strict)]
    ((_, arguments),) = get_calls(model.generate(script, tools=tools, tool_choice="required"))
    return arguments["x"]


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_random_replies_match_the_schema_and_whitespace_is_bounded(kind):
    model = ScriptedModel(kind=kind)
    properties = {"name": {"type": "string", "maxLength": 4}, "é▁🦙": {"$ref": "#/$defs/digits"}}
    schema = build_object_schema(**properties) | {
        "$defs": {"digits": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3}},
        "x-guidance": {"whitespace_flexible": True},
    }
    size, get_bytes = model.tokenizer.size, model.tokenizer.get_token_bytes
    whitespace_ids = [token_id for token_id in range(size) if get_bytes(token_id).isspace()]
    for seed in range(20):
        reply = model.generate_random(seed, whitespace_ids if seed % 2 else (), schema=schema)
        value = json.loads(reply.text)
        assert list(value) == list(properties)
        assert len(value["name"]) <= 4 and set(value["é▁🦙"]) <= {1, 2}


@pytest.mark.parametrize("padding_count", [-1, 0, 7])
def test_end_tokens_are_allowed_only_in_accepting_states(model, padding_count):
    vocabulary = model.tokenizer.vocabulary
    end_ids = (*vocabulary.end_ids, vocabulary.tokens.index("<|im_start|>"))
    tokenizer = Tokenizer(replace(vocabulary, end_ids=end_ids))
    size = tokenizer.size + padding_count
    matcher = GrammarCompiler(tokenizer, size, {}).compile("start: /[0-9]+/", "").create_matcher()
    digit_ids = {
        token_id for token_id in range(size) if tokenizer.get_token_bytes(token_id).isdigit()
    }
    assert find_allowed_ids(matcher, size) == digit_ids
    matcher.accept_token(min(digit_ids))
    assert find_allowed_ids(matcher, size) == digit_ids | set(end_ids) and not matcher.is_finished
    matcher.accept_token(end_ids[-1])
    assert matcher.is_finished and find_allowed_ids(matcher, size) == set(end_ids)


def test_a_failure_during_generation_is_a_grammar_error(model):
    (token_id,) = model.tokenizer.encode("x")
    with pytest.raises(GrammarError, match="cannot generate"):
        ScriptedModel(suppressed_token_ids=(token_id,)).generate("", grammar='start: /[0-9]/ "x"')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "nonsense"}, "nonsense"),
        ({"$ref": "#/missing"}, "missing"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, "propertyNames"),
        ({"type": "string", "format": "json-pointer"}, "json-pointer"),
        ({"not": {"type": "string"}}, "not"),
        ({"const": float("nan")}, "JSON"),
        ({"const": {1, 2}}, "JSON"),
        ({"const": "\ud800"}, "schema"),
        ({"const": "x" * MAX_GRAMMAR_CHARACTERS}, str(MAX_GRAMMAR_CHARACTERS)),
        ({"enum": [1234567890123456789]}, "1234567890123456789 in enum"),
        ({"const": {"id": [2**53 + 1]}}, "9007199254740993 in const"),
        ({"const": -(2**63)}, "const"),  # llguidance would overflow its stack
        ({"$ref": "#/components/id", "components": {"id": {"const": 10**18 + 1}}}, "const"),
        ({"type": "integer", "minimum": 1234567890123456789}, "minimum"),
        ({"type": "number", "maximum": 1e30}, "maximum"),
    ],
)
def test_unenforceable_schemas_are_rejected_before_generation(model, schema, cause):
    with pytest.raises(GrammarError, match=cause):
        model.processor.process_prompt("Hi", {"schema": schema})


def test_numeric_constants_are_exact_or_rejected(model):
    rng = random.Random(0)
    integers = [rng.choice([-1, 1]) * rng.getrandbits(bits) for bits in range(45, 70)]
    floats = [float(f"{rng.uniform(-9, 9):.{rng.randint(1, 17)}g}e{e}") for e in range(-30, 25)]
    accepted = []
    for value in [*integers, *floats, 2**53, 10**18, 2**63, 0.1, 1.0]:
        try:
            text = model.generate("", schema={"enum": [value]}).text
        except GrammarError:
            continue
        assert Decimal(text) == Decimal(str(value))
        accepted.append(value)
    assert {*integers[:9], 2**53, 10**18, 0.1, 1.0} <= set(accepted)


@pytest.mark.parametrize("number_type", ["integer", "number"])
@pytest.mark.parametrize("bound", [2**53, 2**53 + 3, 2**60, 10**18, 1234567890123456789, 2**64 - 1])
def test_large_bounds_never_allow_a_value_outside_them(model, number_type, bound):
    for keyword, sign, outside in [
        ("maximum", 1, bound + 1),
        ("exclusiveMaximum", 1, bound),
        ("minimum", -1, bound + 1),
        ("exclusiveMinimum", -1, bound),
    ]:
        schema = {"type": number_type, keyword: sign * bound}
        assert model.accepts(str(sign * (min(bound, 2**63) - 10**5)), schema=schema)
        assert not model.accepts(str(sign * outside), schema=schema, max_tokens=30)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (INT64, 1234567890123456789),
        (INT64, -1234567890123456789),
        ({"type": "number", "format": "double", "maximum": 1.7976931348623157e308}, 6.02e23),
        ({"type": "number", "minimum": 5e-324, "maximum": 0.1 + 0.2}, 0.25),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}),
        ({"type": "array", "uniqueItems": False, "maxItems": 2**63 - 1}, [1, 1]),
        ({"type": "string", "format": "password", "maxLength": 2**53, "deprecated": True}, "a"),
        (
            build_object_schema(title={"const": "a"}, enum={"default": 2**70}),
            {"title": "a", "enum": 1},
        ),
    ],
)
def test_harmless_keywords_are_accepted_in_strict_schemas(model, schema, value):
    assert generate_call(model, schema, value, strict=True) == value
    assert json.loads(model.generate(json.dumps(value), schema=schema).text) == value


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2]),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"a": 1}),
        ({"type": "string", "pattern": "^(?!x).*$"}, "a"),
        ({"type": "string", "format": "json-pointer"}, "/a"),
        ({"type": "integer", "enum": [1234567890123456789]}, 1234567890123456789),
        ({"type": "number", "multipleOf": 1e-12, "maximum": 1e30}, 1.5),
        ({"oneOf": [{"type": "integer"}, {"minimum": 1}], "not": {"const": 2}}, 0),
        ({"$ref": "#/missing"}, 1),
        ({"type": "integer", "multipleOf": 3000000001}, 3000000001),
        ({"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}, {"a": 1}),
    ],
)
def test_only_strict_tools_are_rejected_for_unenforceable_keywords(model, schema, value):
    assert generate_call(model, schema, value, strict=False) == value
    with pytest.raises(GrammarError):
        generate_call(model, schema, value, strict=True)


@pytest.mark.parametrize("keywords", [{"not": {"const": "b"}}, {"pattern": "(?=a)"}])
def test_a_non_strict_tool_keeps_its_enforceable_keywords(model, keywords):
    assert generate_call(model, {"enum": ["a"], **keywords}, "b", strict=False) == "a"


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_long_constant_is_generated_without_encoding_all_of_it_each_step(kind, monkeypatch):
    model, value, lengths = ScriptedModel(kind=kind), "the é🦙 answer " * 60, []
    encode = model.tokenizer.encode_continuation
    monkeypatch.setattr(
        model.tokenizer,
        "encode_continuation",
        lambda text: lengths.append(len(text)) or encode(text),
    )
    assert json.loads(model.generate_random(0, schema={"const": value}).text) == value
    assert 0 < max(lengths) < len(value) / 4


def test_a_request_that_exhausts_the_lexer_does_not_fail_others(monkeypatch):
    monkeypatch.setattr("llmrun.tokenizer.matcher_compiler.MAX_LEXER_STATES", 300)
    model, options = ScriptedModel(), {"grammar": 'start: "x" /(.*a.{12}){2}!/ | "y" /[0-9]+/'}
    compiled = model.processor.process_prompt("Hi", options).grammar
    running = compiled.create_matcher()
    running.accept_token(*model.tokenizer.encode("y"))
    with pytest.raises(GrammarError, match="too many states"):
        model.generate("x" + "".join(random.Random(0).choices("ab", k=300)), **options)
    assert set(model.tokenizer.encode("7")) < find_allowed_ids(running, model.vocab_size)
    assert model.processor.process_prompt("Hi", options).grammar is not compiled
    assert model.accepts("y12", **options)


@pytest.mark.parametrize("number", [-(2**63), 1234567890123456789])
def test_inexact_constant_in_an_embedded_schema_is_rejected(model, number):
    grammar = f'start: "\\"/" /"/ value # "\nvalue: %json {json.dumps({"const": number})}'
    with pytest.raises(GrammarError, match=f"the grammar: the number {number} in const"):
        model.generate("", grammar=grammar)


def test_embedded_schema_accepts_int64_bounds_and_keeps_its_options(model):
    schema = {"type": "array", "items": INT64, "x-guidance": {"item_separator": ";"}}
    grammar = f'start: "%json " /%json/ value "!" // %json\nvalue: %json {json.dumps(schema)}'
    script = "%json %json[-7;8]!"
    assert model.generate(script, grammar=grammar).text == script


def test_long_reference_chains_do_not_overflow_the_stack(model):
    definitions = {f"{index}": {"$ref": f"#/$defs/{index + 1}"} for index in range(5000)}
    schema = {"$ref": "#/$defs/0", "$defs": definitions | {"5000": {"const": 7}}}
    assert model.generate("", schema=schema).text == "7"
    assert build_lenient_json_rule(schema, "the schema").count("$ref") == 5001
    rules = "".join(f"r{index}: r{index + 1}\n" for index in range(12000))
    assert model.generate("", grammar=f'start: r0\n{rules}r12000: "7"').text == "7"
