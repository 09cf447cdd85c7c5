"""The typer application. Command NAME is the function NAME in the module `llmrun.cli.NAME`."""

from importlib import import_module
from typing import Annotated

import typer

from llmrun.cli.option_groups import expand_option_groups
from llmrun.cli.output import write_stdout

# A command returns None, raises `Error` for bad input, and `typer.Exit(1)` for a failed check.
# A parameter annotated with a dataclass from options.py adds one option for each field.
COMMANDS = ("generate", "chat", "inspect", "quantize", "verify", "bench", "perplexity", "serve")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        write_stdout(f"llmrun {version('llmrun')}\n")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
]


@app.callback()
def llmrun(version: Version = False) -> None:
    """Run small open language models fast, with bitwise identical logits on every backend."""


for name in COMMANDS:
    command = getattr(import_module(f"llmrun.cli.{name}"), name)
    app.command(name)(expand_option_groups(command))
