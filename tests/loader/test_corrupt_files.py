"""A corrupt file either raises `Error` or opens as a model whose tensors are all readable."""

import json
import os
import random
import shutil
import struct

import gguf
import pytest

from llmrun.core.errors import Error
from llmrun.loader import open_model
from llmrun.loader.export import write_model
from tests.loader.models import (
    FIXTURE_NAMES,
    FIXTURES,
    copy_fixture_directory,
    create_plain_llama,
    dequantize_weights,
)

BOUNDARY_INTEGERS = [0, 1, 2, 3, 9, 31, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    0.5,
    1e-40,
    1e39,
    10**400,
    float("nan"),
    "",
    "x",
    [],
    [[]],
    {},
]


@pytest.fixture(params=["gguf", "safetensors", "llama2c v0", "llama2c v2"])
def model_to_corrupt(request, tmp_path):
    """Return the path to open, the file to corrupt, and that file's header size."""
    path = tmp_path / "model.bin"
    if request.param == "gguf":
        path = shutil.copy(FIXTURES / "llama3/model.gguf", tmp_path / "model.gguf")
        return path, path, int(gguf.GGUFReader(path).data_offset)
    if request.param == "safetensors":
        path = copy_fixture_directory("qwen3", tmp_path / "m") / "model.safetensors"
        return path.parent, path, 8 + int.from_bytes(path.read_bytes()[:8], "little")
    if request.param == "llama2c v2":
        write_model(open_model(create_plain_llama(tmp_path / "m")), path)
        return path, path, 41
    float_count = 16 * 8 + 2 * 8 + 4 * 8 * 8 + 3 * 8 * 12 + 8 + 5 * 4
    path.write_bytes(struct.pack("<7i", 8, 12, 1, 2, 2, 16, 5) + bytes(4 * float_count))
    return path, path, 28


def is_rejected(model):
    try:
        checkpoint = open_model(model).checkpoint
    except Error as error:
        assert str(model) in str(error)
        assert str(error).count("\n") <= 1
        return True
    dequantize_weights(checkpoint)
    return False


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a changed type reinterprets the data
def test_mutated_header_is_rejected_or_readable(model_to_corrupt):
    model, path, header_size = model_to_corrupt
    assert not is_rejected(model)
    original, rng, rejection_count = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        number = rng.choice(BOUNDARY_INTEGERS).to_bytes(8, "little")
        patch = rng.choice([rng.randbytes(1), b"%d" % rng.randrange(10), number[:4], number])
        offset = rng.randrange(header_size)
        path.write_bytes(original[:offset] + patch + original[offset + len(patch) :])
        rejection_count += is_rejected(model)
    assert rejection_count > 100


def test_truncated_file_is_rejected_with_both_sizes(model_to_corrupt):
    model, path, header_size = model_to_corrupt
    rng, size = random.Random(0), path.stat().st_size
    sizes = [0, 3, size - 1, *rng.sample(range(header_size), 25), *rng.sample(range(size), 10)]
    for truncated_size in sorted(sizes, reverse=True):
        os.truncate(path, truncated_size)
        with pytest.raises(
            Error, match=rf"{path.name} is truncated.* bytes, but (it )?has {truncated_size:,}$"
        ):
            open_model(model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html><title>model</title></html>", "an HTML page"),
    ],
)
def test_lfs_pointer_and_html_page_are_identified(model_to_corrupt, content, message):
    model, path, _ = model_to_corrupt
    path.write_bytes(content)
    with pytest.raises(Error, match=message):
        open_model(model)


def iterate_json_entries(value):
    """Yield every (container, key) pair of a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_json_entries(value[key])


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_mutated_config_is_rejected_or_readable(name, tmp_path):
    directory, rng, rejection_count = (
        copy_fixture_directory(name, tmp_path / "m"),
        random.Random(name),
        0,
    )
    paths = [directory / "config.json", *directory.glob("*.index.json")]
    originals = {path: path.read_text() for path in paths}
    for _ in range(100):
        path = rng.choice(paths)
        values = json.loads(originals[path])
        container, key = rng.choice(list(iterate_json_entries(values)))
        container[key] = rng.choice(INVALID_VALUES)
        path.write_text(json.dumps(values))
        rejection_count += is_rejected(directory)
        path.write_text(originals[path])
    assert rejection_count > 20


def test_overlapping_tensors_are_rejected(tmp_path):
    path = copy_fixture_directory("qwen3", tmp_path / "m") / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["model.layers.1.mlp.up_proj.weight"] = header["model.layers.0.mlp.up_proj.weight"]
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(Error, match="overlap"):
        open_model(path.parent)


def test_oversized_gguf_header_is_rejected(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**28))
    os.truncate(path, 2**32)
    with pytest.raises(Error, match="exceeds the limit"):
        open_model(path)
