import numpy as np
import pytest

from llmrun.backends.cpu.kernels.activations import TILE_BYTES
from llmrun.backends.cpu.kernels.matmul import multiply_panel
from llmrun.compiler.jit import make_python_callable
from llmrun.compiler.targets import TARGETS
from llmrun.core.quant_types import GROUP_SIZE, QUANT_TYPES
from llmrun.graph import ops
from llmrun.loader import create_random_checkpoint
from llmrun.runtime.kernels.panels import PANEL_SIZE, get_packed_block_dtype
from tests import tiny

EPSILON = 2.0**-24


@pytest.mark.parametrize("isa", tiny.HOST_ISAS)
@pytest.mark.parametrize("quant_type", QUANT_TYPES, ids=lambda quant_type: quant_type.name)
def test_every_tile_shape_gives_the_product_of_the_stored_values(quant_type, isa):
    config = tiny.create_config(
        dim=512, n_layers=1, n_heads=5, n_kv_heads=1, head_dim=8, hidden_dim=256
    )
    checkpoint = create_random_checkpoint(config, biases=True, quant_type=quant_type)
    weights = checkpoint.weights["layers.0.query"].dequantize().astype(np.float64)
    bias = checkpoint.weights["layers.0.query.bias"].dequantize()
    with tiny.create_backend(checkpoint, isa=isa) as backend:
        embedding, matmul = (tiny.find_op(backend, op) for op in (ops.Embedding, ops.MatMul))
        for row_count in (1, 2, 3, 4, 5, 6, 13):
            ids = tiny.generate_token_ids(row_count, seed=row_count)
            embedded, x, actual = (
                tiny.read_buffer(backend, ids, b) for b in (embedding.out, matmul.x, matmul.outs[0])
            )
            np.testing.assert_array_equal(embedded, checkpoint.embedding.dequantize()[ids])
            # Only the float32 sum over at most 32 groups rounds.
            tolerance = 32 * EPSILON * (abs(x) @ abs(weights.T) + abs(bias))
            assert (abs(actual - (x @ weights.T + bias)) <= tolerance).all()


@pytest.mark.parametrize("isa", tiny.HOST_ISAS)
@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q4_0", "Q6_K"])
@pytest.mark.parametrize("quant", [127, -127])
def test_the_largest_products_neither_saturate_nor_wrap(quant, name, isa):
    (quant_type,) = (each for each in QUANT_TYPES if each.name == name)
    panel = np.ones(1, get_packed_block_dtype(quant_type))
    panel["groups"]["quants"] = 0xFFFFFFFF
    tile, out = np.zeros((1, TILE_BYTES), np.uint8), np.zeros((1, PANEL_SIZE), np.float32)
    tile.view(np.int8)[0, :GROUP_SIZE] = quant
    tile.view(np.float32)[0, 8], tile.view(np.int32)[0, 9] = 1, -128 * GROUP_SIZE * quant
    tile.view(np.int16)[0, 120] = GROUP_SIZE // 2 * quant
    make_python_callable(multiply_panel.specialize((quant_type, False)), TARGETS[isa])(
        panel=panel.view(np.uint8), bias=None, x=tile, row_count=1, group_count=1, out=out,
        accumulate=0, prefetch_jump=0,
    )  # fmt: skip
    assert (out == GROUP_SIZE * quant * (2**quant_type.bits - 1 - quant_type.zero_point)).all()


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_gated_matmul_is_within_half_a_quantization_step(activation):
    checkpoint = create_random_checkpoint(tiny.create_config(hidden_dim=172, activation=activation))
    with tiny.create_backend(checkpoint) as backend:
        op = tiny.find_op(backend, ops.GatedMatMul)
        x, actual = (
            tiny.read_buffer(backend, tiny.generate_token_ids(20), each) for each in (op.x, op.out)
        )
    gate, up = (x @ linear.weight.dequantize().T for linear in (op.gate, op.up))
    if activation == "silu":
        expected = gate / (1 + np.exp(-gate)) * up
    else:
        expected = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    assert (abs(actual - expected) <= 0.501 / 127 * abs(expected).max(axis=1, keepdims=True)).all()
