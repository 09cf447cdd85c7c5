"""`llmrun inspect`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from llmrun.cli.options import Context, Json, ModelName, RandomWeights
from llmrun.cli.output import write_json, write_stdout
from llmrun.cli.progress import show_progress
from llmrun.core.sizes import format_size

if TYPE_CHECKING:
    from llmrun.loader import ModelFiles
    from llmrun.models.architecture import ConfigSummary


def inspect(
    model: ModelName,
    context: Context = None,
    random_weights: RandomWeights = False,
    as_json: Json = False,
) -> None:
    """Show a model's shape, its tensor types and the memory that it needs.

    No weights are loaded, though a model on the hub is downloaded first.

    ```
    llmrun inspect model.gguf --context 4096
    ```
    """
    from llmrun.loader import open_model

    with show_progress() as progress:
        files = open_model(model, context=context, random_weights=random_weights, progress=progress)
    summaries = _summarize_config(files)
    report = _build_report(files)
    for summary in summaries:
        report["config"] |= summary.json_values
    if as_json:
        write_json(report)
    else:
        rows = _format_rows(report, {summary.label: summary.text for summary in summaries})
        write_stdout("".join(f"{label:<12}{value}\n" for label, value in rows if value))


def _summarize_config(files: "ModelFiles") -> list["ConfigSummary"]:
    from llmrun.models import get_architecture
    from llmrun.models.moe import summarize_moe

    config = files.checkpoint.config
    return summarize_moe(config) + get_architecture(config.family).summarize_config(config)


def _build_report(files: "ModelFiles") -> dict[str, Any]:
    """The keys are the `--json` format, so none is derived from a field name."""
    from llmrun.core.backend_config import DEFAULT_BATCH_TOKENS
    from llmrun.core.batch import KV_BLOCK_SIZE
    from llmrun.graph.caches import RecurrentGroup
    from llmrun.models import build_graph, get_architecture
    from llmrun.runtime.cache_layout import compute_block_bytes, compute_cache_bytes
    from llmrun.runtime.weight_loader import compute_matrix_bytes, compute_weight_bytes

    config = files.checkpoint.config
    rope = config.global_rope
    tensor_counts, parameter_counts = Counter[str](), Counter[str]()
    for tensor in files.checkpoint.weights.values():
        tensor_counts[tensor.dtype_name] += 1
        parameter_counts[tensor.dtype_name] += tensor.element_count
    if get_architecture(config.family).needs_target:  # it has no graph or cache of its own
        matrices = (each for each in files.checkpoint.weights.values() if len(each.shape) > 1)
        weight_bytes, kv_bytes, groups = sum(map(compute_matrix_bytes, matrices)), 0, []
    else:
        graph = build_graph(files.checkpoint)
        weight_bytes, groups = compute_weight_bytes(graph.ops), list(graph.cache_groups)
        kv_bytes = compute_cache_bytes(graph, config.context, DEFAULT_BATCH_TOKENS)
    state_bytes = sum(compute_block_bytes(g) for g in groups if isinstance(g, RecurrentGroup))
    block_bytes = sum(map(compute_block_bytes, groups)) - state_bytes
    return {
        "name": files.name,
        "files": [str(path) for path in files.paths],
        "file_bytes": sum(path.stat().st_size for path in files.paths),
        "parameters": parameter_counts.total(),
        "config": {
            "family": config.family,
            "dim": config.dim,
            "hidden_dim": config.hidden_dim,
            "n_layers": config.n_layers,
            "n_heads": config.n_heads,
            "n_kv_heads": config.n_kv_heads,
            "head_dim": config.head_dim,
            "vocab_size": config.vocab_size,
            "context": config.context,
            "norm_eps": config.norm_eps,
            "attention_scale": config.attention_scale,
            "windows": config.windows,
            "activation": config.activation,
            "embedding_scale": config.embedding_scale,
            "logit_cap": config.logit_cap,
            "rope_theta": rope.theta if rope.dims else None,
            "rope_scaling": rope.scaling.name if rope.scaling else None,
            "tied_classifier": config.tie_word_embeddings,
        },
        "tensor_types": {
            dtype_name: {"tensors": tensor_counts[dtype_name], "parameters": count}
            for dtype_name, count in parameter_counts.most_common()
        },
        "memory": {
            "weight_bytes": weight_bytes,
            "kv_bytes_per_token": block_bytes // KV_BLOCK_SIZE,
            "recurrent_state_bytes": state_bytes,
            "kv_bytes": kv_bytes,
            "total_bytes": weight_bytes + kv_bytes,
        },
    }


def _format_rows(report: dict[str, Any], summaries: dict[str, str]) -> list[tuple[str, str]]:
    config, memory = report["config"], report["memory"]
    windows = [window for window in config["windows"] if window]
    scaling = f", {config['rope_scaling']} scaling" if config["rope_scaling"] else ""
    types = [
        f"{count['tensors']} of type {dtype_name}, with {count['parameters']:,} parameters"
        for dtype_name, count in report["tensor_types"].items()
    ]
    size = {name: format_size(count) for name, count in memory.items()}
    shape_rows = {
        "Layers": "{n_layers}, {dim} wide, with a feed-forward of {hidden_dim}".format(**config),
        "Heads": "{n_heads} of size {head_dim}, over {n_kv_heads} KV heads".format(**config),
        "Window": f"{windows[0]:,} tokens in {len(windows)} layers" if windows else "",
        "RoPE": f"theta {config['rope_theta']:,.0f}{scaling}" if config["rope_theta"] else "",
    }
    state = f"{size['recurrent_state_bytes']} for each recurrent state or snapshot"
    return [
        ("Model", report["name"]),
        ("Family", config["family"]),
        ("Parameters", f"{report['parameters']:,}"),
        *(shape_rows | summaries).items(),
        ("Vocabulary", f"{config['vocab_size']:,} tokens"),
        ("Context", f"{config['context']:,} tokens"),
        *zip(["Tensors", *[""] * len(types)], types),
        ("On disk", format_size(report["file_bytes"]) if report["file_bytes"] else ""),
        ("Memory", "{weight_bytes} of weights, and {kv_bytes_per_token} a token".format(**size)),
        ("", state if memory["recurrent_state_bytes"] else ""),
        ("", "{total_bytes} with a full context".format(**size)),
    ]
