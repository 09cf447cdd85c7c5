"""The lock file check and the creation of .venv."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

SCRIPTS = Path(__file__).parent.parent / "scripts"
find_mismatches = runpy.run_path(str(SCRIPTS / "check_lock.py"))["find_mismatches"]


@pytest.mark.parametrize(
    ("lock_text", "expected"),
    [
        ("a-b==2.1 ; sys_platform == 'linux'  # via llmrun (pyproject.toml)\nc==1  # via a-b", []),
        ("a-b==1.9", ["A_b==1.9 does not satisfy >=2"]),
        ("c==1", ["A_b is not locked"]),
        ("a-b==2\nc==1  # via llmrun (pyproject.toml)", ["c is locked as a direct dependency"]),
        ("a-b==2\n--find-links wheels", ["--find-links wheels is not of the form"]),
        ("a-b==2\nc @ file:///c.whl", ["c @ file:///c.whl is not of the form"]),
        ("a-b==2\nc>=1", ["c>=1 is not of the form"]),
    ],
)
def test_lock_check_reports_each_mismatch(lock_text, expected):
    actual = list(find_mismatches([Requirement("A_b[extra]>=2")], lock_text))
    assert len(actual) == len(expected)
    assert all(map(str.startswith, actual, expected))


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_create_venv(directory, *arguments):
    return subprocess.run(
        ["/bin/sh", SCRIPTS / "create_venv.sh", *arguments],
        cwd=directory, env={"PATH": str(directory / "bin")}, capture_output=True, text=True,
    )  # fmt: skip


@pytest.mark.skipif(sys.version_info < (3, 14), reason="requires a supported interpreter")
def test_outdated_venv_is_replaced_although_the_pinned_pyenv_version_is_missing(tmp_path):
    (tmp_path / ".python-version").write_text("3.14\n")
    pyenv_shim = f'[ -e .python-version ] && exit 127\nexec "{sys.executable}" "$@"'
    write_script(tmp_path / "bin/python3", pyenv_shim)
    write_script(tmp_path / ".venv/bin/python", "echo Python 3.11.7")
    write_script(tmp_path / ".venv/bin/pip", "")
    (marker := tmp_path / ".venv/marker").touch()
    assert run_create_venv(tmp_path).returncode == 0
    assert not marker.exists()

    marker.touch()
    assert run_create_venv(tmp_path).returncode == 0
    assert marker.exists()


def test_unsupported_interpreter_is_reported(tmp_path):
    write_script(tmp_path / "bin/python3", "exit 1")
    result = run_create_venv(tmp_path)
    assert result.returncode == 1
    assert "requires Python 3.14 or newer" in result.stderr
    assert not (tmp_path / ".venv").exists()
