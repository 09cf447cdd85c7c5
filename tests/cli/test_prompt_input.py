"""Prompt sources of `llmrun generate`: flags, text files and stdin."""

import json
import os
import pty
import socket
import threading

import pytest

from llmrun.cli import inputs

TEXT = "Bananas cost 7 dollars."
FILE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.fixture
def echo_prompt(run_cli, base_model, monkeypatch):
    monkeypatch.setattr(inputs, "STDIN_IDLE_SECONDS", 0.01)
    return lambda *flags, **kwargs: run_cli(
        "generate", base_model, "--echo", "-n", 0, *flags, **kwargs
    )


@pytest.fixture
def pipe():
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb") as reader, os.fdopen(write_fd, "wb", buffering=0) as writer:
        yield reader, writer


def test_piped_stdin_follows_the_prompt(echo_prompt, pipe):
    reader, writer = pipe
    with writer:
        writer.write(f"{TEXT}\n".encode())
    result = echo_prompt("-i", "Summarize:", stdin=reader)
    assert (result.exit_code, result.stdout) == (0, f"Summarize:\n\n{TEXT}\n")
    assert "appended 23 characters" in result.stderr


def test_socket_stdin_follows_the_prompt(echo_prompt):
    parent, child = socket.socketpair()
    with parent:
        parent.sendall(b"text")
    with child, child.makefile("rb") as reader:
        assert echo_prompt("-i", "Q", stdin=reader).stdout == "Q\n\ntext\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "stdin"),
        (["-f", "-"], "stdin"),
        (["-i", "Q", "-f", "-"], "Q\n\nstdin"),
        (["-f", "file.txt"], "file\n\nstdin"),
        (["-i", "Q", "-f", "file.txt"], "Q\n\nfile\n\nstdin"),
        (["-i", "Q", "--no-stdin"], "Q"),
    ],
)
def test_every_source_reaches_the_prompt_once(echo_prompt, tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.txt").write_text("file\n")
    assert echo_prompt(*flags, stdin=b"stdin\n").stdout == f"{expected}\n"


def test_file_that_is_also_stdin_is_read_once(echo_prompt, tmp_path):
    (path := tmp_path / "file.txt").write_text("text")
    with path.open("rb") as stdin:
        assert echo_prompt("-f", path, stdin=stdin).stdout == "text\n"


@pytest.mark.parametrize("first_chunk", [b"", b"first "])
def test_idle_pipe_is_reported_and_read_to_eof(echo_prompt, pipe, monkeypatch, first_chunk):
    reader, writer = pipe
    writer.write(first_chunk)
    messages, reported = [], threading.Event()
    monkeypatch.setattr(
        inputs, "print_diagnostic", lambda text: (messages.append(text), reported.set())
    )

    def write_after_report():
        with writer:
            reported.wait(30)
            writer.write(b"late")

    threading.Thread(target=write_after_report).start()
    assert echo_prompt("-i", "Q", stdin=reader).stdout == f"Q\n\n{first_chunk.decode()}late\n"
    assert messages == ["note: waiting for stdin to close; --no-stdin ignores it"]


def test_idle_pipe_of_an_mpi_launcher_is_reported_and_ignored(echo_prompt, pipe, monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    result = echo_prompt("-i", "Q", stdin=pipe[0])
    assert (result.exit_code, result.stdout) == (0, "Q\n")
    assert "ignoring stdin" in result.stderr


def test_partially_read_file_of_a_while_read_loop_is_not_consumed(echo_prompt, tmp_path):
    (path := tmp_path / "questions.txt").write_text("one\ntwo\n")
    with path.open("rb") as stdin:
        stdin.seek(4)
        result = echo_prompt("-i", "one", stdin=stdin)
        assert os.lseek(stdin.fileno(), 0, os.SEEK_CUR) == 4
    assert result.stdout == "one\n"
    assert "ignoring stdin" in result.stderr


def test_terminal_devnull_and_empty_pipe_add_nothing(echo_prompt, pipe):
    pipe[1].close()
    master_fd, slave_fd = pty.openpty()
    with (
        os.fdopen(master_fd, "rb"),
        os.fdopen(slave_fd, "rb") as terminal,
        os.fdopen(os.open(os.devnull, os.O_RDONLY), "rb") as devnull,
    ):
        for stdin in (terminal, devnull, pipe[0]):
            result = echo_prompt("-i", "Q", stdin=stdin)
            assert (result.exit_code, result.stdout) == (0, "Q\n")
            assert "note" not in result.stderr


def test_missing_prompt_is_reported_for_chat_models_only(run_cli, chat_model, base_model):
    assert "the prompt is empty" in run_cli("generate", chat_model, "-n", 1).stderr
    assert "note" not in run_cli("generate", chat_model, "-n", 1, stdin=b"Hi").stderr
    assert "note" not in run_cli("generate", chat_model, "-n", 1, "-i", "").stderr
    assert "note" not in run_cli("generate", base_model, "-n", 1).stderr


@pytest.mark.parametrize("text", ["a\nb\n", "a\nb", "a\r\nb\r\n", "a\rb\r\r", "\ufeffa\n\ufeffb\n"])
def test_prompt_file_line_endings_and_boms_are_normalized(echo_prompt, tmp_path, text):
    (path := tmp_path / "é [1].txt").write_bytes(text.encode())
    assert echo_prompt("-i", "Q", "-f", path).stdout == "Q\n\na\nb\n"
    assert echo_prompt("-i", "Q", "-f", "-", stdin=text.encode()).stdout == "Q\n\na\nb\n"


@pytest.mark.parametrize("encoding", FILE_ENCODINGS)
def test_prompt_schema_and_batch_files_in_unicode_encodings(
    run_cli, base_model, tmp_path, encoding
):
    def write_file(name, *texts):
        (tmp_path / name).write_bytes(b"".join(f"{text}\r\n".encode(encoding) for text in texts))
        return tmp_path / name

    prompt, schema = write_file("p.txt", "naïve", "日本"), write_file("s.json", '{"const": "é"}')
    batch = write_file("b.jsonl", '{"prompt": "a", "id": "日"}', '{"prompt": "b", "id": "本"}')
    assert (
        run_cli("generate", base_model, "-f", prompt, "--echo", "-n", 0).stdout == "naïve\n日本\n"
    )
    output = run_cli("generate", base_model, "--batch", batch, "--schema", schema).stdout
    results = [json.loads(line) for line in output.splitlines()]
    assert [(r["id"], json.loads(r["content"])) for r in results] == [("日", "é"), ("本", "é")]


def test_raw_prompt_parses_control_tokens_unless_disabled(run_cli, smollm):
    arguments = ["generate", smollm, "--raw", "-i", "<|im_start|>a<|im_end|>", "-n", 0, "--json"]
    assert run_cli(*arguments).json()["prompt_tokens"] == [1, 81, 2]
    assert not {1, 2} & set(run_cli(*arguments, "--no-parse-special").json()["prompt_tokens"])
