"""`llmrun quantize`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from llmrun.cli.options import ModelName, RandomWeights, TokenizerFile, make_option
from llmrun.cli.output import write_stdout
from llmrun.cli.progress import show_progress
from llmrun.core.sizes import format_size

# fmt: off
OutputPath = Annotated[Path, typer.Argument(metavar="OUT", readable=False,
    help="A .gguf file, or a .bin file for llama2.c, whose tokenizer is written beside it.")]
WeightType = Annotated[Literal["q8_0", "q4_0"] | None, typer.Option("--type", metavar="TYPE",
    case_sensitive=False, show_default=False,
    help="q8_0 or q4_0, in any letter case. Default: the type in OUT's name, or else q8_0.")]
Force = Annotated[bool, make_option("--force", help="Replace OUT if it exists.")]
# fmt: on


def quantize(
    model: ModelName,
    output_path: OutputPath,
    weight_type: WeightType = None,
    force: Force = False,
    tokenizer: TokenizerFile = None,
    random_weights: RandomWeights = False,
) -> None:
    """Write a quantized copy of a model, for llmrun, llama.cpp or llama2.c.

    ```
    llmrun quantize HuggingFaceTB/SmolLM2-360M-Instruct smol.gguf --type q4_0
    ```
    """
    from llmrun.loader import open_model
    from llmrun.loader.export import check_output, write_model

    check_output(output_path, weight_type, force)
    # SystemExit unwinds the stack, which removes the temporary file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with show_progress() as progress:
        files = open_model(
            model, tokenizer=tokenizer, random_weights=random_weights, progress=progress
        )
        result = write_model(files, output_path, weight_type, force=force, progress=progress)
    source = f", from {format_size(result.source_bytes)}" if result.source_bytes else ""
    write_stdout(
        f"Wrote {' and '.join(map(str, result.paths))}: {format_size(result.bytes_written)}"
        f"{source}. The weights changed by {result.relative_error:.2%} (RMS).\n"
    )
