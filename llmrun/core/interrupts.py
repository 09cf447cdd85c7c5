"""Defers SIGINT while a `KeyboardInterrupt` would corrupt state or be lost."""

import _signal  # type: ignore[import-not-found]
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_RETRY_SECONDS = 0.005


class _Handler:
    """Wraps the program's own SIGINT handler. Only the main thread uses it."""

    def __init__(self) -> None:
        self.wrapped: Callable[[int, FrameType | None], Any] = signal.default_int_handler
        self.is_deferring = self.is_pending = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
        if self.is_deferring:
            self.is_pending = True
        elif any(str(module).startswith("importlib._bootstrap") for module in modules):
            _resend_signal()  # an extension module would turn the exception into an ImportError
        else:
            self.wrapped(signal_number, frame)


_handler = _Handler()


class defer_interrupts:
    """Deliver SIGINT at the end of the block, or at a `check_interrupts` within it.

    Every step enters this, and a generator with `signal`'s enum wrappers would take 8 µs.
    """

    def __init__(self, is_deferring: bool = True) -> None:
        self._is_deferring = is_deferring

    def __enter__(self) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._previous = _signal.getsignal(_signal.SIGINT) if is_main_thread else None
        if callable(self._previous):  # otherwise no KeyboardInterrupt can be raised here
            if self._previous is not _handler:
                _handler.wrapped = self._previous
                _signal.signal(_signal.SIGINT, _handler)
            self._was_deferring, _handler.is_deferring = _handler.is_deferring, self._is_deferring

    def __exit__(self, *exception: object) -> None:
        if callable(self._previous):
            _handler.is_deferring = self._was_deferring
            if self._previous is not _handler:
                _signal.signal(_signal.SIGINT, self._previous)
            if not self._was_deferring:
                check_interrupts()


@contextmanager
def allow_interrupts() -> Iterator[None]:
    """Deliver SIGINT at once, even within `defer_interrupts` or in a finalizer."""
    previous_hook = sys.unraisablehook

    def resend_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            _resend_signal()
        else:
            previous_hook(unraisable)

    with defer_interrupts(is_deferring=False):
        check_interrupts()
        try:
            if threading.current_thread() is threading.main_thread():
                sys.unraisablehook = resend_lost_interrupt
            yield
        finally:
            if sys.unraisablehook is resend_lost_interrupt:
                sys.unraisablehook = previous_hook


def check_interrupts() -> None:
    """Deliver a deferred SIGINT. Call this only where an exception leaves all state valid."""
    if _handler.is_pending and threading.current_thread() is threading.main_thread():
        _handler.is_pending = False
        _handler.wrapped(signal.SIGINT, None)


def _resend_signal() -> None:
    timer = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
    timer.daemon = True
    timer.start()
