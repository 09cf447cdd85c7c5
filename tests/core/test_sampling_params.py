import pytest

from llmrun import Error
from llmrun.core.backend_config import BackendConfig
from llmrun.core.sampling_params import SamplingParams
from llmrun.core.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", float("nan")), ("temperature", -0.1), ("temperature", 2.1),
        ("temperature", "hot"), ("top_p", 1.5), ("top_k", -1), ("top_k", 2.5), ("min_p", 2),
        ("repeat_penalty", 0), ("max_tokens", -1), ("max_tokens", True), ("seed", 2**64),
        ("stop", [1]), ("stop", 5), ("stop", ["x"] * 65), ("logit_bias", {1: float("inf")}),
        ("logit_bias", {"one": 1}), ("schema", "{}"), ("raw", "yes"), ("temprature", 1),
        ("tool_choice", 1), ("tools", "weather"), ("parallel_tool_calls", "no"), ("cache_salt", 1),
        ("reasoning_effort", "extreme"), ("continue_final_message", 1), ("parse_special", "no"),
        ("cache_prompt", 0),
    ],
)  # fmt: skip
def test_an_invalid_option_is_rejected_by_name(name, value):
    with pytest.raises(Error, match=name):
        SamplingParams.from_keywords({name: value})


def test_none_selects_the_default():
    assert (
        SamplingParams.from_keywords({"stop": None, "min_p": None, "speculate": None})
        == SamplingParams()
    )


@pytest.mark.parametrize("setting", [{"threads": 0}, {"backend": "gpu"}, {"isa": "sse"}])
def test_an_invalid_backend_setting_is_rejected_by_name(setting):
    with pytest.raises(Error, match=next(iter(setting))):
        BackendConfig(**setting)


def test_sizes_are_parsed_and_formatted():
    assert [parse_size(text) for text in ("7", "512MB", " 1.5 g", "2GiB")] == [
        7,
        512e6,
        15e8,
        2**31,
    ]
    assert [format_size(size) for size in (7, 143_000_000)] == ["7 B", "143.0 MB"]
    with pytest.raises(Error, match="not a size"):
        parse_size("-1GB")
