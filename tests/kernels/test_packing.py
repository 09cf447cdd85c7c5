from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from llmrun import Error
from llmrun.compiler.targets import get_host_targets
from llmrun.loader import create_random_checkpoint
from llmrun.runtime.kernels.packing import quantize_to_int8
from tests import tiny


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_quantization_is_within_half_a_step_and_equal_on_every_isa(dtype):
    magnitudes = np.array([0, 1e-42, 1e-9, 1e-6, 1e-3, 1, 1e4])[:, None]
    rows = (np.random.default_rng(0).uniform(-1, 1, (len(magnitudes), 172)) * magnitudes).astype(
        dtype
    )
    first, *others = (quantize_to_int8(rows, target) for target in get_host_targets())
    steps = first.scales.astype(np.float64).repeat(32, axis=1)[:, :172]
    error = abs(first.dequantize()[:, :172] - rows.astype(np.float64))
    assert (error <= 0.5001 * steps + 1e-9).all()
    assert (steps <= 1.001 * magnitudes / 126 + 2**-24).all()
    assert first.quants.min() > 0 and not first.dequantize()[:, 172:].any()
    for other in others:
        np.testing.assert_array_equal(other.quants, first.quants)
        np.testing.assert_array_equal(other.scales, first.scales)


@pytest.mark.parametrize("isa", tiny.HOST_ISAS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", ["lm_head", "final_norm"])
def test_non_finite_weight_is_rejected_by_name(name, value, dtype, isa):
    checkpoint = create_random_checkpoint(tiny.create_config())
    tensor = checkpoint.weights[name]
    values = tensor.dequantize().astype(dtype)
    values[-1, 5] = value
    corrupt = replace(tensor, name="corrupt", quant_type=None, read=lambda a, b: values[a:b])
    with pytest.raises(Error, match="tensor corrupt holds NaN"):
        tiny.create_backend(checkpoint.replace_weights({name: corrupt}), isa=isa)
