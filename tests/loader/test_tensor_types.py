import gguf
import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.loader.files import DataFile
from llmrun.loader.tensor_types import GGUF_TYPES
from llmrun.models.tensor_views import permute_from_neox, permute_to_neox

ROW_COUNT, COLUMN_COUNT = 12, 512


def create_random_tensor(type_name, path):
    """Return a tensor of random bytes, and the gguf package's dequantization of them."""
    ggml_type = gguf.GGMLQuantizationType[type_name]
    shape = gguf.quant_shape_to_byte_shape((ROW_COUNT, COLUMN_COUNT), ggml_type)
    data = np.random.default_rng(ggml_type.value).integers(0, 256, shape, dtype=np.uint8)
    path.write_bytes(b"odd" + data.tobytes())
    tensor = GGUF_TYPES[type_name].create_tensor(DataFile(path), "t", (ROW_COUNT, COLUMN_COUNT), 3)
    return tensor, gguf.dequantize(data, ggml_type)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")  # from random scales
@pytest.mark.parametrize("type_name", GGUF_TYPES)
def test_row_ranges_dequantize_as_in_the_gguf_package(type_name, tmp_path):
    tensor, expected = create_random_tensor(type_name, tmp_path / "data")
    reordered = (
        expected.reshape(2, 3, 2, COLUMN_COUNT).swapaxes(1, 2).reshape(ROW_COUNT, COLUMN_COUNT)
    )
    for start, stop in [(0, ROW_COUNT), (1, 2), (5, 11), (4, 4)]:
        np.testing.assert_array_equal(tensor.dequantize(start, stop), expected[start:stop])
        permuted = permute_to_neox(tensor, head_dim=6)
        np.testing.assert_array_equal(permuted.dequantize(start, stop), reordered[start:stop])
        restored = permute_from_neox(permuted, head_dim=6)
        np.testing.assert_array_equal(restored.dequantize(start, stop), expected[start:stop])


def test_file_truncated_after_opening_raises_error(tmp_path):
    tensor, _ = create_random_tensor("F32", tmp_path / "data")
    (tmp_path / "data").write_bytes(b"short")
    with pytest.raises(Error, match="truncated while"):
        tensor.dequantize()
