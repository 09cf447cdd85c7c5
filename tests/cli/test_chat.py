import os
import pty
import re
import select
import signal
import stat
import subprocess
import sys
import termios
import time

import psutil
import pyte
import pytest

import llmrun
from llmrun.cli.chat.conversation import Conversation, Turn
from llmrun.cli.chat.keyboard import open_history

SHORT_REPLY_FLAGS = ["-s", 4, "-n", 12]


@pytest.fixture(scope="module")
def model(chat_model):
    with llmrun.load(chat_model, context=400) as loaded:
        yield loaded


def generate_expected_stdout(model, *user_texts, system=None):
    """Return the stdout of a chat, computed with the Python API."""
    messages = []
    for user_text in user_texts:
        messages.append({"role": "user", "content": user_text})
        text = model.generate(messages, system=system, seed=4, max_tokens=12).content
        messages.append({"role": "assistant", "content": text})
    return "".join(message["content"] + "\n" for message in messages[1::2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_each_stdin_line_is_a_message(run_cli, chat_model, model, encoding):
    stdin = "one\r\n\r\n/etc/two".encode(encoding)
    result = run_cli("chat", chat_model, *SHORT_REPLY_FLAGS, stdin=stdin)
    assert (result.exit_code, result.stdout) == (
        0,
        generate_expected_stdout(model, "one", "/etc/two"),
    )
    first_prompt_length = int(re.search(r"(\d+) tokens in", result.stderr)[1])
    assert int(re.search(r"(\d+) cached", result.stderr)[1]) >= first_prompt_length


def test_slash_commands_reset_history_and_set_system_message(run_cli, chat_model, model):
    script = b"one\n/reset\ntwo\n/system New\n/system\n/reset\nthree\n/help\n/exit\nfour\n"
    result = run_cli("chat", chat_model, *SHORT_REPLY_FLAGS, "-y", "Old", stdin=script)
    turns = [("one", "Old"), ("two", "Old"), ("three", "New")]
    assert result.stdout == "".join(
        generate_expected_stdout(model, text, system=system) for text, system in turns
    )
    assert "\nNew\n" in result.stderr
    assert "/reset " in result.stderr


@pytest.mark.parametrize(("line", "cause"), [(b"/rest", "/help"), (b"x" * 500, "holds 400")])
def test_failed_message_preserves_history(run_cli, chat_model, model, line, cause):
    result = run_cli(
        "chat", chat_model, *SHORT_REPLY_FLAGS, "--context", 400, stdin=b"one\n%b\ntwo\n" % line
    )
    assert (result.exit_code, result.stdout) == (1, generate_expected_stdout(model, "one", "two"))
    assert cause in result.stderr


def test_model_without_chat_template_is_rejected(run_cli, base_model):
    result = run_cli("chat", base_model)
    assert result.exit_code == 1
    assert "no chat template" in result.stderr


def test_dropped_turns_are_reported(run_cli, chat_model):
    result = run_cli(
        "chat", chat_model, *SHORT_REPLY_FLAGS, "--context", 200, stdin=b"a question\n" * 12
    )
    assert result.exit_code == 0
    assert result.stderr.count("tokens in") == 12
    assert 0 < result.stderr.count("dropped") < 8
    assert "--kv-memory" not in result.stderr


def test_truncation_drops_oldest_turns_and_keeps_system_message(model):
    conversation = Conversation(model, {"system": "KEEP"})
    conversation.turns = [Turn(f"q{n}", f"a{n}") for n in range(30)]
    stream, dropped = conversation.start_reply("last")
    kept = "".join(f"[user]q{n}\n[assistant]a{n}\n" for n in range(dropped, 30))
    assert 0 < dropped < 30
    assert len(stream.prompt_tokens) <= 300
    prompt = model.tokenizer.decode(stream.prompt_tokens)
    assert prompt == f"[system]KEEP\n{kept}[user]last\n[assistant]"


def test_idle_chat_uses_no_cpu(spawn_cli, chat_model):
    process = spawn_cli(
        "chat", chat_model, *SHORT_REPLY_FLAGS, "--threads", 3, stdin=subprocess.PIPE
    )
    process.stdin.write(b"one\n")
    process.stdin.flush()
    assert any(b"tokens in" in line for line in process.stderr)
    get_cpu_times = psutil.Process(process.pid).cpu_times
    start_cpu_seconds = sum(get_cpu_times()[:2])
    time.sleep(1)
    assert sum(get_cpu_times()[:2]) - start_cpu_seconds < 0.1


def test_unwritable_home_falls_back_to_in_memory_history(tmp_path):
    (tmp_path / "home").write_text("a regular file, so that mkdir fails even for root")
    history = open_history(tmp_path / "home/llmrun/chat-history")
    history.append_string("one")
    assert history.get_strings() == ["one"]


class Terminal:
    def __init__(self):
        self.master_fd, self.slave_fd = pty.openpty()
        termios.tcsetwinsize(self.slave_fd, (200, 80))
        self.screen = pyte.Screen(80, 200)
        self.screen.write_process_input = self.send_keys  # answers cursor position queries
        self._stream = pyte.ByteStream(self.screen)

    def send_keys(self, keys):
        os.write(self.master_fd, keys.encode())

    def wait_for_pattern(self, pattern):
        while not re.search(pattern, text := "\n".join(map(str.rstrip, self.screen.display))):
            assert select.select([self.master_fd], [], [], 120)[0], text
            self._stream.feed(os.read(self.master_fd, 1 << 16))
        return text


def test_interactive_paste_interrupt_editing_and_history(spawn_cli, smollm, tmp_path):
    terminal, prompt = Terminal(), r"\n>\s*\Z"
    process = spawn_cli(
        "chat", smollm, "-t", 0, "--backend", "sequential",
        **dict.fromkeys(["stdin", "stdout", "stderr"], terminal.slave_fd),
        env=os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path)},
    )  # fmt: skip
    terminal.wait_for_pattern(prompt)
    terminal.send_keys("\x1b[200~Write a very long story.\rBegin with Once.\x1b[201~\r")
    terminal.wait_for_pattern(r"Begin with Once\.\n\w+")
    process.send_signal(signal.SIGINT)
    terminal.wait_for_pattern(r"interrupted\n" + prompt)

    terminal.send_keys("/reset\r")
    terminal.wait_for_pattern(r"cleared\.\n" + prompt)
    terminal.send_keys("What is the capital of Spain?" + "\x7f" * 6 + "France?\r")
    assert terminal.wait_for_pattern(r"(?s)Paris.*seed \d+\n" + prompt).count("tokens in") == 2
    terminal.send_keys("\x1b[A")
    terminal.wait_for_pattern(r"\n> What is the capital of France\?\s*\Z")
    terminal.send_keys("\x03")
    terminal.wait_for_pattern(r"exits the chat\.\n" + prompt)
    terminal.send_keys("\x04")

    assert process.wait(10) == 0
    assert termios.tcgetattr(terminal.slave_fd)[3] & termios.ECHO
    if sys.platform == "linux":
        assert stat.S_IMODE((tmp_path / "llmrun" / "chat-history").stat().st_mode) == 0o600
