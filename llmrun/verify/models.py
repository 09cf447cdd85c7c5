"""Small seeded models whose sizes are not multiples of the tile, panel or group sizes.

Each config.json in `configs/` describes one more.
"""

from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig, RopeConfig, create_base_config
from llmrun.core.quant_types import QUANT_TYPES
from llmrun.loader import ModelFiles, create_random_checkpoint
from llmrun.loader.hf_config import read_hf_config
from llmrun.loader.random_weights import create_random_tensor
from llmrun.models import get_architecture

CONTEXT = 1024
_SIZE_NAMES = ("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size")


def create_built_in_models() -> list[ModelFiles]:
    narrow = _create_config("llama", (64, 172, 2, 8, 4, 8, 301))
    wide = _create_config("qwen2", (172, 1376, 2, 7, 1, 48, 77))
    windowed = _create_config(
        "phi3", (96, 160, 2, 3, 3, 96, 130), ropes=(RopeConfig(72),) * 2, windows=(19, 270)
    )
    capped = _create_config(
        "gemma3",
        (80, 200, 2, 2, 1, 256, 95),
        ropes=(RopeConfig(256, 100), RopeConfig(256)),
        windows=(40, None),
        activation="gelu",
        embedding_scale=9.0,
        logit_cap=5.0,
    )
    checkpoints = {
        "heads-8": create_random_checkpoint(narrow, quant_type=None, tied=True),
        "heads-48": create_random_checkpoint(wide, quant_type=None, biases=True),
        "heads-96": create_random_checkpoint(windowed, quant_type=None),
        "heads-256": create_random_checkpoint(capped, quant_type=None),
        "quant-types": _mix_quant_types(_create_config("llama", (256, 256, 2, 4, 2, 64, 65))),
    }
    for path in sorted(Path(__file__).with_name("configs").glob("*.json")):
        checkpoints[path.stem] = create_random_checkpoint(
            read_hf_config(path).with_context(CONTEXT)
        )
    return [ModelFiles(name, each, (), lambda: None) for name, each in checkpoints.items()]


def _create_config(family: str, sizes: tuple[int, ...], **overrides: Any) -> ModelConfig:
    config = create_base_config(Path(), family, context=CONTEXT, **dict(zip(_SIZE_NAMES, sizes)))
    return replace(config, **overrides)


def _mix_quant_types(config: ModelConfig) -> Checkpoint:
    """Consecutive matrices have different types, so that fused matmuls mix them."""
    quant_types = cycle(QUANT_TYPES)
    weights = {
        spec.name: create_random_tensor(spec, 0, next(quant_types) if spec.is_matrix else None)
        for spec in get_architecture(config.family).iterate_tensor_specs(config)
    }
    return Checkpoint(config, weights, origin=partial(_mix_quant_types, config))
