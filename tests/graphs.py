"""Seeded graphs for the ops and cache groups that a Llama-like model does not exercise."""

import zlib

import numpy as np

from llmrun.core.batch import OutputKind
from llmrun.core.config import RopeConfig
from llmrun.core.quant_types import MXFP4, Q4_K
from llmrun.core.tensor import Tensor
from llmrun.graph import GraphBuilder, Linear, RoutingConfig
from llmrun.loader.random_weights import create_random_tensor
from llmrun.models.tensor_spec import TensorSpec

VOCAB_SIZE, DIM, HEAD_DIM, EPS = 101, 64, 16, 1e-5


def create_tensor(name, row_count, column_count, mean=0.0, scale=None):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    scale = (3 / column_count) ** 0.5 if scale is None else scale
    noise = rng.uniform(-1, 1, (row_count, column_count))
    values = (mean + noise * scale).astype(np.float32)
    return Tensor(name, values.shape, "F32", None, lambda start, stop: values[start:stop])


class SeededLayerBuilder:
    def __init__(self, context_length=2048):
        self.graph = GraphBuilder(VOCAB_SIZE, context_length)
        self.x, self._tensor_count = self.graph.embed(create_tensor("table", VOCAB_SIZE, DIM)), 0

    def create_weight(self, *shape, **distribution):
        self._tensor_count += 1
        return create_tensor(f"weight {self._tensor_count}", *shape, **distribution)

    def project(self, x, width):
        return self.graph.linear(x, Linear(self.create_weight(width, x.width)))

    def normalize(self, x):
        return self.graph.rms_norm(x, self.create_weight(1, x.width, mean=1, scale=0.2), EPS)

    def add_attention(self, window=None, cache=None, mask="causal", has_sinks=False, has_rope=True):
        """Add an attention layer, which reads `cache` if one is given. Return its cache."""
        graph, normed = self.graph, self.normalize(self.x)

        def project_heads(width):
            heads = self.project(normed, width)
            return graph.rope(heads, RopeConfig(HEAD_DIM), HEAD_DIM) if has_rope else heads

        query = project_heads(4 * HEAD_DIM)
        if cache is None:
            key, value = project_heads(2 * HEAD_DIM), self.project(normed, 2 * HEAD_DIM)
            cache = graph.write_kv_cache(key, value, HEAD_DIM, window)
        sinks = self.create_weight(1, 4, scale=3) if has_sinks else None
        attn_output = graph.attention(query, cache, HEAD_DIM**-0.5, mask, sinks)
        self.x = graph.add(self.x, self.project(attn_output, DIM))
        return cache

    def add_convolution(self, tap_count=4, width=72):
        inner = self.project(self.normalize(self.x), width)
        convolved = self.graph.causal_conv(inner, self.create_weight(width, tap_count))
        self.x = self.graph.add(self.x, self.project(convolved, DIM))

    def create_stack(self, *shape, quant_type=None):
        """Return a matrix for each expert or head."""
        self._tensor_count += 1
        spec = TensorSpec.from_module(f"stack {self._tensor_count}", shape, "")
        return create_random_tensor(spec, 0, quant_type)

    def project_floats(self, x, width, has_bias=False):
        bias = self.create_weight(1, width) if has_bias else None
        return self.graph.float_linear(x, Linear(self.create_weight(width, x.width), bias))

    def add_experts(
        self, config, activation, expert_count, hidden_dim, quant_type=None, has_biases=False,
        **routing_weights,
    ):  # fmt: skip
        def create_linear(*shape):
            bias = self.create_weight(expert_count, shape[0], scale=2) if has_biases else None
            return Linear(self.create_stack(expert_count, *shape, quant_type=quant_type), bias)

        graph, normed = self.graph, self.normalize(self.x)
        logits = self.project_floats(normed, expert_count, has_biases)
        routing = graph.route(logits, config, **routing_weights)
        gate = None if activation == "relu2" else create_linear(hidden_dim, DIM)
        up, down = create_linear(hidden_dim, DIM), create_linear(DIM, hidden_dim)
        self.x = graph.add(self.x, graph.experts(normed, routing, gate, up, down, activation))

    def add_recurrence(self, is_delta_rule, key_head_count, key_head_dim, head_count, head_dim):
        graph, normed, width = self.graph, self.normalize(self.x), head_count * head_dim

        def project_and_convolve(width):
            weight, bias = self.create_weight(width, 4), self.create_weight(1, width, scale=0.3)
            return graph.causal_conv(self.project(normed, width), weight, bias, "silu")

        key_width = key_head_count * key_head_dim
        inputs = [project_and_convolve(each) for each in (key_width, key_width, width)]
        shared = dict(
            key_head_dim=key_head_dim, dt=self.project_floats(normed, head_count),
            dt_bias=self.create_weight(1, head_count, mean=-1, scale=3),
            decay_rate=self.create_weight(1, head_count, mean=-1, scale=0.99),
        )  # fmt: skip
        if is_delta_rule:
            beta = self.project_floats(normed, head_count)
            y = graph.gated_delta_rule(*inputs, **shared, beta=beta)
        else:
            y = graph.selective_scan(*inputs, **shared, skip=self.create_weight(1, head_count))
        weight = self.create_weight(1, head_dim if is_delta_rule else width, mean=1, scale=0.2)
        y = graph.rms_norm(y, weight, EPS, head_dim if is_delta_rule else width // key_head_count)
        gated = graph.activate(self.project(normed, width), "silu", y)
        self.x = graph.add(self.x, self.project(gated, DIM))

    def build(self):
        return self.graph.build(self.project(self.normalize(self.x), VOCAB_SIZE))


def build_sinks_graph():
    layers = SeededLayerBuilder()
    layers.add_attention(has_sinks=True)
    layers.add_attention(window=40, has_sinks=True, has_rope=False)
    return layers.build()


def build_shared_kv_graph():
    layers = SeededLayerBuilder()
    for cache in [layers.add_attention(window=40), layers.add_attention()]:
        layers.add_attention(cache=cache)
    return layers.build()


def build_windows_graph():
    layers = SeededLayerBuilder()
    for window in (70, None, 300):
        layers.add_attention(window)
    return layers.build()


def build_recurrent_graph():
    layers = SeededLayerBuilder()
    layers.add_convolution()
    layers.add_convolution(tap_count=2, width=32)
    return layers.build()


def build_hybrid_graph():
    layers = SeededLayerBuilder()
    layers.add_convolution()
    layers.add_attention()
    layers.add_attention(window=70)
    layers.add_convolution(tap_count=3)
    return layers.build()


def build_unfused_graph():
    """Each sum and norm has a second consumer, so no pass can fuse it."""
    layers = SeededLayerBuilder()
    layers.add_attention()
    graph, normed = layers.graph, layers.normalize(layers.x)
    projected = layers.project(normed, DIM)
    layers.x = graph.add(graph.add(projected, normed), graph.add(layers.x, projected))
    return layers.build()


def build_delta_rule_graph():
    layers = SeededLayerBuilder()
    layers.add_recurrence(True, key_head_count=2, key_head_dim=32, head_count=4, head_dim=64)
    layers.add_attention()
    return layers.build()


def build_selective_scan_graph():
    layers = SeededLayerBuilder()
    layers.add_recurrence(False, key_head_count=2, key_head_dim=64, head_count=4, head_dim=48)
    layers.add_recurrence(False, key_head_count=1, key_head_dim=32, head_count=3, head_dim=32)
    return layers.build()


def build_experts_graph():
    """The last layer's experts run on the output rows only."""
    layers = SeededLayerBuilder()
    scales = layers.create_weight(1, 40, mean=1, scale=0.5)
    layers.add_experts(RoutingConfig(3), "gelu", 40, 96, expert_scales=scales)
    layers.add_experts(RoutingConfig(1, normalize=False), "clamped_swiglu", 5, 32, MXFP4, True)
    layers.add_attention()
    config, bias = (
        RoutingConfig(4, "sigmoid", True, 1e-6, 2.5),
        layers.create_weight(1, 7, scale=0.2),
    )
    layers.add_experts(config, "relu2", 7, 256, Q4_K, selection_bias=bias)
    return layers.build()


def build_columns_graph():
    """The ops that slice, join and scale columns."""
    layers = SeededLayerBuilder()
    graph = layers.graph
    table = graph.embed_on_demand(create_tensor("on demand", VOCAB_SIZE, 96), 2.0)
    key = layers.project(layers.x, 64)  # also the source of the values, as in Gemma 4
    value = graph.rms_norm(key, layers.create_weight(1, 32, mean=1, scale=0.2), EPS)
    cache = graph.write_kv_cache(graph.rope(key, RopeConfig(32), 32), value, 32)
    query = graph.rope(graph.scale(layers.project(layers.x, 64), 2.0), RopeConfig(32), 32)
    layers.x = graph.add(layers.x, graph.attention(query, cache, 0.2))
    joined = graph.concatenate(graph.slice_columns(table, 32, 96), layers.x)
    heads = graph.head_linear(joined, layers.create_stack(4, 64, 32), "heads")
    gate = layers.project_floats(layers.x, 1)
    gated = graph.activate(gate, "sigmoid", graph.scale_by_position(heads, 0.5, 100))
    odd = graph.activate(layers.project(gated, 40), "sigmoid")
    squared = graph.activate(layers.project(graph.multiply(odd, odd), DIM), "relu2")
    layers.x = graph.add(layers.x, graph.scale(squared, 0.5))
    return layers.build()


def build_encoder_graph():
    """Bidirectional attention, whose output is embeddings."""
    layers = SeededLayerBuilder()
    layers.add_attention(mask="bidirectional")
    layers.add_attention(window=40, mask="bidirectional")
    return layers.graph.build(layers.normalize(layers.x), OutputKind.EMBEDDINGS)


GRAPHS = {  # those that return logits
    "sinks": build_sinks_graph,
    "shared_kv": build_shared_kv_graph,
    "windows": build_windows_graph,
    "recurrent": build_recurrent_graph,
    "hybrid": build_hybrid_graph,
    "unfused": build_unfused_graph,
    "delta_rule": build_delta_rule_graph,
    "selective_scan": build_selective_scan_graph,
    "experts": build_experts_graph,
    "columns": build_columns_graph,
}
