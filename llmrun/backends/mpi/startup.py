"""Initializes MPI with a timeout, since `MPI_Init` blocks indefinitely if a rank never starts."""

import ctypes
import os
import sys
import threading

from llmrun.core.errors import Error

_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT_SECONDS = "LLMRUN_MPI_TIMEOUT", 7


def get_timeout_seconds() -> int:
    """Return the time after which an unresponsive rank aborts the job."""
    text = os.environ.get(_TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_SECONDS)
    if not (text.isdecimal() and len(text) <= 6 and int(text)):
        raise Error(
            f"{_TIMEOUT_VARIABLE} must be an integer from 1 to 999999 (seconds), not {text!r}"
        )
    return int(text)


def start_mpi() -> None:
    try:
        import mpi4py

        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # RuntimeError: no MPI library
        cause = str(error).partition("\n")[0]
        raise Error(
            f"the mpi backend needs mpi4py and an MPI ({cause}): "
            "pip install '.[mpi]' in llmrun's checkout"
        ) from None
    if not MPI.Is_initialized():
        watchdog = threading.Timer(get_timeout_seconds(), _exit_on_timeout)
        watchdog.start()
        try:  # through ctypes, since mpi4py's own call holds the GIL and blocks the watchdog
            init_thread = ctypes.CDLL(MPI.__file__).MPI_Init_thread
            init_thread(None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
        finally:
            watchdog.cancel()
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise Error("the mpi backend needs an MPI with MPI_THREAD_MULTIPLE, and this one lacks it")


def _exit_on_timeout() -> None:
    sys.stderr.write(
        f"error: not every rank has started the mpi backend after {get_timeout_seconds()} "
        f"seconds; if they are only slow, set {_TIMEOUT_VARIABLE} higher\n"
    )
    sys.stderr.flush()
    os._exit(1)
