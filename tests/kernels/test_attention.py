import numpy as np
import pytest

from llmrun.graph import ops
from llmrun.loader import create_random_checkpoint
from tests import tiny
from tests.graphs import create_tensor


def compute_attention(config, query, key, value):
    """An implementation that is independent of the interpreter's."""
    length, rope_dims = len(query), config.ropes[0].dims
    angles = np.outer(range(length), 10000.0 ** -(np.arange(0, rope_dims, 2) / rope_dims))

    def split_heads(x, applies_rope=True):
        x = x.reshape(length, -1, config.head_dim).swapaxes(0, 1).copy()
        if applies_rope:
            real, imaginary = np.split(x[..., :rope_dims], 2, axis=-1)
            pairs = (real + 1j * imaginary) * np.exp(1j * angles)
            x[..., :rope_dims] = np.concatenate([pairs.real, pairs.imag], axis=-1)
        return x.repeat(config.n_heads // len(x), axis=0)

    scores = split_heads(query) @ split_heads(key).swapaxes(1, 2) * config.attention_scale
    distance = np.subtract.outer(range(length), range(length))
    scores[:, (distance < 0) | (distance >= (config.windows[0] or length))] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    outputs = weights / weights.sum(axis=-1, keepdims=True) @ split_heads(value, False)
    return outputs.swapaxes(0, 1).reshape(length, -1)


@pytest.mark.parametrize("isa", tiny.HOST_ISAS)
@pytest.mark.parametrize(
    "shape",
    [
        dict(head_dim=8, n_heads=7, n_kv_heads=1),
        dict(head_dim=48, n_heads=3, n_kv_heads=3, window=37),
        dict(head_dim=64, n_heads=6, n_kv_heads=2, window=256),
        dict(head_dim=96, n_heads=2, n_kv_heads=1, rope_dims=72),
        dict(head_dim=128, n_heads=2, n_kv_heads=2, window=1),
        dict(head_dim=256, n_heads=2, n_kv_heads=1),
    ],
    ids=str,
)
def test_attention_over_three_blocks_is_within_quantization_error(shape, isa):
    checkpoint, ids = (
        create_random_checkpoint(tiny.create_config(**shape)),
        tiny.generate_token_ids(531),
    )
    with tiny.create_backend(checkpoint, isa=isa) as backend:
        qkv = [tiny.read_buffer(backend, ids, x) for x in tiny.find_op(backend, ops.MatMul).outs]
        actual = tiny.read_buffer(backend, ids, tiny.find_op(backend, ops.Attention).out)
    expected = compute_attention(checkpoint.config, *qkv)
    # Half a step of the int8 result, and half a step of the cache's 11-bit values.
    tolerance = abs(expected).max(axis=1, keepdims=True) / 254 + abs(qkv[2]).max() / 2048
    assert (abs(actual - expected) <= tolerance).all()


@pytest.mark.parametrize("value", [0.0, 1e-20, 2047.9, -4096.0, 1e6, 1e15])
def test_uniform_weights_on_equal_values_do_not_overflow(value):
    """These are the largest sums of a block, with values that float16 could not hold."""
    config = tiny.create_config(
        head_dim=256, n_heads=1, n_kv_heads=1, biased_projections=("key", "value")
    )
    weights = {name: create_tensor(name, 256, 64, scale=0) for name in ("query", "key", "value")}
    weights |= {name: create_tensor(name, 1, 256, value, 0) for name in ("key.bias", "value.bias")}
    checkpoint = create_random_checkpoint(config).replace_weights(
        {f"layers.0.{name}": tensor for name, tensor in weights.items()}
    )
    with tiny.create_backend(checkpoint) as backend:
        out = tiny.find_op(backend, ops.Attention).out
        actual = tiny.read_buffer(backend, tiny.generate_token_ids(300), out)
    np.testing.assert_allclose(actual, value, rtol=2**-10, atol=1e-12)
