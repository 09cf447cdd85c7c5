"""The disk cache of compiled code. If it is corrupt or unwritable, the code is recompiled."""

import hashlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, event
from numba.core.runtime import rtsys

from llmrun.core.interrupts import defer_interrupts
from llmrun.core.progress import Progress

_PACKAGE = Path(__file__).parent.parent
_COMPILED_SOURCES = (
    "compiler/*.py",
    "backends/cpu/kernels/*.py",
    "backends/cpu/executor/*.py",
    "runtime/kernels/*.py",
    "runtime/stages.py",
    "engine/sampling_kernel.py",
    "benchmark/kernels.py",
    "core/batch.py",
    "core/config.py",
    "core/quant_types.py",
)
_lock = threading.RLock()
# For functions that only other compiled code calls, and that allocate nothing.
jit_internal: Any = numba.njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True)
COMPILING = "Compiling kernels for this CPU (first run only)"


def _compute_checksum(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).digest()


@cache
def get_cache_directory() -> Path | None:
    """Return a directory keyed by all compiled sources, since numba tracks only the caller's file.

    Within it, numba keys entries by CPU and Python version.
    """
    sources = []
    for pattern in _COMPILED_SOURCES:
        if not (paths := list(_PACKAGE.glob(pattern))):  # stale machine code would be loaded
            raise RuntimeError(f"no source file matches {pattern!r} in {_PACKAGE}")
        sources += paths
    name = f"{numba.__version__}-{_compute_checksum(sources).hex()[:16]}"
    directory = platformdirs.user_cache_path("llmrun") / "kernels" / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        note = f"note: cannot write to {directory} ({error.strerror}), so every run recompiles"
        print(note, file=sys.stderr)
        return None
    return directory


def compile_cached(
    decorator: Callable[..., Any], signature: str, function: Any, **options: Any
) -> Any:
    """Return `decorator(signature)(function)`, from the cache directory if it is there."""

    def compile_in(directory: Path | None) -> Any:
        # numba reads this setting as it decorates, and the rest of the program may use it too.
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory or "")
        try:
            decorate = decorator(signature, cache=bool(directory), error_model="numpy", **options)
            with _defer_registry_imports():
                return decorate(function)
        finally:
            numba.config.CACHE_DIR = previous

    with _lock, defer_interrupts():  # LLVM crashes if one of its callbacks is interrupted
        root = get_cache_directory()
        if root is None:
            return compile_in(None)
        # numba runs whatever it finds, so each directory has a checksum.
        directory = root / function.__qualname__
        checksum_path = directory / "checksum"
        try:
            initial = _compute_checksum(directory.glob("*/*.nb[ic]"))
            if not checksum_path.exists() or checksum_path.read_bytes() != initial:
                shutil.rmtree(directory, ignore_errors=True)
            compiled = compile_in(directory)
            final = _compute_checksum(directory.glob("*/*.nb[ic]"))
            if final != initial or not checksum_path.exists():
                checksum_path.write_bytes(final)
        except OSError:  # a full disk, or another process clearing the same directory
            return compile_in(None)
        return compiled


@contextmanager
def _defer_registry_imports() -> Iterator[None]:
    """Before it reads its cache, numba imports all that it can compile, which takes 0.15 s.

    Cached code needs only numba's runtime, and the compiler imports the rest on a cache miss.
    """
    load_overload = caching.Cache.load_overload

    def load_without_refresh(function_cache: Any, signature: Any, context: Any) -> Any:
        context.refresh = partial(rtsys.initialize, context)  # numba holds its compiler lock
        try:
            return load_overload(function_cache, signature, context)
        finally:
            del context.refresh

    caching.Cache.load_overload = load_without_refresh
    try:
        yield
    finally:
        caching.Cache.load_overload = load_overload


@contextmanager
def report_compilation(progress: Progress) -> Iterator[None]:
    """Report each function that is compiled in this block, but none that is read from the cache."""
    compiled = 0

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            progress(COMPILING, compiled, compiled + 1)

        def on_end(self, _: Any) -> None:
            nonlocal compiled
            compiled += 1

    with event.install_listener("numba:run_pass", Listener()):
        yield
    if compiled:
        progress(COMPILING, compiled, compiled)
