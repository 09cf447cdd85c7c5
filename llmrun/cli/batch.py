"""`generate --batch`: JSON Lines requests in, JSON Lines results out, in the same order."""

import re
import sys
import time
from collections import ChainMap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

from llmrun.cli.inputs import get_source_name, parse_json, read_text
from llmrun.cli.output import print_diagnostic, write_json
from llmrun.cli.progress import clear_progress, show_progress
from llmrun.cli.results import (
    find_truncation_error,
    format_kv_limit_note,
    has_filled_context,
    serialize_reply,
)
from llmrun.core.errors import Error
from llmrun.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from llmrun.api import Model, Stream

_TOKEN_ID_PATTERN = re.compile("[0-9]{1,10}")


class BatchRequest(NamedTuple):
    location: str  # file name and line number
    id_field: dict[str, Any]  # {"id": ...} or empty; copied to the result
    prompt: Any
    options: Mapping[str, Any]


def read_requests(file: str, defaults: dict[str, Any]) -> list[BatchRequest]:
    """Parse and validate every line, so that an invalid one fails before the model loads."""
    source = get_source_name(file)
    requests = [
        _parse_request(line, f"{source}, line {line_number}", defaults)
        for line_number, line in enumerate(read_text(file).split("\n"), start=1)
        if line.strip()
    ]
    if not requests:
        raise Error(f"{source} contains no requests")
    return requests


def _parse_request(line: str, location: str, defaults: dict[str, Any]) -> BatchRequest:
    fields = parse_json(line, location)
    if isinstance(fields, str):
        fields = {"prompt": fields}
    if not isinstance(fields, dict):
        raise Error(f'{location} must be a JSON object, such as {{"prompt": "Hello"}}')
    fields = {name: value for name, value in fields.items() if value is not None}
    prompts = [fields.pop(name) for name in ("prompt", "messages") if name in fields]
    if len(prompts) != 1:
        raise Error(f'{location} must have either "prompt" or "messages"')
    id_field = {"id": fields.pop("id")} if "id" in fields else {}
    if isinstance(biases := fields.get("logit_bias"), dict):  # JSON object keys are strings.
        fields["logit_bias"] = {
            int(key) if _TOKEN_ID_PATTERN.fullmatch(key) else key: bias
            for key, bias in biases.items()
        }
    options = ChainMap(fields, defaults)
    try:
        SamplingParams.from_keywords(options)
    except Error as error:
        raise Error(f"{location}: {error}") from None
    return BatchRequest(location, id_field, prompts[0], options)


def run_batch(model: "Model", requests: list[BatchRequest]) -> None:
    """Print one result for each request. A failed request has an `error` key; the rest continue."""
    start_time, token_count, failures, filled_context = time.perf_counter(), 0, [], False
    streams = model.ahead(_start_stream(model, request) for request in requests)
    with show_progress() as progress:
        for index, (request, stream) in enumerate(zip(requests, streams)):
            if not sys.stdout.isatty():  # On a terminal, the results show the progress.
                progress("Generating", index, len(requests))
            try:
                reply = stream.finish()
            except Error as error:
                result: dict[str, Any] = {"error": str(error)}
            else:
                result = serialize_reply(reply)
                token_count += len(reply.tokens)
                filled_context |= has_filled_context(reply, model)
                if message := find_truncation_error(reply, model, request.options):
                    result["error"] = message
            if "error" in result:
                failures.append(f"{request.location}: {result['error']}")
            if sys.stdout.isatty():
                clear_progress()
            write_json(request.id_field | result)
    seconds = time.perf_counter() - start_time
    print_diagnostic(
        f"{len(requests) - len(failures)} answered in {seconds:.1f} s"
        f" · {token_count} tokens out, {token_count / seconds:.0f}/s"
    )
    if filled_context and (limit_note := format_kv_limit_note(model)):
        print_diagnostic(limit_note)
    if failures:
        raise Error(f"{len(failures)} of {len(requests)} requests failed, first {failures[0]}")


def _start_stream(model: "Model", request: BatchRequest) -> "Stream":
    try:
        return model.stream(request.prompt, **request.options)
    except Error as error:
        return cast("Stream", _RejectedStream(str(error)))


class _RejectedStream(NamedTuple):
    """Substitutes for the stream of a rejected request, which keeps the results in order."""

    message: str

    def finish(self) -> NoReturn:
        raise Error(self.message)

    def close(self) -> None:
        pass
