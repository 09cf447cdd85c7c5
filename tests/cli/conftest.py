"""Fixtures that run the real CLI, and tiny models to run it on."""

import gc
import io
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from llmrun.cli import main

FIXTURES = Path(__file__).parent.parent / "fixtures"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}[assistant]"


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    def json(self):
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Runs `llmrun ARGUMENTS` in this process, which avoids interpreter start-up."""
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)  # restored at teardown

    def run_in_process(*arguments, stdin=b""):
        """`stdin` is the contents of a redirected file, or a binary file object."""
        with tempfile.TemporaryFile() as stdin_file:
            if isinstance(stdin, bytes):
                stdin_file.write(stdin)
                stdin_file.seek(0)
                stdin = stdin_file
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stdin))
            with pytest.raises(SystemExit) as exit_info:
                main([str(argument) for argument in arguments])
        return CliResult(exit_info.value.code, *capsys.readouterr())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run_in_process
    for number, handler in handlers.items():
        signal.signal(number, handler)
    gc.unfreeze()


@pytest.fixture
def spawn_cli():
    """Starts `llmrun ARGUMENTS` as a subprocess. stdout and stderr default to pipes."""
    processes = []

    def start_process(*arguments, **popen_kwargs):
        streams = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        command = [sys.executable, "-m", "llmrun", *map(str, arguments)]
        processes.append(subprocess.Popen(command, **streams | popen_kwargs))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def base_model():
    """Random weights, a token for each byte, and no chat template."""
    return FIXTURES / "llama" / "hf"


@pytest.fixture(scope="session")
def chat_model(base_model, tmp_path_factory):
    directory = shutil.copytree(base_model, tmp_path_factory.mktemp("models") / "chatty [b] é")
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    return directory
