"""Compilation of an llguidance matcher, on a stack that is large enough for the grammar.

llguidance recurses along chains of `$ref`s or rules with no depth limit, and a stack overflow in
native code kills the process.
"""

import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

from llmrun.core.errors import OutOfMemoryError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_LEXER_STATES = 250_000  # at 1 to 2 kB each

# A recursion level takes up to 7 kB of stack and about ten characters of the grammar.
_CHARACTERS_PER_STACK_MIB, _MIN_STACK_MIB = 1000, 4
_stack_size_lock = threading.Lock()  # the stack size of new threads is a process-wide setting


def compile_matcher(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    """If `grammar` is invalid, the returned matcher is in its error state."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_lexer_states=MAX_LEXER_STATES, verbose_errors=False)
    stack_mib = _MIN_STACK_MIB + len(grammar) // _CHARACTERS_PER_STACK_MIB
    future: Future[LLMatcher] = Future()

    def run_compiler() -> None:
        try:
            future.set_result(LLMatcher(tokenizer, grammar, log_level=0, limits=limits))
        except BaseException as error:  # including Rust panics
            future.set_exception(error)

    with _stack_size_lock:
        previous_size = threading.stack_size(stack_mib << 20)
        try:
            threading.Thread(target=run_compiler, name="grammar", daemon=True).start()
        except RuntimeError as error:
            raise OutOfMemoryError(f"cannot compile the grammar: {error}") from error
        finally:
            threading.stack_size(previous_size)
    return future.result()
