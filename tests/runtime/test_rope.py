import numpy as np

from llmrun.core.config import RopeConfig
from llmrun.runtime.rope import compute_cos_sin


def test_cos_sin_have_float32_precision_at_position_one_million():
    freq_factors = tuple(np.linspace(1, 8, 24).tolist())
    rope = RopeConfig(48, 500000.0, freq_factors, 1.25)
    table = compute_cos_sin(rope, 999_000, 1_000_000, width=64)
    frequencies = 500000.0 ** -(np.arange(0, 48, 2) / 48) / freq_factors
    angles = np.outer(range(999_000, 1_000_000), frequencies)
    cos, sin, padding = 1.25 * np.cos(angles), 1.25 * np.sin(angles), np.zeros((1000, 16))
    np.testing.assert_allclose(table[:, 0], np.hstack([cos, cos, padding]), rtol=0, atol=2**-23)
    np.testing.assert_allclose(table[:, 1], np.hstack([-sin, sin, padding]), rtol=0, atol=2**-23)
