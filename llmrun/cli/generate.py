"""`llmrun generate`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.batch import read_requests, run_batch
from llmrun.cli.inputs import (
    STDIN,
    get_source_name,
    is_stdin,
    parse_json,
    read_redirected_stdin,
    read_text,
)
from llmrun.cli.options import (
    Draft,
    Json,
    ModelOptions,
    SamplingOptions,
    System,
    load_model,
    make_option,
)
from llmrun.cli.output import print_diagnostic, write_json, write_stdout
from llmrun.cli.progress import clear_progress
from llmrun.cli.results import (
    find_truncation_error,
    format_kv_limit_note,
    format_summary,
    has_filled_context,
    serialize_reply,
)
from llmrun.cli.streaming import print_plain_reply
from llmrun.core.errors import Error
from llmrun.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from llmrun.api import Stream

# fmt: off
Prompt = Annotated[str | None, make_option("-i", "--prompt", metavar="TEXT", help="The prompt.")]
File = Annotated[str | None, make_option("-f", "--file", metavar="FILE",
    help="Append a file to the prompt, without its trailing newlines; `-` is stdin.")]
NoStdin = Annotated[bool, make_option("--no-stdin",
    help="Do not append piped or redirected stdin to the prompt.")]
Raw = Annotated[bool, make_option("--raw", help="Continue the text, without the chat template.")]
NoParseSpecial = Annotated[bool, make_option("--no-parse-special",
    help="In a raw prompt, tokenize the text of control tokens as plain text.")]
Echo = Annotated[bool, make_option("--echo", help="Print the rendered prompt before the reply.")]
IgnoreEos = Annotated[bool, make_option("--ignore-eos",
    help="Continue generating after an EOS token.")]
Schema = Annotated[str | None, make_option("--schema", metavar="FILE",
    help="Constrain the reply to this JSON schema. Truncated JSON is an error.")]
Batch = Annotated[str | None, make_option("--batch", metavar="FILE",
    help="Run a JSON Lines file of requests concurrently, and print a JSON result for each. "
    "A request has `prompt` or `messages`, and may have an `id` and options such as `max_tokens`.")]
# fmt: on


def generate(
    model_options: ModelOptions,
    sampling_options: SamplingOptions,
    prompt: Prompt = None,
    file: File = None,
    no_stdin: NoStdin = False,
    system: System = None,
    raw: Raw = False,
    no_parse_special: NoParseSpecial = False,
    echo: Echo = False,
    ignore_eos: IgnoreEos = False,
    schema: Schema = None,
    batch: Batch = None,
    as_json: Json = False,
    draft: Draft = None,
) -> None:
    """Answer a prompt, or continue a text.

    The prompt is `-i`, `-f` and piped stdin, in that order, separated by blank lines.
    The reply's content goes to stdout; reasoning, progress and a summary line go to stderr.

    ```
    llmrun generate -i "Why is the sky blue?"
    cat report.txt | llmrun generate model.gguf -i "Summarize this." -t 0
    llmrun generate --batch requests.jsonl --schema person.json > out.jsonl
    ```
    """
    if batch is not None and (prompt is not None or file is not None):
        raise typer.BadParameter("--batch contains its prompts and cannot be used with -i or -f")
    if schema == STDIN and STDIN in (file, batch):
        raise typer.BadParameter("only one file can be read from stdin")
    options = sampling_options.to_kwargs() | {
        "system": system, "raw": raw, "parse_special": not no_parse_special, "echo": echo,
        "ignore_eos": ignore_eos, "digest": as_json,
        "schema": None if schema is None else _read_schema(schema),
    }  # fmt: skip
    SamplingParams.from_keywords(options)

    if batch is not None:
        requests = read_requests(batch, options)
        with load_model(model_options, draft=draft) as model:
            run_batch(model, requests)
        return

    text = _build_prompt(prompt, file, not (no_stdin or is_stdin(file) or is_stdin(schema)))
    with load_model(model_options, draft=draft) as model:
        stream = model.stream(text, **options)
        if prompt is None and not text and not raw and model.tokenizer.has_template:
            print_diagnostic("note: the prompt is empty; use -i TEXT, -f FILE or a pipe")
        if not as_json:
            _print_stream(stream)
        reply = stream.finish()
        error_message = find_truncation_error(reply, model, options)
        if as_json:
            write_json(serialize_reply(reply) | ({"error": error_message} if error_message else {}))
        print_diagnostic(format_summary(reply))
        if has_filled_context(reply, model) and (limit_note := format_kv_limit_note(model)):
            print_diagnostic(limit_note)
    if error_message:
        raise Error(error_message)


def _build_prompt(prompt: str | None, file: str | None, append_stdin: bool) -> str:
    """Join the prompt's sources. Trailing newlines, which editors and `echo` add, are removed."""
    parts = [prompt]
    if file is not None:
        parts.append(read_text(file).rstrip("\n"))
        if not parts[-1]:
            raise Error(f"{get_source_name(file)} is empty")
    if append_stdin and (stdin_text := read_redirected_stdin().rstrip("\n")):
        if any(parts):  # The pipe may have been inherited, as in `cat list | while read`.
            print_diagnostic(
                f"note: appended {len(stdin_text)} characters from stdin; --no-stdin ignores it"
            )
        parts.append(stdin_text)
    return "\n\n".join(filter(None, parts))


def _read_schema(file: str) -> dict[str, Any]:
    schema = parse_json(read_text(file), get_source_name(file))
    if not isinstance(schema, dict):
        raise Error(f"{get_source_name(file)} must contain a JSON schema, which is an object")
    return schema


def _print_stream(stream: "Stream") -> None:
    try:
        print_plain_reply(stream)
    except KeyboardInterrupt:
        clear_progress()
        print_diagnostic(f"\n{format_summary(stream.reply)}")
        raise
    write_stdout("\n")
