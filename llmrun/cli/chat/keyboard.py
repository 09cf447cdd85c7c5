"""Terminal input with line editing and persistent history."""

import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from llmrun.cli.output import print_diagnostic

_LFLAG_INDEX = 3  # in the result of `termios.tcgetattr`


def iterate_terminal_messages() -> Iterator[str]:
    key_bindings = KeyBindings()
    key_bindings.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    prompt_session = PromptSession[str](
        [("bold ansicyan", "\n> ")],
        prompt_continuation="  ",
        history=open_history(user_state_path("llmrun") / "chat-history"),
        key_bindings=key_bindings,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            yield prompt_session.prompt()
        except KeyboardInterrupt:
            print_diagnostic("Ctrl-D or /exit exits the chat.")
        except EOFError:
            return


def open_history(path: Path) -> History:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return _BestEffortHistory(path)


class _BestEffortHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError):  # A full disk must not end the chat.
            super().store_string(string)


@contextmanager
def disable_echo() -> Iterator[None]:
    """Turn terminal echo off, so that typed-ahead input does not corrupt a streaming reply."""
    if not sys.stdin.isatty():
        yield
        return
    original_modes, no_echo_modes = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    no_echo_modes[_LFLAG_INDEX] &= ~termios.ECHO
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, no_echo_modes)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, original_modes)
