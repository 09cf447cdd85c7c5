"""Output files that appear atomically, and never overwrite a user's file by accident."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from llmrun.core.errors import Error


class AtomicFileWriter:
    """Creates temporary files, and renames them if the `with` block exits without an exception."""

    def __init__(self, source_paths: Sequence[Path], force: bool) -> None:
        self._source_paths = source_paths
        self._force = force
        self._temp_paths: dict[Path, Path] = {}  # by final path

    def create_temp_file(self, final_path: Path) -> Path:
        check_output_path(final_path, self._force, self._source_paths)
        temp_path = final_path.with_name(f"llmrun-{secrets.token_hex(8)}.partial")
        self._temp_paths[final_path] = temp_path
        temp_path.touch(exist_ok=False)
        return temp_path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            if exception_type is None:
                self._commit_files()
        finally:
            for temp_path in self._temp_paths.values():
                temp_path.unlink(missing_ok=True)

    def _commit_files(self) -> None:
        for temp_path in self._temp_paths.values():
            with temp_path.open("rb") as file:
                os.fsync(file.fileno())
        for final_path in self._temp_paths:  # it may have been created since the first check
            check_output_path(final_path, self._force, self._source_paths)
        for final_path, temp_path in reversed(self._temp_paths.items()):  # the model file last
            temp_path.replace(final_path)


def check_output_path(path: Path, force: bool, source_paths: Sequence[Path] = ()) -> None:
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise Error(f"cannot write {path}: the directory {path.parent} is read-only")
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise Error(f"{path} already exists, and is not a regular file")
    if any(map(path.samefile, source_paths)):
        raise Error(f"{path} is the model being read; choose another name")
    if not force:
        raise Error(f"{path} already exists; --force replaces it")
