"""Write docs/cli.md from the commands' own help. With --check, fail if it is out of date.

It uses the help texts and not their rendering, which varies with the version of typer.
"""

import inspect
import sys
from pathlib import Path

import typer

from llmrun.cli.app import app

PAGE = Path(__file__).parent.parent / "docs" / "cli.md"

OPENING = """\
# Command reference

<!-- Written by `make docs` from the commands' help. Edit that, not this page. -->

Results go to stdout; progress, figures and errors go to stderr. Text files are UTF-8, up to 256 MB.
[Chat and batches](chat.md) has more on those two.

| Exit code | Meaning |
| --- | --- |
| 0 | Success |
| 1 | Bad input or a failed check, with the cause on stderr; or, silently, stdout's reader left |
| 2 | Wrong usage |
| 130 | Interrupted |
"""


def row(parameter):
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
        default = f" Default: `{parameter.default}`." if isinstance(parameter.default, str) else ""
    else:
        name = f"{', '.join(parameter.opts)} {parameter.metavar or ''}".strip()
        default = ""
    cells = (f"`{name}`", f"{parameter.help or ''}{default}")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def section(name, command):
    shown = [parameter for parameter in command.params if not parameter.hidden]
    arguments = [parameter for parameter in shown if parameter.param_type_name == "argument"]
    options = [parameter for parameter in shown if parameter not in arguments]
    options.sort(key=lambda option: option.rich_help_panel or "")
    table = ["| Argument | Meaning |", "| --- | --- |", *map(row, arguments + options)]
    return "\n".join([f"## {name}", "", inspect.cleandoc(command.help), "", *table, ""])


def reference():
    commands = typer.main.get_command(app).commands
    return "\n".join([OPENING, *(section(name, command) for name, command in commands.items())])


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(reference(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != reference():
        sys.exit("docs/cli.md no longer matches the commands' help; run `make docs`")
