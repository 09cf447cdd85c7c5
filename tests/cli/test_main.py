"""Behaviour common to all commands: exit codes, start-up, pipes, locales and signals."""

import json
import os
import pty
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from llmrun.cli.app import COMMANDS

TIMEOUT_SECONDS = 120  # includes compiling with a cold kernel cache


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(run_cli, command):
    result = run_cli(command, "--help")
    assert result.exit_code == 0
    assert f"llmrun {command}" in result.stdout


def test_version_matches_pyproject(run_cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run_cli("--version") == (0, f"llmrun {project['version']}\n", "")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["--help"], 0, ""),
        (["generate", "--nonsense"], 2, "nonsense"),
        (["generate", "missing.gguf"], 1, "missing.gguf: no such file"),
        (["inspect", "tests/fixtures/qwen3/model.gguf"], 0, ""),
    ],
)
def test_help_errors_and_inspect_do_not_import_numba(spawn_cli, arguments, code, cause):
    process = spawn_cli(
        *arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, cwd=Path(__file__).parents[2]
    )
    imports_and_errors = process.communicate(timeout=TIMEOUT_SECONDS)[1].decode()
    assert process.returncode == code
    assert cause in imports_and_errors
    assert "typer" in imports_and_errors
    assert " numba\n" not in imports_and_errors
    assert "numpy" not in imports_and_errors or "--" not in arguments[-1]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["generate", "-t", "nan"], 1, "temperature"),
        (["generate", "-n", "-1"], 1, "max_tokens"),
        (["generate", "--threads", "0"], 1, "threads"),
        (["generate", "--threads", "two"], 2, "--threads"),
        (["generate", "--backend", "magic"], 1, "sequential"),
        (["generate", "--kv-memory", "lots"], 1, "not a size"),
        (["generate", "-f", "absent.txt"], 1, "cannot read absent.txt"),
        (["generate", "-f", "/"], 1, "Is a directory"),
        (["generate", "--schema", "absent.json"], 1, "cannot read absent.json"),
        (["generate", "--batch", "absent.jsonl"], 1, "cannot read absent.jsonl"),
        (["generate", "--batch", "-", "-i", "x"], 2, "--batch"),
        (["generate", "-f", "-", "--schema", "-"], 2, "stdin"),
        (["chat", "-p", "3"], 1, "top_p"),
    ],
)
def test_invalid_options_fail_before_model_loading(run_cli, arguments, code, cause):
    result = run_cli(*arguments, "./no-such-model")
    assert (result.exit_code, result.stdout) == (code, "")
    assert cause in result.stderr
    assert "no-such-model" not in result.stderr


def test_errors_ignore_markup_and_strip_escapes(run_cli):
    result = run_cli("generate", "./[/bold]:smile:\x1b[2J.gguf")
    assert result.stderr == "error: [/bold]:smile:[2J.gguf: no such file or directory\n"


def test_output_is_utf8_in_any_locale(spawn_cli, base_model):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = ["generate", base_model, "-f", "-", "--echo", "-n", 0]
    process = spawn_cli(*arguments, stdin=subprocess.PIPE, env=os.environ | locale)
    out, _ = process.communicate("naïve 日本".encode(), TIMEOUT_SECONDS)
    assert (process.returncode, out.decode()) == (0, "naïve 日本\n")


def test_broken_pipe_exits_silently(spawn_cli, base_model):
    process = spawn_cli("generate", base_model, "-n", 20, "--ignore-eos")
    process.stdout.close()
    assert process.wait(TIMEOUT_SECONDS) == 1
    assert b"rror" not in process.stderr.read()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_enospc_on_stdout_is_reported(spawn_cli, base_model):
    with Path("/dev/full").open("w") as full:
        process = spawn_cli("generate", base_model, "-n", 20, stdout=full)
    errors = process.communicate(timeout=TIMEOUT_SECONDS)[1].decode()
    assert process.returncode == 1
    assert errors.endswith("error: cannot write the output: No space left on device\n")


def test_sigint_interrupts_a_long_prefill(spawn_cli, base_model, tmp_path):
    config = json.loads((base_model / "config.json").read_text()) | {"num_hidden_layers": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "prompt.txt").write_text("x" * 200_000)  # minutes of work
    master_fd, slave_fd = pty.openpty()
    process = spawn_cli(
        "generate", tmp_path / "config.json", "--random-weights", "--context", 250_000,
        "-z", base_model / "tokenizer.model", "-f", tmp_path / "prompt.txt", "--kv-memory", "99GB",
        stderr=slave_fd, env=os.environ | {"TERM": "xterm"},
    )  # fmt: skip
    os.close(slave_fd)
    terminal_output = b""
    while b"Reading the prompt" not in terminal_output:
        terminal_output += os.read(master_fd, 4096)
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 130
    while b"interrupted" not in terminal_output:
        terminal_output += os.read(master_fd, 4096)
    os.close(master_fd)
    assert b"Traceback" not in terminal_output
    assert terminal_output.rfind(b"\x1b[?25h") > terminal_output.rfind(b"\x1b[?25l"), (
        "the cursor is left hidden"
    )


def test_sigint_in_a_finalizer_is_delivered():
    script = """
import signal, sys, time
from llmrun.cli import main

class InterruptingFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class BlockingStdin:
    buffer = property(lambda self: [bool(InterruptingFinalizer()), time.sleep(60)])

sys.stdin = BlockingStdin()
main(["generate", "./model", "-f", "-"])
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert (process.returncode, process.stderr) == (130, b"")


@pytest.mark.parametrize("trigger", ["numba._devicearray", "multiply_panel_Q8_0"])
def test_sigint_during_extension_import_or_llvm_callback(base_model, trigger, tmp_path):
    script = """
import signal, sys
from llmrun.cli import main

def send_sigint(frame, event, _):
    name, variables = frame.f_code.co_name, frame.f_locals
    imported = name == "_find_and_load" and variables["name"]
    compiled = name == "_object_compiled_hook" and variables["ll_module"].name
    if sys.argv[2] in f"{imported} {compiled}":
        sys.settrace(None)
        signal.raise_signal(signal.SIGINT)

sys.settrace(send_sigint)
main(["generate", sys.argv[1], "--ignore-eos"])
"""
    command = [sys.executable, "-c", script, base_model, trigger]
    cold_cache_env = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": ""}
    process = subprocess.run(
        command, capture_output=True, timeout=TIMEOUT_SECONDS, env=cold_cache_env
    )
    assert process.returncode == 130
    assert b"Traceback" not in process.stderr
