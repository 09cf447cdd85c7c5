"""Options shared by several commands.

A command declares an option group as a parameter of that dataclass type. Field names equal the
keyword arguments of `llmrun.load` and `Model.generate`, so a new option is one new field.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.progress import show_progress
from llmrun.core.backend_config import BACKENDS, DEFAULT_MODEL, ISAS

if TYPE_CHECKING:
    from llmrun.api import Model

MODEL_PANEL, SAMPLING_PANEL = "Model and backend", "Sampling"  # help panel titles
MODEL_HELP = "A llama2.c .bin, a .gguf, a Hugging Face directory, or owner/name[:TYPE] on the hub."
# Loading allocates about this many long-lived objects, which the GC need not traverse.
# The GC stays enabled because compiling kernels creates cyclic garbage.
_LOAD_GC_THRESHOLD = 200_000


def make_option(
    *flags: str, help: str, metavar: str = "", panel: str | None = None, **kwargs: Any
) -> Any:
    """Create a typer option. typer's own display of the default is off: state it in `help`."""
    return typer.Option(
        *flags, help=help, metavar=metavar, rich_help_panel=panel, show_default=False, **kwargs
    )


_make_model_option = partial(make_option, panel=MODEL_PANEL)
make_choice_option = partial(_make_model_option, parser=str.lower)
_make_sampling_option = partial(make_option, panel=SAMPLING_PANEL)

# fmt: off
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Json = Annotated[bool, make_option("--json", help="Print the result as JSON.")]
System = Annotated[str | None, make_option("-y", "--system", metavar="TEXT",
    help="A system message.")]
Context = Annotated[int | None, _make_model_option("--context", metavar="N",
    help="The context length in tokens. Default: the model's.")]
TokenizerFile = Annotated[str | None, _make_model_option("-z", "--tokenizer", metavar="FILE",
    help="A tokenizer file. Default: the model's, or one in its directory.")]
RandomWeights = Annotated[bool, _make_model_option("--random-weights",
    help="MODEL is a config.json; generate random weights.")]
Draft = Annotated[str | None, _make_model_option("--draft", metavar="MODEL",
    help="A draft model, or a Gemma 4 drafter, for speculative decoding. The output is unchanged.")]


@dataclass(frozen=True)
class ModelOptions:
    """Keyword arguments of `llmrun.load`."""

    model: ModelName = DEFAULT_MODEL
    threads: Annotated[int | None, _make_model_option("--threads", metavar="N",
        help="Default: one for each usable core.")] = None
    backend: Annotated[str, make_choice_option("--backend", metavar="NAME",
        help=f"{', '.join(BACKENDS)}. Default: threaded.")] = "threaded"
    isa: Annotated[str | None, make_choice_option("--isa", metavar="NAME",
        help=f"{', '.join(ISAS)}. Default: this CPU's best.")] = None
    context: Context = None
    kv_memory: Annotated[str | None, _make_model_option("--kv-memory", metavar="SIZE",
        help="The KV cache budget, such as 2GB. Default: half of free memory.")] = None
    tokenizer: TokenizerFile = None
    random_weights: RandomWeights = False
    split: Annotated[str, make_choice_option("--split", metavar="MODE",
        help="For mpi: rows (default, bitwise identical) or columns (fewer collectives).")] = "rows"
    shares: Annotated[str | None, _make_model_option("--shares", metavar="N,...",
        help="For mpi: relative shard size of each rank, such as 3,1. Default: equal.")] = None
    reduce: Annotated[str, make_choice_option("--reduce", metavar="MODE",
        help="For --split columns: ordered (default) or native (MPI's reduction).")] = "ordered"


@dataclass(frozen=True)
class SamplingOptions:
    """Keyword arguments of `Model.stream`. None selects the model's default."""

    max_tokens: Annotated[int | None, _make_sampling_option("-n", "--max-tokens", metavar="N",
        help="Maximum tokens to generate. Default: until EOS or a full context.")] = None
    temperature: Annotated[float | None, _make_sampling_option("-t", "--temperature", metavar="X",
        help="From 0 (greedy) to 2. Default: the model's, else 0.7.")] = None
    top_p: Annotated[float | None, _make_sampling_option("-p", "--top-p", metavar="X",
        help="Nucleus sampling's probability mass. Default: the model's, else 0.9.")] = None
    top_k: Annotated[int | None, _make_sampling_option("--top-k", metavar="N",
        help="Sample from the top N tokens; 0 is all. Default: the model's, else all.")] = None
    min_p: Annotated[float | None, _make_sampling_option("--min-p", metavar="X",
        help="Minimum probability relative to the top token. Default: the model's, else 0.")] = None
    repeat_penalty: Annotated[float | None, _make_sampling_option("--repeat-penalty", metavar="X",
        help="Above 1, penalizes repeated tokens. Default: the model's, else 1.")] = None
    seed: Annotated[int | None, _make_sampling_option("-s", "--seed", metavar="N",
        help="The sampling seed. Default: random, and printed on stderr.")] = None
    stop: Annotated[list[str] | None, _make_sampling_option("--stop", metavar="TEXT",
        help="End the reply's content before this text. May be repeated.")] = None
    no_think: Annotated[bool, _make_sampling_option("--no-think",
        help="Disable a reasoning model's reasoning.")] = False
    no_speculate: Annotated[bool, _make_sampling_option("--no-speculate",
        help="Disable speculative decoding. The output is unchanged.")] = False

    def to_kwargs(self) -> dict[str, Any]:
        kwargs = asdict(self)
        for name in ("think", "speculate"):
            kwargs[name] = False if kwargs.pop(f"no_{name}") else None
        return kwargs
# fmt: on


@contextmanager
def load_model(options: ModelOptions, **kwargs: Any) -> Iterator["Model"]:
    """Call `llmrun.load`, and show progress on stderr until the model is closed."""
    with show_progress() as progress:
        previous_thresholds = gc.get_threshold()
        gc.set_threshold(_LOAD_GC_THRESHOLD)
        try:
            from llmrun.api import load

            model = load(**asdict(options) | kwargs, progress=progress)
            gc.freeze()
        finally:
            gc.set_threshold(*previous_thresholds)
        with model:
            yield model
