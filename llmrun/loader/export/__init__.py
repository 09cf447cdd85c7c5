"""Writing a quantized model as GGUF or as a llama2.c checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from llmrun.core.errors import Error
from llmrun.core.progress import Progress, ignore_progress
from llmrun.loader.export.atomic_file import AtomicFileWriter, check_output_path
from llmrun.loader.export.gguf_writer import write_gguf
from llmrun.loader.export.llama2c_writer import write_llama2c
from llmrun.loader.export.quantizer import Quantizer, WeightType
from llmrun.loader.model_files import ModelFiles

__all__ = ["ExportResult", "WeightType", "check_output", "write_model"]

_WRITERS = {".gguf": write_gguf, ".bin": write_llama2c}
_DEFAULT_TYPE = "q8_0"
# A type in a file name, such as Q4_0, q8, Q4_K_M, IQ3_XXS or F16.
_TYPE_IN_NAME = re.compile(
    r"(?<![a-z0-9])(?:[it]?q[1-8](?:_(?:[01kmsl]|xx?s|xl|nl))*|(?:bf|fp?)16|fp?32|(?:mx|nv)fp4)"
    r"(?![a-z0-9])"
)


@dataclass(frozen=True)
class ExportResult:
    paths: tuple[Path, ...]  # the model, then a llama2.c checkpoint's tokenizer
    bytes_written: int  # the size of the model file
    source_bytes: int
    relative_error: float  # RMS of the change in the matrices' weights, over their RMS


def check_output(output_path: Path, weight_type: str | None, force: bool) -> WeightType:
    """Run the checks that need no model, and return the type to write.

    If `weight_type` is None, it is the type in the file name, or else q8_0.
    """
    if output_path.suffix.lower() not in _WRITERS:
        raise Error(f"{output_path} must end in .gguf, or in .bin for llama2.c")
    supported_types = get_args(WeightType)
    # The last match counts, since an earlier one may describe the source: model-f16-q8_0.gguf.
    matches = _TYPE_IN_NAME.findall(output_path.stem.lower())
    named_type = matches[-1] if matches else None
    if f"{named_type}_0" in supported_types:
        named_type = f"{named_type}_0"

    weight_type = (weight_type or named_type or _DEFAULT_TYPE).lower()
    if weight_type not in supported_types:
        source = f" in the name {output_path.name}" if weight_type == named_type else ""
        raise Error(
            f"cannot write the type {weight_type!r}{source}, only {' and '.join(supported_types)}"
        )
    if named_type not in (None, weight_type):
        raise Error(f"the name {output_path.name} says {named_type}, but --type is {weight_type}")
    if output_path.suffix.lower() == ".bin" and weight_type != "q8_0":
        raise Error(f"llama2.c has no {weight_type} weights; write a .gguf file")
    check_output_path(output_path, force)
    return cast(WeightType, weight_type)


def write_model(
    files: ModelFiles,
    output_path: Path,
    weight_type: str | None = None,
    *,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> ExportResult:
    """The suffix of `output_path` selects the format. The files appear atomically."""
    quantizer = Quantizer(files.checkpoint, progress)
    try:
        weight_type = check_output(output_path, weight_type, force)
        write_files = _WRITERS[output_path.suffix.lower()]
        with AtomicFileWriter(files.paths, force) as file_writer:
            paths = write_files(files, output_path, weight_type, quantizer, file_writer)
        source_bytes = sum(path.stat().st_size for path in files.paths)
        size = output_path.stat().st_size
        return ExportResult(paths, size, source_bytes, quantizer.relative_error)
    except OSError as error:
        raise Error(f"cannot write {output_path}: {error.strerror}") from None
