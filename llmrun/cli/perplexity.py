"""`llmrun perplexity`."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from llmrun.cli.inputs import read_text
from llmrun.cli.options import Json, ModelOptions, make_option
from llmrun.cli.output import write_json, write_stdout
from llmrun.cli.progress import show_progress
from llmrun.core.backend_config import require_integer

if TYPE_CHECKING:
    from llmrun.evaluation.perplexity import PerplexityResult

_MIN_WINDOW_LENGTH = 3  # the shortest window whose second half has a token to predict


def perplexity(
    model_options: ModelOptions,
    file: Annotated[str, make_option("-f", "--file", metavar="FILE", help="The text; - is stdin.")],
    window: Annotated[int | None, make_option("--window", metavar="N",
        help="Tokens in a window, whose second half is scored. Default: 512.")] = None,
    max_tokens: Annotated[int | None, make_option("-n", "--max-tokens", metavar="N",
        help="Read only this many tokens of the text.")] = None,
    against: Annotated[str | None, make_option("--against", metavar="MODEL",
        help="Add the KL divergence from this model. Its float weights are not rounded.")] = None,
    as_json: Json = False,
) -> None:  # fmt: skip
    """Score a text, as llama-perplexity does.

    To measure quantization error: `llmrun perplexity q4.gguf -f wiki.txt -n 2048 --against DIR`
    """
    for flag, count in (("--window", window), ("--max-tokens", max_tokens)):
        if count is not None:
            require_integer(flag, count, _MIN_WINDOW_LENGTH)
    text = read_text(file)

    from llmrun.api import load
    from llmrun.evaluation.perplexity import evaluate_perplexity, open_baseline, split_into_windows
    from llmrun.loader import open_model

    with ExitStack() as stack:
        progress = stack.enter_context(show_progress())
        model = stack.enter_context(load(**asdict(model_options), progress=progress))
        windows = split_into_windows(model, text, window, max_tokens)
        baseline = None
        if against is not None:
            files = open_model(against, progress=progress)
            baseline = stack.enter_context(open_baseline(files, model, windows.shape[1], progress))
        result = evaluate_perplexity(model, windows, baseline, progress)
    if as_json:
        write_json(_build_json_report(result))
    else:
        write_stdout(_format_result(result))


def _build_json_report(result: "PerplexityResult") -> dict[str, float]:
    report = {
        "perplexity": result.perplexity,
        "standard_error": result.standard_error,
        "tokens": result.scored_token_count,
        "window": result.window_length,
        "stride": result.stride,
        "windows": result.window_count,
        "against_perplexity": result.baseline_perplexity,
        "kl": result.kl_divergence,
        "top1": result.top1_agreement,
    }
    return {key: value for key, value in report.items() if value is not None}


def _format_result(result: "PerplexityResult") -> str:
    text = (
        f"Perplexity {result.perplexity:.4f} ± {result.standard_error:.4f} over "
        f"{result.scored_token_count} tokens: the second halves of {result.window_count} x "
        f"{result.window_length}, stride {result.stride}\n"
    )
    if result.kl_divergence is not None:
        text += (
            f"Against the other model's {result.baseline_perplexity:.4f}: "
            f"KL {result.kl_divergence:.5f}, same top token {result.top1_agreement:.1%}\n"
        )
    return text
