"""The compute graph of a model, which is a backend's input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from llmrun.core.batch import OutputKind
from llmrun.graph.buffers import Buffer
from llmrun.graph.caches import CacheGroup, group_caches
from llmrun.graph.ops import Op


@dataclass(frozen=True, eq=False)
class Graph:
    ops: tuple[Op, ...]  # in execution order
    outputs: Mapping[OutputKind, Buffer]
    vocab_size: int
    context_length: int
    origin: "partial[Graph] | None" = None  # picklable; rebuilds the graph in another process
    # Of a draft head: the graph whose hidden state it takes, and whose weights it may share.
    target: "Graph | None" = None

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """The groups for which this graph needs blocks of its own."""
        borrowed = {cache for op in self.target.ops for cache in op.caches} if self.target else ()
        return group_caches(
            cache for op in self.ops for cache in op.caches if cache not in borrowed
        )

    @cached_property
    def last_uses(self) -> Mapping[Buffer, int]:
        """The index of the last op that uses each buffer. Graph outputs outlive every op."""
        indices = {
            buffer.base: index
            for index, op in enumerate(self.ops)
            for buffer in op.inputs + op.outputs
        }
        return indices | dict.fromkeys(self.outputs.values(), len(self.ops))

    def count_ops_for(self, kind: OutputKind) -> int:
        """Return how many of the first ops must run to produce the output `kind`."""
        output = self.outputs[kind]
        return 1 + max(index for index, op in enumerate(self.ops) if output in op.outputs)

    def with_hidden_state_output(self) -> Self:
        """Also return the input of the last matmul, which is the LM head, as embeddings."""
        lm_head = next(op for op in reversed(self.ops) if op.reads_int8)
        return replace(self, outputs={**self.outputs, OutputKind.EMBEDDINGS: lm_head.inputs[0]})

    def replace_buffers(self, replacements: Mapping[Buffer, Buffer]) -> Self:
        return replace(
            self,
            ops=tuple(op.replace_buffers(replacements) for op in self.ops),
            outputs={kind: replacements.get(old, old) for kind, old in self.outputs.items()},
        )
