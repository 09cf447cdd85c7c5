"""Resolving Hugging Face hub names to cached files, downloading the missing ones.

Other tools share the cache and may have fetched only part of a repository, so the presence of the
weights does not imply a complete snapshot. Before downloading, the names of the required
configuration and tokenizer files are recorded in a manifest, which later runs check offline.
"""

import io
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmrun.core.errors import Error
from llmrun.core.progress import Progress
from llmrun.loader import safetensors
from llmrun.loader.gguf_container import SHARD_SUFFIX, get_shard_paths
from llmrun.loader.hf_config import read_hf_config

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_MIN_PROGRESS_BYTES = 1 << 20
_ADDITIONAL_TEMPLATE = re.compile(r"additional_chat_templates/[\w.-]+\.jinja")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
_FALLBACK_TOKENIZER_FILES = ("vocab.json", "merges.txt")
_METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    *_TOKENIZER_FILES,
    safetensors.INDEX_NAME,
)


@dataclass(frozen=True)
class _ModelReference:
    name: str
    repository: str
    gguf_type: str | None


def fetch_model(name: str, progress: Progress) -> Path:
    """Return the directory of `owner/name`, or the GGUF file of `owner/name:TYPE`."""
    if not (match := _HUB_NAME.fullmatch(name)):
        hint = "; if it is a prompt, put -i before it" if " " in name else ""
        raise Error(f"{name!r} is neither a file or directory nor a hub name (owner/name){hint}")
    reference = _ModelReference(name, match[1], match[2])
    cached_path = _find_cached_weights(reference)
    if cached_path and (reference.gguf_type or _is_complete(cached_path)):
        return cached_path
    try:
        if reference.gguf_type:
            return _download_gguf(reference, progress)
        return _download_snapshot(reference, cached_path, progress)
    except Error:
        raise
    except Exception as error:  # the library propagates HTTP client and file system errors
        raise Error(f"{name} is not a file or directory, and {_describe_error(error)}") from error


def _find_cached_weights(reference: _ModelReference) -> Path | None:
    """Read the cache's documented layout: the library's lookup would import its HTTP stack."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache_directory = Path(HF_HUB_CACHE, "--".join(["models", *reference.repository.split("/")]))
    main_ref = cache_directory / "refs" / "main"
    commit = main_ref.read_text(encoding="utf-8").strip() if main_ref.is_file() else None
    snapshots = sorted(
        cache_directory.glob("snapshots/*"),
        key=lambda snapshot: (snapshot.name == commit, snapshot.stat().st_mtime),
    )
    for snapshot in reversed(snapshots):
        if reference.gguf_type:
            names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
            matches = _filter_by_type(_list_gguf_models(names), reference.gguf_type)
            if len(matches) == 1 and all(map(Path.exists, get_shard_paths(snapshot / matches[0]))):
                return snapshot / matches[0]
        elif snapshot.name == commit:  # another revision may be a different model
            required_paths = [snapshot / "config.json", *safetensors.get_weight_paths(snapshot)]
            if all(map(Path.exists, required_paths)):
                return snapshot
    return None


def _get_manifest_path(snapshot: Path) -> Path:
    return snapshot.parent.parent / ".llmrun" / snapshot.name


def _write_manifest(snapshot: Path, file_names: Iterable[str]) -> None:
    with suppress(OSError):  # a read-only cache is checked against the hub on each run instead
        path = _get_manifest_path(snapshot)
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{name}\n" for name in file_names), encoding="utf-8")


def _read_manifest(snapshot: Path) -> list[str]:
    path = _get_manifest_path(snapshot)
    return path.read_text(encoding="utf-8").splitlines() if path.is_file() else []


def _has_files(snapshot: Path, file_names: Iterable[str]) -> bool:
    return all((snapshot / name).exists() for name in file_names)


def _has_tokenizer(snapshot: Path) -> bool:
    return any((snapshot / name).exists() for name in (*_TOKENIZER_FILES, "vocab.json"))


def _is_complete(snapshot: Path) -> bool:
    """Whether `snapshot` can be used without listing the repository."""
    if file_names := _read_manifest(snapshot):
        return _has_files(snapshot, file_names)
    # Without a manifest, only a snapshot with a tokenizer, both configs and a template is trusted.
    config_path = snapshot / "tokenizer_config.json"
    return (
        any((snapshot / name).exists() for name in _TOKENIZER_FILES)
        and _has_files(snapshot, (config_path.name, "generation_config.json"))
        and (
            (snapshot / "chat_template.jinja").exists()
            or b'"chat_template"' in config_path.read_bytes()
        )
    )


def _is_usable_offline(snapshot: Path) -> bool:
    """Whether to use an unverified snapshot when the repository cannot be listed.

    A missing tokenizer is reported when it is needed, but a missing tokenizer_config.json would
    silently change the prompt. In offline mode, any cached snapshot is used.
    """
    from huggingface_hub.constants import HF_HUB_OFFLINE

    if _read_manifest(snapshot):  # it lists a file that is missing
        return False
    has_config = (snapshot / "tokenizer_config.json").exists()
    return HF_HUB_OFFLINE or has_config or not _has_tokenizer(snapshot)


def _download_file(reference: _ModelReference, file_name: str, progress: Progress) -> Path:
    from huggingface_hub import hf_hub_download

    tqdm_class = _create_tqdm_class(f"Downloading {Path(file_name).name}", progress)
    return Path(hf_hub_download(reference.repository, file_name, tqdm_class=tqdm_class))


def _list_repository(reference: _ModelReference) -> list[str]:
    from huggingface_hub import HfApi

    return HfApi().list_repo_files(reference.repository)


def _download_snapshot(
    reference: _ModelReference, cached_snapshot: Path | None, progress: Progress
) -> Path:
    try:
        repository_files = _list_repository(reference)
    except Exception:
        if cached_snapshot and _is_usable_offline(cached_snapshot):
            return cached_snapshot
        raise
    _check_has_safetensors(reference, repository_files)
    has_tokenizer = any(name in repository_files for name in _TOKENIZER_FILES)
    known_files = _METADATA_FILES + (() if has_tokenizer else _FALLBACK_TOKENIZER_FILES)
    required_files = [
        name
        for name in repository_files
        if name in known_files or _ADDITIONAL_TEMPLATE.fullmatch(name)
    ]
    if cached_snapshot:
        _write_manifest(cached_snapshot, required_files)
        if _has_files(cached_snapshot, required_files):
            return cached_snapshot

    snapshot = _download_file(reference, "config.json", progress).parent
    read_hf_config(snapshot / "config.json")  # rejects an unsupported model before its weights
    _write_manifest(snapshot, required_files)
    for name in required_files:
        _download_file(reference, name, progress)
    for path in safetensors.get_weight_paths(snapshot):
        _download_file(reference, path.name, progress)
    return snapshot


def _check_has_safetensors(reference: _ModelReference, file_names: list[str]) -> None:
    if "config.json" in file_names and {safetensors.WEIGHTS_NAME, safetensors.INDEX_NAME} & {
        *file_names
    }:
        return
    if models := _list_gguf_models(file_names):
        choices = _format_file_names(models)
        raise Error(f"add a type, as in {reference.name}:Q8_0, to choose from {choices}")
    raise Error(f"{reference.name} has neither safetensors with a config.json nor GGUF files")


def _download_gguf(reference: _ModelReference, progress: Progress) -> Path:
    models = _list_gguf_models(_list_repository(reference))
    matches = _filter_by_type(models, reference.gguf_type or "")
    if len(matches) > 1:
        raise Error(
            f"{reference.name} matches {_format_file_names(matches)}; "
            "use a longer suffix of the file name as the type"
        )
    if not matches:
        raise Error(
            f"{reference.repository} has no GGUF file of type {reference.gguf_type}; "
            f"it has {_format_file_names(models) or 'no GGUF files'}"
        )
    shards = get_shard_paths(Path(matches[0]))
    paths = [_download_file(reference, shard.as_posix(), progress) for shard in shards]
    return paths[0]


def _list_gguf_models(file_names: Iterable[str]) -> list[str]:
    """Return the first shard of each model, excluding image encoders (mmproj)."""
    models = (name for name in file_names if name.endswith(".gguf") and "mmproj" not in name)
    return sorted({get_shard_paths(Path(name))[0].as_posix() for name in models})


def _filter_by_type(models: list[str], gguf_type: str) -> list[str]:
    """File names end in their quantization type, as in SmolLM2-Q4_K_M.gguf."""
    suffix = re.compile(rf"(^|[-._/]){re.escape(gguf_type)}\.gguf$", re.IGNORECASE)
    return [name for name in models if suffix.search(SHARD_SUFFIX.sub("", name))]


def _format_file_names(file_names: list[str]) -> str:
    return ", ".join(Path(name).name for name in file_names)


def _describe_error(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return "on the hub it is gated: accept its terms there, then set HF_TOKEN"
    if isinstance(error, RepositoryNotFoundError):
        return "the hub has no such model (a private one needs HF_TOKEN)"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"fetching it from the hub failed: {cause}"


def _create_tqdm_class(stage: str, progress: Progress) -> Any:
    """The library reports progress only to a tqdm class, and may create two instances per file."""
    from huggingface_hub.utils.tqdm import tqdm

    reported_bytes = -1

    class ProgressAdapter(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            overrides = {"file": io.StringIO(), "disable": False, "leave": True}
            super().__init__(*args, **kwargs | overrides)

        def display(self, *args: Any, **kwargs: Any) -> None:
            nonlocal reported_bytes
            total_bytes = int(self.total or 0)
            downloaded_bytes = min(int(self.n), total_bytes)
            if total_bytes > _MIN_PROGRESS_BYTES and downloaded_bytes > reported_bytes:
                reported_bytes = downloaded_bytes
                progress(stage, downloaded_bytes, total_bytes)

    return ProgressAdapter
