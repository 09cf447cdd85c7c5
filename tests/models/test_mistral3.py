import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.loader import open_model
from tests.loader.models import FIXTURES, compute_reference_logits, copy_fixture_directory


def test_context_within_the_first_period_gives_the_same_logits():
    short, long = (open_model(FIXTURES / "ministral3/hf", context=size) for size in (32, 33))
    logits = (compute_reference_logits(each.checkpoint, range(32)) for each in (short, long))
    np.testing.assert_array_equal(*logits)


def test_other_text_model_is_rejected_by_name(tmp_path):
    with pytest.raises(Error, match="model_type = 'mistral4' is not supported"):
        open_model(copy_fixture_directory("mistral3-fp8", tmp_path / "m", model_type="mistral4"))


def test_fp8_matrix_without_a_scale_is_rejected(tmp_path):
    path = copy_fixture_directory("mistral3-fp8", tmp_path / "m") / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b"up_proj.weight_scale", b"up_proj.weight_other"))
    with pytest.raises(Error, match=r"lacks the tensor .+up_proj\.weight_scale_inv"):
        open_model(path.parent)
