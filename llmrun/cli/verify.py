"""`llmrun verify`."""

from collections import Counter
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from llmrun.cli import sweeps
from llmrun.cli.options import MODEL_HELP, Json, ModelOptions
from llmrun.cli.output import create_console, write_json
from llmrun.cli.progress import show_progress
from llmrun.cli.sweeps import BackendList, IsaList, ThreadList
from llmrun.core.errors import Error
from llmrun.core.terminal import strip_control_characters

if TYPE_CHECKING:
    from llmrun.verify.checks import Check

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim", "simulated": "yellow"}


def verify(
    model_options: ModelOptions,
    model: Annotated[str | None, typer.Argument(metavar="MODEL",
        help=f"{MODEL_HELP} Default: small built-in models with unaligned shapes.")] = None,
    as_json: Json = False,
    threads: ThreadList = None,
    backend: BackendList = None,
    isa: IsaList = None,
) -> None:  # fmt: skip
    """Check that all backends return bitwise identical logits that match a reference.

    The lists select a subset: `llmrun verify model.gguf --backend threaded --threads 2,8`
    """
    if model is None and (
        model_options.context or model_options.tokenizer or model_options.random_weights
    ):
        raise Error("--context, --tokenizer and --random-weights need a MODEL")
    model_options = replace(model_options, model=model or "")
    sweep = sweeps.parse_sweep(model_options, threads, backend, isa)
    kv_memory = sweeps.parse_kv_memory(model_options)
    with show_progress() as progress:
        models = [] if model is None else [sweeps.open_model_files(model_options, progress)]

        from llmrun.verify.models import create_built_in_models
        from llmrun.verify.suite import Suite

        checks = Suite(sweep, kv_memory, progress).run(models or create_built_in_models())
    ok = all(check.status != "failed" for check in checks)
    if as_json:
        write_json({"ok": ok, "checks": [asdict(check) for check in checks]})
    else:
        _print_checks(checks)
    if not ok:
        raise typer.Exit(1)


def _print_checks(checks: list["Check"]) -> None:
    """Lines are never wrapped, so that a failure can be copied and searched for."""
    console, width = create_console(), max(len(check.name) for check in checks)
    for check in checks:
        console.print(f"{check.status:<8}", style=_STYLES[check.status], end=" ")
        console.print(
            strip_control_characters(f"{check.name:<{width}}  {check.detail}"), soft_wrap=True
        )
    counts = Counter[str](check.status for check in checks)
    console.print("\n" + ", ".join(f"{counts[key]} {key}" for key in _STYLES if counts[key]))
