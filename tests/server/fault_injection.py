"""Runs the CLI with 256 file descriptors, and with faults that files in a directory turn on.

Usage: python -m tests.server.fault_injection DIRECTORY serve ...
"""

import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from llmrun.api import Model
from llmrun.cli import main
from llmrun.engine import input_processor
from llmrun.server.protocols.openai.chat import ChatAdapter
from llmrun.tokenizer.grammar import GrammarCompiler

SECRET = "swordfish"


def inject_exception(owner, method_name, flag_path):
    method = getattr(owner, method_name)

    def call_or_raise(*args, **kwargs):
        if flag_path.exists():
            raise ZeroDivisionError(SECRET)
        return method(*args, **kwargs)

    setattr(owner, method_name, call_or_raise)


def fail_next_batch(flag_path):
    """The first forward pass that finds `flag_path` empty writes to it and raises."""
    advance = Model.advance

    def raise_exception(*args):
        flag_path.write_text(".")
        raise ZeroDivisionError(SECRET)

    def advance_with_fault(self):
        with suppress(FileNotFoundError):
            if not flag_path.read_text():
                with patch.object(self.backend, "step", raise_exception):
                    return advance(self)
        return advance(self)

    Model.advance = advance_with_fault


def count_calls(owner, function_name, flag_path):
    """While `flag_path` exists, each call appends a byte to it."""
    function = getattr(owner, function_name)

    def count_and_call(*args, **kwargs):
        if flag_path.exists():
            with flag_path.open("a") as file:
                file.write(".")
        return function(*args, **kwargs)

    setattr(owner, function_name, count_and_call)


def block_large_prompts(flag_path):
    """While `flag_path` exists, each prompt of over 1 MB appends a byte to it and blocks."""
    stream_choices = Model.stream_choices

    def wait_and_stream_choices(self, prompt, *args, **kwargs):
        if len(prompt) > 1_000_000 and flag_path.exists():
            with flag_path.open("a") as file:
                file.write(".")
            while flag_path.exists():
                time.sleep(0.01)
        return stream_choices(self, prompt, *args, **kwargs)

    Model.stream_choices = wait_and_stream_choices


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    inject_exception(ChatAdapter, "format_response", directory / "format_response")
    inject_exception(ChatAdapter, "format_events", directory / "format_events")
    inject_exception(Model, "advance", directory / "advance")
    count_calls(GrammarCompiler, "compile", directory / "grammar")
    count_calls(input_processor, "build_logit_bias", directory / "logit_bias")
    fail_next_batch(directory / "batch")
    block_large_prompts(directory / "large_prompts")
    main(sys.argv[2:])
