"""The kernels of each op against the interpreter, and what adding an op takes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

from llmrun import Error
from llmrun.backends.cpu.backend import CpuBackend
from llmrun.compiler import Bytes, Float, Floats, Int, Longs, kernel
from llmrun.core.batch import OutputKind, ScheduledSequence
from llmrun.graph import Buffer, GraphBuilder, Linear, RoutingConfig, ops
from llmrun.graph.buffers import DType
from llmrun.graph.interpreter import evaluate_graph
from llmrun.graph.passes import optimize
from llmrun.loader import create_random_checkpoint
from llmrun.models import build_graph
from llmrun.runtime.kernels.tables import load_count
from llmrun.runtime.lowering import LoweringRegistry, bind_row_kernel
from llmrun.verify.accuracy import check_each_op
from llmrun.verify.runner import split_into_chunks
from tests import tiny
from tests.graphs import GRAPHS, SeededLayerBuilder, build_encoder_graph, create_tensor


def assert_within_int8_noise(actual, graph, token_ids, kind=OutputKind.LOGITS):
    expected = evaluate_graph(graph, token_ids, kind)
    rounded = evaluate_graph(
        graph, token_ids, kind, quantize_activations=True, quantize_weights=True
    )
    noise = np.std(rounded - expected)
    assert 0 < noise < 0.03 * np.std(expected)
    assert np.std(actual - expected) < 1.25 * noise
    assert np.abs(actual - expected).max() < 2 * np.abs(rounded - expected).max()


@pytest.mark.parametrize("name", GRAPHS)
def test_kernels_match_the_interpreter(name):
    graph, token_ids = GRAPHS[name](), tiny.generate_token_ids(600)
    with tiny.create_backend(graph) as backend:
        assert check_each_op(backend.graph, backend, token_ids[:300]) < 0.5
        if name != "experts":  # where rounding changes a routing decision, the error has no bound
            assert_within_int8_noise(tiny.compute_logits(backend, token_ids), graph, token_ids)


@pytest.mark.parametrize("name", ["delta_rule", "selective_scan", "experts", "columns"])
def test_float_ops_match_the_interpreter_to_float32_precision(name):
    token_ids, checked_count = tiny.generate_token_ids(300), 0
    with tiny.create_backend(GRAPHS[name]()) as backend:
        for op in backend.graph.ops:
            buffers = op.inputs + op.outputs
            if op.inputs and all(each.dtype in (DType.FLOAT32, DType.INT32) for each in buffers):
                inputs = [tiny.read_buffer(backend, token_ids, each) for each in op.inputs]
                outputs = op.evaluate(ops.EvaluationContext(token_ids), *inputs)
                for buffer, expected in zip(op.outputs, outputs, strict=True):
                    actual = tiny.read_buffer(backend, token_ids, buffer)
                    np.testing.assert_allclose(actual, expected, atol=3e-5 * abs(expected).max())
                checked_count += 1
    assert checked_count > 5


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_routing_ties_go_to_the_lowest_expert_and_a_nan_propagates(scoring):
    table = create_tensor("logits", 3, 70, scale=0)
    table.read(0, 3)[1, [69, 40, 8, 33]], table.read(0, 3)[2, 50] = (2, 1, 1, 1), np.nan
    graph = GraphBuilder(3, 16)
    expert_ids, weights = graph.route(graph.embed_on_demand(table), RoutingConfig(3, scoring))
    with tiny.create_backend(graph.build(weights, OutputKind.EMBEDDINGS)) as backend:
        batch = [ScheduledSequence([0, 1, 2], 0, [], 3)]
        expert_ids, weights = backend.read_intermediates(batch, len(backend.graph.ops) - 1)
    assert expert_ids.tolist() == [[0, 1, 2], [8, 33, 69], [0, 1, 50]]
    assert np.isnan(weights).any(axis=1).tolist() == [False, False, True]


@pytest.mark.parametrize("name", GRAPHS)
def test_passes_do_not_change_the_interpreters_result(name):
    graph, token_ids = GRAPHS[name](), tiny.generate_token_ids(50)
    actual, expected = (evaluate_graph(each, token_ids) for each in (optimize(graph), graph))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


def test_a_llama_layer_is_fused_into_eight_ops():
    counts = [
        Counter(type(op) for op in optimize(build_graph(create_random_checkpoint(config))).ops)
        for config in (tiny.create_config(n_layers=3), tiny.create_config(n_layers=2))
    ]
    assert counts[0] - counts[1] == {
        ops.RMSNorm: 2, ops.MatMul: 3, ops.RopeKVCacheWrite: 1, ops.Attention: 1,
        ops.GatedMatMul: 1,
    }  # fmt: skip


def test_bidirectional_attention_returns_embeddings_and_rejects_a_second_chunk():
    graph, token_ids = build_encoder_graph(), tiny.generate_token_ids(600)
    kinds = [OutputKind.EMBEDDINGS]
    with tiny.create_backend(graph, max_batch_tokens=600) as backend:
        result = backend.step(split_into_chunks(graph, token_ids, [600]), kinds)
        assert_within_int8_noise(result.embeddings, graph, token_ids, *kinds)
        first_chunk, second_chunk = split_into_chunks(graph, token_ids, [300])
        with pytest.raises(ValueError, match="whole sequence"):
            backend.step([second_chunk], kinds)
        with pytest.raises(Error, match="does not produce logits"):
            backend.step([first_chunk])


@pytest.mark.parametrize("vocab_size", [5, 2048, 70001])
def test_device_argmax_takes_the_first_maximum_and_flags_non_finite_logits(vocab_size):
    graph = GraphBuilder(3, 16)
    weight = create_tensor("lm_head", vocab_size, 32)
    rows = weight.read(0, vocab_size)
    rows[vocab_size // 2 :] = rows[: vocab_size - vocab_size // 2]  # every maximum is a tie
    table = create_tensor("table", 3, 32)
    table.read(0, 3)[2] = 1e4  # overflows float32 with the scale
    logits = graph.linear(graph.embed(table, scale=1e35), Linear(weight))
    with tiny.create_backend(graph.build(logits)) as backend:
        kinds = OutputKind.LOGITS, OutputKind.TOKENS
        result = backend.step([ScheduledSequence([0, 1, 2], 0, [], 3)], kinds)
        assert np.isfinite(result.logits).all(axis=1).tolist() == [True, True, False]
        assert result.token_ids[:, 0].tolist() == [*result.logits[:2].argmax(axis=1), -1]


@dataclass(frozen=True, eq=False)
class Shift(ops.Op):
    x: Buffer
    offset: float
    out: Buffer

    def evaluate(self, context, x):
        return [x + self.offset]


@kernel
def shift(
    variant, item: Int, rows: Longs, width: Int, out: Bytes, x: Floats, offset: Float
) -> None:
    for row, columns in variant.access.iterate_rows(item, load_count(rows), width):
        for column in columns:
            variant.store(out, row, column, variant.access.load(x.row(row), column) + offset)


def test_a_new_op_needs_only_a_definition_and_a_kernel_and_fails_at_load_without_one(monkeypatch):
    layers = SeededLayerBuilder()
    (layers.x,) = layers.graph.append(Shift(layers.x, 0.25, Buffer("x", layers.x.width)))
    layers.add_attention()
    graph, token_ids = layers.build(), tiny.generate_token_ids(40)
    with pytest.raises(Error, match=r"the sequential backend has no kernel for Shift \(input\)"):
        tiny.create_backend(graph)

    monkeypatch.setattr(CpuBackend, "lowerings", LoweringRegistry(CpuBackend.lowerings))

    @CpuBackend.lowerings.register(Shift)
    def lower_shift(op, workspace):
        yield bind_row_kernel(workspace, shift, op.out, x=op.x, offset=op.offset)

    with tiny.create_backend(graph) as backend:
        assert_within_int8_noise(tiny.compute_logits(backend, token_ids), graph, token_ids)
