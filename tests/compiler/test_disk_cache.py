import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import llmrun
from llmrun.compiler import cache

PROGRAM = """
import numpy as np
from llmrun.compiler.cache import report_compilation
from llmrun.runtime.kernels.packing import quantize_to_int8
stages = set()
with report_compilation(lambda stage, done, total: stages.add(stage)):
    quants = quantize_to_int8(np.arange(32, dtype=np.float32)[None]).quants
print("compiled" if stages else "cached", quants[0, -1])
"""


@pytest.fixture
def run_program(tmp_path):
    """Return a function that runs a program on a copy of the package, with its own HOME."""
    shutil.copytree(Path(llmrun.__file__).parent, tmp_path / "llmrun")

    def run(program=PROGRAM):
        home = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": "", "PYTHONPATH": str(tmp_path)}
        result = subprocess.run(
            [sys.executable, "-c", program],
            env=os.environ | home, cwd=tmp_path, capture_output=True, text=True, check=True,
        )  # fmt: skip
        return (result.stdout + result.stderr).strip()

    return run


def test_cache_is_reused_until_a_kernel_source_changes(run_program, tmp_path):
    assert [run_program(), run_program()] == ["compiled 255", "cached 255"]
    source_path = tmp_path / "llmrun/compiler/math.py"
    source_path.write_text(
        source_path.read_text().replace("- ROUNDING_BIAS_BITS", "- ROUNDING_BIAS_BITS - 1")
    )
    assert run_program() == "compiled 254"


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[: len(data) // 2], lambda data: data[:1200] + bytes(1000) + data[2200:]],
    ids=["truncated", "zeroed"],
)
def test_corrupt_cache_entry_is_recompiled_once(run_program, tmp_path, corrupt):
    run_program()
    (code,) = (tmp_path / "home").rglob("*.nbc")
    code.write_bytes(corrupt(code.read_bytes()))
    assert [run_program(), run_program()] == ["compiled 255", "cached 255"]


def test_sigint_in_an_llvm_callback_raises_keyboard_interrupt(run_program):
    program = """
import signal, sys, time
import numpy as np
from llmrun.runtime.kernels.packing import quantize_to_int8

def interrupt(frame, event, _):
    if frame.f_code.co_name == "_object_compiled_hook":
        sys.settrace(None)
        signal.raise_signal(signal.SIGINT)

sys.settrace(interrupt)
try:
    quantize_to_int8(np.ones((1, 32), np.float32))
    time.sleep(5)
except KeyboardInterrupt:
    print("interrupted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    assert run_program(program) == "interrupted True"


def test_unwritable_cache_directory_prints_one_note(run_program, tmp_path):
    (tmp_path / "home").write_text("a file, so that not even root can create directories in it")
    result, note = run_program().splitlines()
    assert result == "compiled 255"
    assert note.startswith("note: cannot write")
    assert not list(tmp_path.rglob("*.nbc"))


def test_cached_kernels_load_without_numbas_registries(run_program):
    program = PROGRAM + "import sys; print('numba.np.linalg' in sys.modules)"
    assert [run_program(program), run_program(program)] == [
        "compiled 255\nTrue",
        "cached 255\nFalse",
    ]


def test_source_pattern_without_a_match_is_an_error(monkeypatch):
    monkeypatch.setattr(cache, "_COMPILED_SOURCES", ("compiler/*.py", "renamed/*.py"))
    with pytest.raises(RuntimeError, match="renamed"):
        cache.get_cache_directory.__wrapped__()


def test_every_module_with_compiled_code_is_in_the_cache_key():
    package = Path(llmrun.__file__).parent
    covered = {path for pattern in cache._COMPILED_SOURCES for path in package.glob(pattern)}
    compiled = {
        path
        for path in package.rglob("*.py")
        if re.search(r"^@(kernel|jit_internal)$", path.read_text(encoding="utf-8"), re.MULTILINE)
        and "cuda" not in path.relative_to(package).parts  # that backend has its own key
    }
    assert len(compiled) > 5 and compiled <= covered
