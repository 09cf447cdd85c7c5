"""The blocks from which architectures compose their graphs."""

from dataclasses import dataclass

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.tensor import Tensor
from llmrun.graph import Buffer, GraphBuilder, Linear


@dataclass(frozen=True)
class LayerBuilder:
    """Appends the ops of layer `index` to `graph`. Weight names are relative to that layer."""

    graph: GraphBuilder
    checkpoint: Checkpoint
    index: int
    weight_prefix: str = ""  # replaces "layers.{index}"

    def _get_full_name(self, name: str) -> str:
        return f"{self.weight_prefix or f'layers.{self.index}'}.{name}"

    def get_weight(self, name: str) -> Tensor:
        return self.checkpoint.weights[self._get_full_name(name)]

    def find_weight(self, name: str) -> Tensor | None:
        return self.checkpoint.weights.get(self._get_full_name(name))

    def get_linear(self, name: str) -> Linear:
        return Linear(self.get_weight(name), self.find_weight(f"{name}.bias"), name)

    def rms_norm(self, x: Buffer, name: str) -> Buffer:
        return self.graph.rms_norm(x, self.get_weight(name), self.checkpoint.config.norm_eps)

    def attention(self, x: Buffer, *, qk_norm: bool = False) -> Buffer:
        """Grouped-query attention with its projections."""
        query, key, value = self.graph.linears(x, *map(self.get_linear, ("query", "key", "value")))
        attn_output = self.compute_attention(query, key, value, qk_norm=qk_norm)
        return self.graph.linear(attn_output, self.get_linear("output"))

    def compute_attention(
        self, query: Buffer, key: Buffer, value: Buffer, *, qk_norm: bool = False
    ) -> Buffer:
        """Apply any RoPE, then attention with any `sinks`. `qk_norm` first normalizes each head."""
        graph, config = self.graph, self.checkpoint.config
        if qk_norm:
            query, key = self.rms_norm(query, "query_norm"), self.rms_norm(key, "key_norm")
        if (rope := config.ropes[self.index]).dims:
            query, key = (graph.rope(each, rope, config.head_dim) for each in (query, key))
        cache = graph.write_kv_cache(key, value, config.head_dim, config.windows[self.index])
        sinks = self.find_weight("sinks")
        return graph.attention(query, cache, config.attention_scale, sinks=sinks)

    def gated_mlp(self, x: Buffer, prefix: str = "") -> Buffer:
        gate, up, down = (self.get_linear(prefix + name) for name in ("gate", "up", "down"))
        hidden = self.graph.gated_linear(x, gate, up, self.checkpoint.config.activation)
        return self.graph.linear(hidden, down)

    def ungated_mlp(self, x: Buffer, prefix: str = "") -> Buffer:
        hidden = self.graph.linear(x, self.get_linear(f"{prefix}up"))
        hidden = self.graph.activate(hidden, self.checkpoint.config.activation)
        return self.graph.linear(hidden, self.get_linear(f"{prefix}down"))


def build_lm_head(graph: GraphBuilder, checkpoint: Checkpoint, x: Buffer) -> Buffer:
    """Apply the final norm, `lm_head` and any logit cap."""
    config = checkpoint.config
    normed = graph.rms_norm(x, checkpoint.weights["final_norm"], config.norm_eps)
    logits = graph.linear(normed, Linear(checkpoint.lm_head, name="logits"))
    return logits if config.logit_cap is None else graph.soft_cap(logits, config.logit_cap)
