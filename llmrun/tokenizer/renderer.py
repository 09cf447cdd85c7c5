"""The sandbox's worker process: renders templates and returns the text or an error.

A request is two JSON lines, the template and its variables; the response is one. This file runs
as a script and does not import llmrun. Jinja is configured as in transformers.
"""

import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import TOKEN_DATA, TOKEN_STRING, Token, TokenStream
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES = 1 << 30
# The output limit is GROWTH_FACTOR times the request's size, plus GROWTH_CHARACTERS.
GROWTH_FACTOR, GROWTH_CHARACTERS = 16, 100_000


class GenerationExtension(Extension):
    """`{% generation %}` marks assistant text for training; here it only emits its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def create_sentinel_extension(
    sentinel: str, control_texts: list[str], role_prefixes: list[str]
) -> type[Extension]:
    """Return an extension that puts `sentinel` before each control token in template literals."""

    def insert_sentinels(text: str) -> str:
        starts = {len(text) - len(prefix) for prefix in role_prefixes if text.endswith(prefix)}
        for control_text in control_texts:
            offset = text.find(control_text)
            while offset >= 0:
                starts.add(offset)
                offset = text.find(control_text, offset + len(control_text))
        boundaries = [0, *sorted(starts), len(text)]
        return sentinel.join(text[start:end] for start, end in pairwise(boundaries))

    class SentinelExtension(Extension):
        def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
            for token in stream:
                is_text = token.type in (TOKEN_DATA, TOKEN_STRING)
                yield token._replace(value=insert_sentinels(token.value)) if is_text else token

    return SentinelExtension


def tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's filter, this keeps the key order and does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


@lru_cache(maxsize=16)
def compile_template(template_line: bytes) -> Template:
    sentinel, source, control_texts, role_prefixes = json.loads(template_line)
    sentinel_extension = create_sentinel_extension(sentinel, control_texts, role_prefixes)
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[GenerationExtension, loopcontrols, sentinel_extension],
    )
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    return environment.from_string(source)


def handle_request(template_line: bytes, variables_line: bytes) -> dict[str, Any]:
    try:
        text = compile_template(template_line).render(json.loads(variables_line))
    except MemoryError:
        return {"error": f"it needs more than {MAX_MEMORY_BYTES >> 20} MB"}
    except TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except Exception as error:  # a template can raise any exception type
        return {"error": f"{error!s:.500}", "depends_on_input": True}
    limit = GROWTH_FACTOR * (len(template_line) + len(variables_line)) + GROWTH_CHARACTERS
    if len(text) > limit:
        return {"error": f"it wrote {len(text)} characters; the limit for this chat is {limit}"}
    return {"text": text}


def serve_requests(cpu_timeout_seconds: float) -> None:
    with suppress(ValueError):  # a lower limit is already set, or the system does not support it
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    # SIGPROF's default action terminates the process even within one long operation. The timer
    # counts CPU time, so system load cannot make a valid template fail.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for template_line, variables_line in zip(sys.stdin.buffer, sys.stdin.buffer):
        signal.setitimer(signal.ITIMER_PROF, cpu_timeout_seconds)
        response = handle_request(template_line, variables_line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests(float(sys.argv[1]))
