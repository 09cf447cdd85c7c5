"""The list options of `bench` and `verify`: comma-separated (`1,2,4`) or repeated."""

from typing import TYPE_CHECKING, Annotated

import typer

from llmrun.cli.options import MODEL_PANEL, ModelOptions, make_choice_option, make_option
from llmrun.core.backend_config import (
    BACKENDS,
    ISAS,
    MAX_THREADS,
    BackendConfig,
    parse_shares,
    require_choice,
    require_integer,
)
from llmrun.core.progress import Progress
from llmrun.core.sizes import parse_size
from llmrun.core.sweep import Sweep

if TYPE_CHECKING:
    from llmrun.loader import ModelFiles

ListOption = list[str] | None
# fmt: off
ThreadList = Annotated[ListOption, make_option("--threads", metavar="N,...", panel=MODEL_PANEL,
    help="Thread counts.")]
BackendList = Annotated[ListOption, make_choice_option("--backend", metavar="NAME,...",
    help=f"Of {', '.join(BACKENDS)}.")]
IsaList = Annotated[ListOption, make_choice_option("--isa", metavar="NAME,...",
    help=f"Of {', '.join(ISAS)}.")]
# fmt: on


def _split_values(arguments: ListOption) -> list[str]:
    return [value.strip() for argument in arguments or () for value in argument.split(",")]


def parse_choices(flag: str, arguments: ListOption, choices: tuple[str, ...]) -> list[str]:
    for value in (values := _split_values(arguments)):
        require_choice(flag, value, choices)
    return list(dict.fromkeys(values))


def parse_integers(
    flag: str, arguments: ListOption, min_value: int, max_value: int | None = None
) -> list[int]:
    try:
        values = [int(value) for value in _split_values(arguments)]
    except ValueError:
        message = f"{','.join(arguments or ())!r} is not a list of integers, such as 1,2,4"
        raise typer.BadParameter(message, param_hint=flag) from None
    for value in values:
        require_integer(flag, value, min_value, max_value)
    return list(dict.fromkeys(values))


def parse_sweep(
    options: ModelOptions, threads: ListOption, backends: ListOption, isas: ListOption
) -> Sweep:
    thread_counts = parse_integers("--threads", threads, 1, MAX_THREADS)
    isa_names = parse_choices("--isa", isas, ISAS)
    backend_names = parse_choices("--backend", backends, BACKENDS)
    mpi_options = options.split, parse_shares(options.shares), options.reduce
    base = BackendConfig("mpi" if "mpi" in backend_names else "threaded", None, None, *mpi_options)
    return Sweep(thread_counts, backend_names, isa_names, base)


def parse_kv_memory(options: ModelOptions) -> int | None:
    if options.kv_memory is None:
        return None
    require_integer("--kv-memory", byte_count := parse_size(options.kv_memory), 1)
    return byte_count


def open_model_files(options: ModelOptions, progress: Progress) -> "ModelFiles":
    from llmrun.loader import open_model

    return open_model(
        options.model, context=options.context, tokenizer=options.tokenizer,
        random_weights=options.random_weights, progress=progress,
    )  # fmt: skip
