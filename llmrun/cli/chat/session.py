"""The chat loop: read a message, then execute it as a command or generate a reply."""

import re
import sys
from contextlib import suppress

from llmrun.api import Stream
from llmrun.cli.chat.conversation import Conversation, Turn
from llmrun.cli.chat.keyboard import disable_echo, iterate_terminal_messages
from llmrun.cli.chat.markdown import show_markdown
from llmrun.cli.inputs import iterate_stdin_lines
from llmrun.cli.output import create_console, print_diagnostic, write_stdout
from llmrun.cli.progress import clear_progress
from llmrun.cli.results import format_kv_limit_note, format_summary, has_filled_context
from llmrun.cli.streaming import iterate_sections, print_plain_reply
from llmrun.core.errors import Error

HELP = """\
/reset        Clear the conversation, but keep the system message
/system TEXT  Set the system message; without TEXT, show it
/help         Show this help
/exit         Exit, as Ctrl-D does
Enter sends, Alt-Enter inserts a newline, and pasted text may have several lines.
Up and Ctrl-R recall earlier messages. Ctrl-C interrupts a reply."""

_COMMAND_PATTERN = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)  # does not match /etc/hosts


def run_chat(conversation: Conversation) -> bool:
    """Run until EOF or /exit. Returns False if a message from non-interactive input failed."""
    is_interactive, has_failed = sys.stdin.isatty(), False
    if is_interactive:
        print_diagnostic(f"Chatting with {conversation.model.name}. /help lists the commands.")
    for message in iterate_terminal_messages() if is_interactive else iterate_stdin_lines():
        message = message.rstrip()
        if message == "/exit":
            break
        try:
            if command := _COMMAND_PATTERN.fullmatch(message):
                print_diagnostic(_execute_command(conversation, *command.groups()))
            elif message:
                with suppress(KeyboardInterrupt), disable_echo():
                    _run_turn(conversation, message)
        except Error as error:
            print_diagnostic(f"error: {error}")
            has_failed = True
    return is_interactive or not has_failed


def _execute_command(conversation: Conversation, command: str, argument: str | None) -> str:
    match command, argument:
        case "reset", None:
            conversation.reset()
            return "The conversation is cleared."
        case "system", None:
            return conversation.options["system"] or "No system message is set."
        case "system", _:
            conversation.options["system"] = argument
            return "The system message is set."
        case "help", _:
            return HELP
    raise Error(f"invalid command /{command}; see /help, or prefix a space to send it as text")


def _run_turn(conversation: Conversation, user_text: str) -> None:
    model = conversation.model
    stream, drop_count = conversation.start_reply(user_text)
    if drop_count:
        turns = "turn was" if drop_count == 1 else f"{drop_count} turns were"
        print_diagnostic(f"The context is full, so the oldest {turns} dropped.")
    with stream, suppress(KeyboardInterrupt):
        _print_reply(stream)
    reply = stream.reply
    if reply.content or reply.finish_reason:  # An interrupted reply stays in the history.
        conversation.turns.append(Turn(user_text, reply.content))
    clear_progress()
    create_console(stderr=True).print(format_summary(reply), style="dim", soft_wrap=True)
    is_context_limited = drop_count or has_filled_context(reply, model)
    if is_context_limited and (limit_note := format_kv_limit_note(model)):
        print_diagnostic(limit_note)


def _print_reply(stream: Stream) -> None:
    if not sys.stdout.isatty():
        try:
            print_plain_reply(stream)
        finally:
            write_stdout("\n")
        return
    for is_reasoning, chunks in iterate_sections(stream):
        if is_reasoning:
            show_markdown(chunks, create_console(stderr=True), "dim italic")
            print_diagnostic("")
        else:
            show_markdown(chunks, create_console())
