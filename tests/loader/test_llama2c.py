import shutil
import struct

import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.loader import open_model
from tests.loader.models import assert_same_weights


def pack_header(version, dim, hidden_dim, n_layers, n_heads, vocab_size, *, tied, group_size=0):
    sizes = struct.pack("<7i", dim, hidden_dim, n_layers, n_heads, n_heads, vocab_size, 8)
    return (
        b"24ka" + struct.pack("<i", version) + sizes + struct.pack("<Bi", tied, group_size)
    ).ljust(256, b"\0")


def test_versions_0_and_1_load_identically(samples):
    legacy, version_1 = (
        open_model(samples / f"stories260K{v}.bin").checkpoint for v in ("", "-v1")
    )
    assert legacy.config == version_1.config
    assert_same_weights(legacy, version_1)


def test_version_0_untied_lm_head_follows_the_rope_tables(samples, tmp_path):
    data = bytearray((samples / "stories260K.bin").read_bytes())
    struct.pack_into("<i", data, 20, -512)
    lm_head = np.arange(512 * 64, dtype=np.float32).reshape(512, 64)
    (tmp_path / "m.bin").write_bytes(data + lm_head.tobytes())
    actual = open_model(tmp_path / "m.bin").checkpoint.lm_head
    np.testing.assert_array_equal(actual.dequantize(), lm_head)


@pytest.mark.parametrize(
    ("group_size", "hidden_dim", "quant_type"),
    [
        (32, 64, "Q8_F32"),
        (96, 192, "Q8_F32"),
        (16, 48, "Q8_F32_16"),
        (48, 144, "Q8_F32_16"),
        (32, 172, None),
        (8, 64, None),
    ],
)
def test_groups_run_over_the_flattened_matrix(group_size, hidden_dim, quant_type, tmp_path):
    dim, rng = 96, np.random.default_rng(group_size)
    data = pack_header(2, dim, hidden_dim, 1, 2, 4, tied=True, group_size=group_size) + bytes(
        3 * dim * 4
    )
    matrices = []
    for row_count in (4, dim, dim, dim, dim, hidden_dim, hidden_dim, hidden_dim):
        quants = rng.integers(-128, 128, row_count * dim, dtype=np.int8)
        scales = rng.random(row_count * dim // group_size, dtype=np.float32)
        data += quants.tobytes() + scales.tobytes()
        matrices.append(quants * scales.repeat(group_size))
    (tmp_path / "m.bin").write_bytes(data)

    down = open_model(tmp_path / "m.bin").checkpoint.weights["layers.0.down"]
    assert (down.quant_type and down.quant_type.name) == quant_type
    for start, stop in [(0, dim), (1, 2), (7, 50)]:
        expected = matrices[-2].reshape(dim, hidden_dim)[start:stop]
        np.testing.assert_array_equal(down.dequantize(start, stop), expected)


def test_row_offsets_do_not_overflow_int32(tmp_path):
    dim, vocab_size = 1024, 2**21 + 8
    last_row = np.arange(dim, dtype=np.float32)
    with (tmp_path / "sparse.bin").open("wb") as file:
        file.write(pack_header(1, dim, dim, 1, 8, vocab_size, tied=False))
        file.seek(256 + 4 * dim * (3 + 7 * dim + 2 * vocab_size - 1))
        file.write(last_row.tobytes())
    lm_head = open_model(tmp_path / "sparse.bin").checkpoint.lm_head
    np.testing.assert_array_equal(lm_head.dequantize(vocab_size - 2), [last_row * 0, last_row])


def test_adjacent_tokenizer_must_match_vocab_size(samples, tmp_path):
    model = shutil.copy(samples / "stories260K.bin", tmp_path / "m.bin")
    assert open_model(model).load_vocabulary() is None

    shutil.copy(samples / "llama2-tokenizer.bin", tmp_path / "tokenizer.bin")
    with pytest.raises(Error, match="32000 tokens, but m has 512"):
        open_model(model).load_vocabulary()
    assert open_model(model, tokenizer=samples / "tok512.model").load_vocabulary().size == 512

    shutil.copy(samples / "tok512.bin", tmp_path)
    assert open_model(model).load_vocabulary().size == 512
    with pytest.raises(Error, match=r"tokenizer.bin has 32000 tokens, but m has 512"):
        open_model(model, tokenizer=tmp_path / "tokenizer.bin").load_vocabulary()
