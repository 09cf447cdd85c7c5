"""A model's default sampling parameters, in generation_config.json and in GGUF metadata.

Every key that changes the output of transformers or llama.cpp is either read or rejected.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from llmrun.core.config import ModelConfig
from llmrun.core.errors import Error
from llmrun.core.sampling_params import SamplingParams
from llmrun.models.metadata import MetadataReader


@dataclass(frozen=True)
class SamplingDefaults:
    """A field is None or empty if the model's files do not set it."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    suppressed_token_ids: tuple[int, ...] = ()  # never sampled
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None  # output tokens
    max_sequence_length: int | None = None  # prompt and output tokens together


# Each field's key in generation_config.json and in GGUF. llama.cpp has none for `llmrun.*`.
_KEYS = {
    "temperature": ("temperature", "general.sampling.temp"),
    "top_p": ("top_p", "general.sampling.top_p"),
    "top_k": ("top_k", "general.sampling.top_k"),
    "min_p": ("min_p", "general.sampling.min_p"),
    "repeat_penalty": ("repetition_penalty", "general.sampling.penalty_repeat"),
    "presence_penalty": ("presence_penalty", "llmrun.sampling.presence_penalty"),
    "frequency_penalty": ("frequency_penalty", "llmrun.sampling.frequency_penalty"),
    "suppressed_token_ids": ("suppress_tokens", "tokenizer.ggml.suppress_tokens"),
    "stop": ("stop_strings", "llmrun.sampling.stop"),
    "max_tokens": ("max_new_tokens", "llmrun.sampling.max_tokens"),
    "max_sequence_length": ("max_length", "llmrun.sampling.max_sequence_length"),
}
_HF_KEYS = {name: hf_key for name, (hf_key, _) in _KEYS.items()}
_GGUF_KEYS = {name: gguf_key for name, (_, gguf_key) in _KEYS.items()}
_PENALTY_WINDOW_KEY = "general.sampling.penalty_last_n"
_LEGACY_MAX_LENGTH = 20  # transformers' own default, which old versions saved in every config

# Keys that llmrun does not implement, with their neutral values.
_UNSUPPORTED_HF_KEYS: dict[str, tuple[Any, ...]] = {
    "begin_suppress_tokens": ([],),
    "constraints": (),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "min_length": (0, 1),  # a prompt has at least one token
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_HF_SAMPLING_KEYS: dict[str, tuple[Any, ...]] = {  # no effect if do_sample is false
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}
_UNSUPPORTED_GGUF_KEYS: dict[str, tuple[Any, ...]] = {
    "general.sampling.mirostat": (0,),
    "general.sampling.sequence": (
        "",
        "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature",
    ),
    "general.sampling.xtc_probability": (0,),
}


def parse_generation_config(metadata: MetadataReader, config: ModelConfig) -> SamplingDefaults:
    metadata.require_values(_UNSUPPORTED_HF_KEYS)
    if metadata.get("do_sample") is not True:
        metadata.require_value("penalty_alpha", 0)  # selects contrastive search
    if metadata.get_bool("do_sample", True):
        metadata.require_values(_UNSUPPORTED_HF_SAMPLING_KEYS)
    else:
        metadata = replace(metadata, values={**metadata.values, "temperature": 0})
    defaults = _parse_defaults(metadata, _HF_KEYS, config, _parse_bad_words(metadata))
    length = defaults.max_sequence_length or _LEGACY_MAX_LENGTH
    if defaults.max_tokens or length == _LEGACY_MAX_LENGTH or length >= config.trained_context:
        return replace(defaults, max_sequence_length=None)
    return defaults


def parse_gguf_sampling(metadata: MetadataReader, config: ModelConfig) -> SamplingDefaults:
    metadata.require_values(_UNSUPPORTED_GGUF_KEYS)
    defaults = _parse_defaults(metadata, _GGUF_KEYS, config, [])
    # llmrun penalizes the whole sequence, as transformers does. So does llama.cpp for -1.
    window = metadata.get_int(_PENALTY_WINDOW_KEY, -1, min_value=-1)
    if window == 0:
        return replace(defaults, repeat_penalty=None)
    if 0 < window < config.trained_context and defaults.repeat_penalty not in (None, 1):
        raise metadata.make_unsupported_error(_PENALTY_WINDOW_KEY)
    return defaults


def export_gguf_sampling(defaults: SamplingDefaults, config: ModelConfig) -> dict[str, Any]:
    """The inverse of `parse_gguf_sampling`."""
    values = {
        _GGUF_KEYS[name]: list(value) if isinstance(value, tuple) else value
        for name, value in vars(defaults).items()
        if value not in (None, ())
    }
    if defaults.repeat_penalty not in (None, 1):
        values[_PENALTY_WINDOW_KEY] = config.trained_context  # llama.cpp's default is 64
    return values


def _parse_defaults(
    metadata: MetadataReader, keys: dict[str, str], config: ModelConfig, bad_token_ids: list[int]
) -> SamplingDefaults:
    def validate(name: str, value: Any) -> Any:
        try:
            SamplingParams(**{name: value})
        except Error as error:
            raise Error(f"{metadata.make_unsupported_error(keys[name])}: {error}") from None
        return value

    def get_float(name: str, max_value: float = math.inf) -> float | None:
        value = metadata.get(keys[name])
        if type(value) is float:  # six digits survive float32, so a GGUF and its source agree
            value = float(f"{min(value, max_value):.6g}")
        return None if value is None else float(validate(name, value))

    def get_limit(name: str) -> int | None:
        """0 and -1 both mean no limit."""
        return max(metadata.get_int(keys[name], 0, min_value=-1), 0) or None

    stop = metadata.get(keys["stop"])
    stops = [stop] if isinstance(stop, str) else metadata.get_list(keys["stop"], str)
    token_ids = {*metadata.get_list(keys["suppressed_token_ids"], int), *bad_token_ids}
    return SamplingDefaults(
        temperature=get_float("temperature"),
        top_p=get_float("top_p", max_value=1),
        top_k=get_limit("top_k"),
        min_p=get_float("min_p"),
        repeat_penalty=get_float("repeat_penalty"),
        presence_penalty=get_float("presence_penalty"),
        frequency_penalty=get_float("frequency_penalty"),
        suppressed_token_ids=tuple(sorted(i for i in token_ids if 0 <= i < config.vocab_size)),
        stop=validate("stop", tuple(stops)),
        max_tokens=get_limit("max_tokens"),
        max_sequence_length=get_limit("max_sequence_length"),
    )


def _parse_bad_words(metadata: MetadataReader) -> list[int]:
    """Return the one-token entries of `bad_words_ids`, except EOS, which transformers exempts."""
    words = metadata.get_list("bad_words_ids", list)
    if any(len(word) != 1 or type(word[0]) is not int for word in words):
        raise metadata.make_unsupported_error("bad_words_ids")
    eos = metadata.get("eos_token_id")
    eos_token_ids = eos if isinstance(eos, list) else [eos]
    return [token_id for (token_id,) in words if token_id not in eos_token_ids]
