import errno
import os
import re
import resource

import gguf
import numpy as np
import pytest

import llmrun
from llmrun.core.errors import Error
from llmrun.loader import open_model
from llmrun.loader.export import write_model
from tests.loader.models import (
    FAMILIES,
    FIXTURE_NAMES,
    FIXTURES,
    assert_same_weights,
    compute_reference_logits,
    copy_fixture_directory,
    create_phi3_with_added_tokens,
    create_plain_llama,
    dequantize_weights,
    edit_tensors,
)

TOKEN_IDS = np.random.default_rng(0).integers(0, 272, 210).tolist()
both_formats = pytest.mark.parametrize("name", ["m.gguf", "m.bin"])


@pytest.fixture
def source(tmp_path):
    return open_model(create_plain_llama(tmp_path / "source"))


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "output_directory").mkdir()
    return tmp_path / "output_directory"


def compute_engine_logits(path):
    with llmrun.load(path, backend="sequential", context=len(TOKEN_IDS)) as model:
        return model.logits(TOKEN_IDS)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_gguf_matches_the_converter_and_round_trips_the_config(name, output_directory):
    directory = FIXTURES / name / "hf"
    write_model(open_model(directory), output_directory / "m.gguf")
    for context in (None, 1024):
        written, original = (
            open_model(path, context=context) for path in (output_directory / "m.gguf", directory)
        )
        assert written.checkpoint.config == original.checkpoint.config
    assert list(written.load_vocabulary().tokens) == list(original.load_vocabulary().tokens)

    actual, expected = (
        {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
        for path in (output_directory / "m.gguf", FIXTURES / name / "model.gguf")
    )
    families = (family for family in FAMILIES.values() if name in family.fixtures)
    allowed = {tensor for family in families for tensor in family.differing_gguf_tensors}
    assert {re.sub(r"^blk\.\d+\.", "", key) for key in actual.keys() ^ expected.keys()} <= allowed
    for key in actual.keys() & expected.keys():
        values = expected[key].squeeze()
        half_step = np.abs(values).max() * (0.5 / 127 + 2**-11)  # and a float16 scale's rounding
        np.testing.assert_allclose(
            actual[key].squeeze(), values, atol=half_step, rtol=0, strict=True
        )


@both_formats
@pytest.mark.parametrize("hidden_dim", [96, 80, 172])
def test_q8_0_logits_are_bitwise_identical_to_the_source(
    name, hidden_dim, tmp_path, output_directory
):
    directory = create_plain_llama(tmp_path / "source", intermediate_size=hidden_dim)
    write_model(open_model(directory), output_directory / name)
    np.testing.assert_array_equal(
        compute_engine_logits(output_directory / name), compute_engine_logits(directory)
    )


def test_all_formats_agree_at_position_200(source, output_directory):
    expected = compute_reference_logits(source.checkpoint, TOKEN_IDS)[200]
    for name in ("m.gguf", "m.bin"):
        write_model(source, output_directory / name)
        actual = compute_reference_logits(
            open_model(output_directory / name).checkpoint, TOKEN_IDS
        )[200]
        assert np.abs(actual - expected).max() < 0.1 * expected.std()


@pytest.mark.parametrize(
    ("name", "weight_type"), [("m.gguf", "q8_0"), ("m.gguf", "q4_0"), ("m.bin", "q8_0")]
)
def test_result_is_accurate_and_requantizing_is_lossless(
    name, weight_type, source, output_directory
):
    reports = []
    written = write_model(
        source, output_directory / name, weight_type, progress=lambda *r: reports.append(r)
    )
    assert written.bytes_written == (output_directory / name).stat().st_size
    assert written.source_bytes == source.paths[0].stat().st_size
    assert set(written.paths) == set(output_directory.iterdir())
    assert [done == total for _, done, total in reports] == [False] * (len(reports) - 1) + [True]

    result = open_model(output_directory / name)
    before, after = (
        np.concatenate(
            [
                values.ravel()
                for _, values in sorted(dequantize_weights(c).items())
                if len(values) > 1
            ]
        )
        for c in (source.checkpoint, result.checkpoint)
    )
    error = np.linalg.norm(after - before) / np.linalg.norm(before)
    assert written.relative_error == pytest.approx(error, rel=1e-3)

    assert write_model(result, output_directory / f"again-{name}", weight_type).relative_error == 0
    assert_same_weights(
        open_model(output_directory / f"again-{name}").checkpoint, result.checkpoint
    )


def test_q4_0_keeps_lm_head_in_q8_0(output_directory):
    write_model(open_model(FIXTURES / "phi3/hf"), output_directory / "m.gguf", "q4_0")
    weights = open_model(output_directory / "m.gguf").checkpoint.weights
    types = {name: each.dtype_name for name, each in weights.items() if len(each.shape) == 2}
    assert types.pop("lm_head") == "Q8_0"
    assert set(types.values()) == {"Q4_0"}


@pytest.mark.parametrize("attention_factor", [0.8782, 1.1])
def test_yarn_attention_factor_is_written_as_llama_cpp_reads_it(
    attention_factor, tmp_path, output_directory
):
    parameters = {"rope_type": "yarn", "factor": 4.0, "attention_factor": attention_factor}
    files = open_model(copy_fixture_directory("qwen3", tmp_path / "m", rope_parameters=parameters))
    write_model(files, output_directory / "m.gguf")
    assert open_model(output_directory / "m.gguf").checkpoint.config == files.checkpoint.config
    ratio = (
        gguf.GGUFReader(output_directory / "m.gguf")
        .fields["qwen3.rope.scaling.attn_factor"]
        .contents()
    )
    assert ratio * (1 + 0.1 * np.log(4)) == pytest.approx(attention_factor)


@pytest.mark.parametrize("weight_type", ["q8_0", "q4_0"])
def test_zeros_and_denormals_stay_finite(weight_type, tmp_path, output_directory):
    directory = create_plain_llama(tmp_path / "m")
    tiny = np.resize(np.float32([[0], [1e-42], [1e-38], [1e-7]]).repeat(64, axis=1), (272, 64))
    edit_tensors(directory, lambda old: {k: np.resize(tiny, old[k].shape) for k in old})
    write_model(open_model(directory), output_directory / "m.gguf", weight_type)
    for values in dequantize_weights(open_model(output_directory / "m.gguf").checkpoint).values():
        assert np.abs(values).max() < 1e-5


def test_general_name_contains_phi3_only_with_its_added_tokens(tmp_path, output_directory):
    def write_and_get_name(directory):
        write_model(open_model(directory), output_directory / "m.gguf", force=True)
        return gguf.GGUFReader(output_directory / "m.gguf").fields["general.name"].contents()

    assert (
        write_and_get_name(copy_fixture_directory("phi3", tmp_path / "Phi-3-phi3")) == "Phi 3-phi 3"
    )
    assert (
        write_and_get_name(create_phi3_with_added_tokens(tmp_path / "original"))
        == "original (phi3)"
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_non_finite_or_overflowing_weight_is_rejected(value, tmp_path, output_directory):
    directory, name = create_plain_llama(tmp_path / "m"), "model.layers.1.mlp.up_proj.weight"
    edit_tensors(directory, lambda old: old | {name: np.full_like(old[name], value)})
    with pytest.raises(Error, match=name):
        write_model(open_model(directory), output_directory / "m.gguf")
    assert list(output_directory.iterdir()) == []


@pytest.mark.parametrize(
    ("fixture", "overrides", "name", "weight_type", "message"),
    [
        ("qwen3", {}, "m.bin", "q8_0", "the qwen3 architecture"),
        ("llama3", {}, "m.bin", "q8_0", r"RoPE theta 5000 \(not 10000\), RoPE scaling"),
        ("llama", {}, "m.bin", "q8_0", r"norm epsilon 1e-06 .* biases, n_heads \* head_dim"),
        ("mistral-linear", {}, "m.bin", "q8_0", "a sliding window"),
        ("llama", {}, "m.bin", "q4_0", "no q4_0 weights"),
        ("gemma3", {"query_pre_attn_scalar": 9}, "m.gguf", "q8_0", "attention scale"),
        ("llama", {}, "m.onnx", "q8_0", "must end in"),
        ("llama", {}, "m.gguf", "q3_k", "q3_k"),
        ("llama", {}, "no/m.gguf", "q8_0", "there is no directory"),
    ],
)
def test_unrepresentable_model_or_invalid_output_is_rejected(
    fixture, overrides, name, weight_type, message, tmp_path, output_directory
):
    files = open_model(copy_fixture_directory(fixture, tmp_path / "m", **overrides))
    with pytest.raises(Error, match=message):
        write_model(files, output_directory / name, weight_type)
    assert list(output_directory.iterdir()) == []


@both_formats
def test_overwrite_requires_force_and_excludes_the_source(name, source, output_directory):
    (output_directory / name).write_text("original")
    with pytest.raises(Error, match="already exists"):
        write_model(source, output_directory / name)
    assert [path.read_text() for path in output_directory.iterdir()] == ["original"]

    write_model(source, output_directory / name, force=True)
    (output_directory / f"link-{name}").symlink_to(output_directory / name)
    with pytest.raises(Error, match="the model being read"):
        write_model(
            open_model(output_directory / f"link-{name}"), output_directory / name, force=True
        )


def test_file_created_during_export_is_not_overwritten(source, output_directory):
    with pytest.raises(Error, match="already exists"):
        write_model(
            source,
            output_directory / "m.gguf",
            progress=lambda *_: (output_directory / "m.gguf").write_text("original"),
        )
    assert [path.read_text() for path in output_directory.iterdir()] == ["original"]


def test_force_does_not_overwrite_another_tokenizer(source, output_directory):
    (output_directory / "tokenizer.bin").write_text("original")
    written = write_model(source, output_directory / "m.bin", force=True)
    assert written.paths == (output_directory / "m.bin", output_directory / "m.tokenizer.bin")
    assert (output_directory / "tokenizer.bin").read_text() == "original"
    assert open_model(output_directory / "m.bin").load_vocabulary().size == 272


@both_formats
def test_keyboard_interrupt_keeps_the_old_file_and_removes_temp_files(
    name, source, output_directory
):
    def interrupt(*report):
        raise KeyboardInterrupt

    (output_directory / name).write_text("original")
    with pytest.raises(KeyboardInterrupt):
        write_model(source, output_directory / name, force=True, progress=interrupt)
    assert [path.read_text() for path in output_directory.iterdir()] == ["original"]


@both_formats
def test_write_error_names_the_cause_and_removes_temp_files(
    name, source, tmp_path, output_directory
):
    write_model(source, tmp_path / name)  # fills the kernel cache before the limit applies
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(Error, match=f"{name}: {os.strerror(errno.EFBIG)}"):
            write_model(source, output_directory / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(output_directory.iterdir()) == []
