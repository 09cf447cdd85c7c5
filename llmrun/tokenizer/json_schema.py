"""Translation of JSON schemas to llguidance rules that accept valid instances only."""

import json
import math
import re
import sys
from collections.abc import Mapping
from decimal import Decimal
from enum import IntEnum
from fractions import Fraction
from functools import cache
from typing import Any

from llmrun.core.errors import GrammarError
from llmrun.tokenizer.matcher_compiler import compile_matcher

MAX_GRAMMAR_CHARACTERS = 200_000

# One line, with at most one space after a separator, so that whitespace cannot repeat endlessly.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ANNOTATIONS = {"title", "description", "$comment", "default", "examples", "x-guidance"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_UPPER_BOUNDS, _LOWER_BOUNDS = ("maximum", "exclusiveMaximum"), ("minimum", "exclusiveMinimum")
_SIZE_LIMITS = {"maxLength", "maxItems", "maxProperties"}
# llguidance supports these for some values only.
_PARTIALLY_SUPPORTED = {
    "pattern", "patternProperties", "minProperties", "maxProperties", "multipleOf",
    *_UPPER_BOUNDS, *_LOWER_BOUNDS,
}  # fmt: skip
# The formats that JSON Schema defines. Any other, such as OpenAPI's "int64", is an annotation.
_STANDARD_FORMATS = (
    "date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname",
    "ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uuid", "uri-template",
    "json-pointer", "relative-json-pointer", "regex",
)  # fmt: skip

# llguidance parses numbers into float64, correctly rounded only within these two limits, and
# computes ranges in int64, where -2**63 overflows its stack.
_MAX_EXACT_INTEGER, _MAX_EXACT_DECIMALS = 2**53, 22
_MAX_INT64 = 2**63 - 1

# Lark's `%json` directive, and the tokens that may contain its text: strings, comments, special
# tokens and regular expressions.
_LARK_TOKEN = re.compile(
    r'(?P<directive>%json\s*)|"(?:\\.|[^"\\])*+"|(?:#|//).*|<[^<>\s]+>|/(?:\\[\s\S]|[^/\\])++/'
)


class _Enforcement(IntEnum):
    EXACT = 0  # reject a schema that cannot be enforced
    SUPPORTED = 1  # ignore unsupported keywords and numbers
    STRUCTURAL = 2  # also ignore _PARTIALLY_SUPPORTED


def build_json_rule(schema: Mapping[str, Any], subject: str) -> str:
    """Return the Lark expression for `schema`. Errors refer to the schema as `subject`."""
    return _build_rule(schema, subject, _Enforcement.EXACT)


def build_lenient_json_rule(schema: Mapping[str, Any], subject: str) -> str:
    """Return the Lark expression for as much of an object's `schema` as can be enforced."""
    for enforcement in (_Enforcement.SUPPORTED, _Enforcement.STRUCTURAL):
        rule = _build_rule(schema, subject, enforcement)
        check_grammar_size(rule, subject)
        if not compile_matcher(_create_byte_tokenizer(), f"start: {rule}").is_error():
            return rule
    return build_json_rule({"type": "object"}, subject)


def normalize_embedded_schemas(lark: str, subject: str) -> str:
    """Apply the checks of `build_json_rule` to each `%json` schema, keeping its `x-guidance`."""
    check_grammar_size(lark, subject)
    parts, copied_offset, offset = [], 0, 0
    while token := _LARK_TOKEN.search(lark, offset):
        offset = token.end()
        if not token["directive"]:
            continue
        try:
            schema, offset = json.JSONDecoder().raw_decode(lark, offset)
        except (ValueError, RecursionError) as error:
            raise GrammarError(f"{subject}: %json is followed by invalid JSON: {error}") from None
        if isinstance(schema, dict):
            options = schema.get("x-guidance", {})
            is_lenient = isinstance(options, dict) and options.get("lenient")
            enforcement = _Enforcement.SUPPORTED if is_lenient else _Enforcement.EXACT
            rule = _serialize_rule(schema, subject, enforcement, options)
            parts += [lark[copied_offset : token.start()], rule]
            copied_offset = offset
    return "".join([*parts, lark[copied_offset:]])


@cache
def _create_byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def check_grammar_size(source: str, subject: str) -> None:
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(
            f"{subject}: the grammar has {len(source)} characters; "
            f"the limit is {MAX_GRAMMAR_CHARACTERS}"
        )


def _build_rule(schema: Mapping[str, Any], subject: str, enforcement: _Enforcement) -> str:
    options = {**_LAYOUT, "lenient": enforcement != _Enforcement.EXACT}
    return _serialize_rule(schema, subject, enforcement, options)


def _serialize_rule(
    schema: Mapping[str, Any], subject: str, enforcement: _Enforcement, options: object
) -> str:
    try:
        normalized = {**_normalize_schema(schema, enforcement), "x-guidance": options}
        return f"%json {json.dumps(normalized, allow_nan=False)}"
    except GrammarError as error:
        raise GrammarError(f"{subject}: {error}") from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise GrammarError(f"{subject} must be plain JSON data: {error}") from error


def _normalize_schema(schema: Any, enforcement: _Enforcement) -> Any:
    """Remove keywords without effect, and check or replace numbers that would be rounded.

    The values of unknown keywords are normalized too, because `$ref` can point into them.
    """
    if isinstance(schema, list | tuple):
        return [_normalize_schema(item, enforcement) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if _has_no_effect(keyword, value, schema):
            continue
        if enforcement == _Enforcement.STRUCTURAL and (
            keyword in _PARTIALLY_SUPPORTED
            or (keyword == "additionalProperties" and "patternProperties" in schema)
        ):
            continue
        try:
            result[keyword] = _normalize_value(keyword, value, schema, enforcement)
        except GrammarError:
            if enforcement == _Enforcement.EXACT:
                raise
    return result


def _normalize_value(
    keyword: str, value: Any, schema: Mapping[str, Any], enforcement: _Enforcement
) -> Any:
    if keyword in ("const", "enum"):
        return _normalize_constant(keyword, value)
    if keyword in _UPPER_BOUNDS + _LOWER_BOUNDS and _is_number(value):
        return _normalize_bound(keyword, value, schema)
    if keyword in _SCHEMA_MAPS and isinstance(value, Mapping):
        if any(map(_is_number, value.values())):
            raise GrammarError(f"each value in {keyword} must be a schema, not a number")
        return {name: _normalize_schema(item, enforcement) for name, item in value.items()}
    return _normalize_schema(value, enforcement)


def _has_no_effect(keyword: str, value: Any, schema: Mapping[str, Any]) -> bool:
    """Whether a keyword allows every instance that the rest of `schema` allows."""
    if keyword in _UPPER_BOUNDS:
        return _is_number(value) and value >= sys.float_info.max
    if keyword in _LOWER_BOUNDS:
        return _is_number(value) and value <= -sys.float_info.max
    if keyword in _SIZE_LIMITS:
        return _is_number(value) and value >= 2**31 - 1  # no context is this long
    match keyword:
        case "format":
            return isinstance(value, str) and value not in _STANDARD_FORMATS
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "propertyNames":
            return _allows_everything(value, ("type", "string"))
        case "unevaluatedProperties" | "unevaluatedItems":
            return _allows_everything(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return bool(value == {})
        case "minContains" | "maxContains":
            return "contains" not in schema
        case "then" | "else":
            return "if" not in schema
        case "if":
            return "then" not in schema and "else" not in schema
    return keyword in _ANNOTATIONS


def _allows_everything(schema: Any, *implied_items: tuple[str, str]) -> bool:
    return schema is True or (
        isinstance(schema, Mapping)
        and all(item in implied_items or _has_no_effect(*item, schema) for item in schema.items())
    )


def _normalize_constant(keyword: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _normalize_constant(keyword, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalize_constant(keyword, item) for item in value]
    if not _is_number(value):
        return value
    if not _is_exact(value):
        raise GrammarError(f"the number {value} in {keyword} cannot be enforced exactly")
    return _to_json_number(Fraction(str(value)))


def _normalize_bound(keyword: str, value: float, schema: Mapping[str, Any]) -> float:
    """Return the bound, or one inside it that differs in the 15th significant digit."""
    is_exact = _is_exact(value)
    bound, sign = Fraction(str(value)), 1 if keyword in _UPPER_BOUNDS else -1
    exclusive_keyword = (_UPPER_BOUNDS if sign > 0 else _LOWER_BOUNDS)[1]
    is_exclusive = keyword == exclusive_keyword or schema.get(exclusive_keyword) is True
    # Beyond this magnitude, adding 1 to an exclusive bound has no effect in float64.
    if is_exact and not (is_exclusive and abs(bound) >= _MAX_EXACT_INTEGER):
        return _to_json_number(bound)
    if not -_MAX_EXACT_INTEGER < sign * bound <= 2**64:
        raise GrammarError(f"{keyword} {value} cannot be enforced exactly")
    magnitude = min(sign * bound, Fraction(_MAX_INT64))
    exponent = max(Decimal(float(magnitude)).adjusted() - 14, -_MAX_EXACT_DECIMALS)
    step = Fraction(10) ** exponent
    return _to_json_number(sign * (magnitude // step - 1) * step)


def _is_exact(number: float) -> bool:
    """Whether llguidance parses and prints `number` without changing its value."""
    if isinstance(number, float) and not math.isfinite(number):
        raise ValueError(f"{number} is not a JSON number")
    decimal = Decimal(str(number))
    if abs(number) > _MAX_INT64:
        return False
    if number == int(number):
        return decimal == Decimal(float(number)) == Decimal(str(float(number)))
    decimal_count = -int(decimal.as_tuple().exponent)
    significand = abs(Fraction(decimal)) * 10**decimal_count
    return decimal_count <= _MAX_EXACT_DECIMALS and significand < _MAX_EXACT_INTEGER


def _to_json_number(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
