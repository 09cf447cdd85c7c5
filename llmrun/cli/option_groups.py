"""Dataclasses as option groups, which typer does not support."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any

from llmrun.cli.mpi_ranks import join_mpi_job


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that each dataclass parameter becomes one parameter for each field.

    A parameter of `command` shadows a field of the same name; that field keeps its default.
    """
    parameters = inspect.signature(command).parameters
    group_types: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)
    }
    ungrouped = {name: p for name, p in parameters.items() if name not in group_types}
    group_fields = {
        name: [p for p in inspect.signature(group).parameters.values() if p.name not in ungrouped]
        for name, group in group_types.items()
    }

    @wraps(command)
    def run_command(**values: Any) -> None:
        join_mpi_job(values)
        groups = {
            name: group(**{p.name: values.pop(p.name) for p in group_fields[name]})
            for name, group in group_types.items()
        }
        command(**groups, **values)

    flattened = [*ungrouped.values(), *(p for fields in group_fields.values() for p in fields)]
    keyword_only = [p.replace(kind=p.KEYWORD_ONLY) for p in flattened]
    run_command.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    run_command.__annotations__ = {p.name: p.annotation for p in keyword_only}
    return run_command
