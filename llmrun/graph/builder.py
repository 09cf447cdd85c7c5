"""The API with which an architecture builds its graph."""

from collections.abc import Iterator
from dataclasses import replace

from llmrun.core.batch import OutputKind
from llmrun.core.config import Activation, RopeConfig
from llmrun.core.tensor import Tensor
from llmrun.graph import ops
from llmrun.graph.buffers import Buffer, DType
from llmrun.graph.caches import KVCache, RecurrentState
from llmrun.graph.graph import Graph
from llmrun.graph.ops import Linear, Mask, Op, RoutingConfig


class GraphBuilder:
    """Each method appends one op and returns its output. `graph.passes` fuses them later."""

    def __init__(self, vocab_size: int, context_length: int) -> None:
        self._vocab_size, self._context_length = vocab_size, context_length
        self._ops: list[Op] = []
        self._location = "input"

    def iterate_layers(self, layer_count: int) -> Iterator[int]:
        """Like `range`, and labels each iteration's ops with its layer."""
        for layer in range(layer_count):
            self._location = f"layer {layer}"
            yield layer
        self._location = "output"

    def append(self, op: Op) -> tuple[Buffer, ...]:
        """Append any op, and return its outputs."""
        vars(op)["location"] = self._location
        self._ops.append(op)
        return op.outputs

    def embed(self, table: Tensor, scale: float = 1.0) -> Buffer:
        return self.append(ops.Embedding(table, scale, Buffer("x", table.column_count)))[0]

    def embed_on_demand(self, table: Tensor, scale: float = 1.0) -> Buffer:
        out = Buffer("embedding", table.column_count)
        return self.append(ops.OnDemandEmbedding(table, scale, out))[0]

    def read_hidden_state(self, width: int) -> Buffer:
        return self.append(ops.HiddenStateInput(Buffer("hidden_state", width)))[0]

    def rms_norm(self, x: Buffer, weight: Tensor, eps: float, head_dim: int = 0) -> Buffer:
        """Normalize each head of `head_dim` columns, which is the weight's width by default."""
        out = Buffer("normed", x.width)
        return self.append(ops.RMSNorm(x, weight, eps, head_dim or weight.column_count, out))[0]

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        return self.append(ops.Add(x, y, Buffer(x.name, x.width)))[0]

    def multiply(self, x: Buffer, y: Buffer) -> Buffer:
        return self.activate(x, None, y)

    def activate(
        self, x: Buffer, activation: Activation | None, up: Buffer | None = None
    ) -> Buffer:
        """Return activation(x) * up."""
        return self.append(ops.Activate(x, activation, up, Buffer("gated", (up or x).width)))[0]

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return x if factor == 1 else self.append(ops.Scale(x, factor, Buffer(x.name, x.width)))[0]

    def scale_by_position(self, x: Buffer, beta: float, period: int) -> Buffer:
        return self.append(ops.ScaleByPosition(x, beta, period, Buffer(x.name, x.width)))[0]

    def slice_columns(self, x: Buffer, start: int, end: int) -> Buffer:
        return self.append(ops.SliceColumns(x, start, Buffer(x.name, end - start)))[0]

    def concatenate(self, *parts: Buffer) -> Buffer:
        out = Buffer("concatenated", sum(part.width for part in parts))
        return self.append(ops.Concatenate(parts, out))[0]

    def linear(self, x: Buffer, linear: Linear) -> Buffer:
        return self.linears(x, linear)[0]

    def linears(self, x: Buffer, *linears: Linear) -> tuple[Buffer, ...]:
        """Apply several projections to one input, in a single pass."""
        outs = tuple(Buffer(linear.name, linear.weight.row_count) for linear in linears)
        return self.append(ops.MatMul(x, linears, outs))

    def gated_linear(self, x: Buffer, gate: Linear, up: Linear, activation: Activation) -> Buffer:
        out = Buffer("hidden", gate.weight.row_count)
        return self.append(ops.GatedMatMul(x, gate, up, activation, out))[0]

    def head_linear(self, x: Buffer, weight: Tensor, name: str) -> Buffer:
        out = Buffer(name, weight.row_count)
        return self.append(ops.HeadMatMul(x, (Linear(weight),), (out,)))[0]

    def float_linear(self, x: Buffer, linear: Linear) -> Buffer:
        out = Buffer(linear.name, linear.weight.row_count)
        return self.append(ops.FloatMatMul(x, linear, out))[0]

    def route(
        self, logits: Buffer, config: RoutingConfig, selection_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Buffer, ...]:  # fmt: skip
        """Return the expert ids and weights that `experts` takes."""
        outs = Buffer("expert_ids", config.top_k, DType.INT32), Buffer("routing", config.top_k)
        return self.append(ops.RouteToExperts(logits, config, selection_bias, expert_scales, outs))

    def experts(
        self, x: Buffer, routing: tuple[Buffer, ...], gate: Linear | None, up: Linear, down: Linear,
        activation: Activation,
    ) -> Buffer:  # fmt: skip
        """Weights are [expert, output, input], and biases [expert, output]."""
        (expert_ids, weights), linears = routing, (gate, up) if gate else (up,)
        hidden = Buffer("expert_hidden", expert_ids.width * up.weight.shape[1])
        self.append(ops.ExpertUpMatMul(x, expert_ids, linears, activation, hidden))
        out = Buffer("experts", down.weight.shape[1])
        return self.append(ops.ExpertDownMatMul(hidden, expert_ids, (down,), weights, out))[0]

    def rope(self, x: Buffer, config: RopeConfig, head_dim: int) -> Buffer:
        return self.append(ops.Rope(x, config, head_dim, Buffer(x.name, x.width)))[0]

    def write_kv_cache(
        self, key: Buffer, value: Buffer, head_dim: int, window: int | None = None
    ) -> KVCache:
        if window is not None and window >= self._context_length:
            window = None
        cache = KVCache(key.width // head_dim, head_dim, window)
        self.append(ops.KVCacheWrite(key, value, cache))
        return cache

    def attention(
        self, query: Buffer, cache: KVCache, scale: float, mask: Mask = "causal",
        sinks: Tensor | None = None,
    ) -> Buffer:  # fmt: skip
        out = Buffer("attn_output", query.width)
        return self.append(ops.Attention(query, cache, scale, mask, sinks, out))[0]

    def causal_conv(
        self, x: Buffer, weight: Tensor, bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Buffer:  # fmt: skip
        state, out = RecurrentState(weight.column_count - 1, x.width), Buffer(x.name, x.width)
        return self.append(ops.CausalConv(x, weight, bias, activation, state, out))[0]

    def gated_delta_rule(
        self, query: Buffer, key: Buffer, value: Buffer, *, key_head_dim: int, dt: Buffer,
        dt_bias: Tensor, decay_rate: Tensor, beta: Buffer,
    ) -> Buffer:  # fmt: skip
        state, out = RecurrentState(key_head_dim, value.width), Buffer("recurrent", value.width)
        shared = query, key, value, dt, dt_bias, decay_rate, state, value.width, 0
        return self.append(ops.GatedDeltaRule(*shared, beta, out))[0]

    def selective_scan(
        self, query: Buffer, key: Buffer, value: Buffer, *, key_head_dim: int, dt: Buffer,
        dt_bias: Tensor, decay_rate: Tensor, skip: Tensor,
    ) -> Buffer:  # fmt: skip
        state, out = RecurrentState(key_head_dim, value.width), Buffer("recurrent", value.width)
        shared = query, key, value, dt, dt_bias, decay_rate, state, value.width, 0
        return self.append(ops.SelectiveScan(*shared, skip, out))[0]

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        return self.append(ops.SoftCap(x, cap, Buffer(x.name, x.width)))[0]

    def build(self, output: Buffer, kind: OutputKind = OutputKind.LOGITS) -> Graph:
        """Finish the graph. One that returns logits also returns their greedy tokens."""
        outputs = {kind: output}
        if kind is OutputKind.LOGITS:
            greedy = ops.ArgMax(output, Buffer("token", 1, DType.INT32))
            (outputs[OutputKind.TOKENS],) = self.append(greedy)
        graph = Graph(tuple(self._ops), outputs, self._vocab_size, self._context_length)
        return graph.replace_buffers({output: replace(output, name=kind.value)})

    def build_draft_head(self, logits: Buffer, hidden_state: Buffer, target: Graph) -> Graph:
        """Finish a graph that takes `hidden_state` back for its next draft token."""
        outputs = {OutputKind.LOGITS: logits, OutputKind.EMBEDDINGS: hidden_state}
        return Graph(
            tuple(self._ops), outputs, self._vocab_size, self._context_length, None, target
        )
