"""The op definitions. A backend's lowerings map each op to kernels."""

from llmrun.graph.ops.attention import Attention, KVCacheWrite, Mask, Rope, RopeKVCacheWrite
from llmrun.graph.ops.base import Array, Cost, EvaluationContext, Linear, Op, Partitioner
from llmrun.graph.ops.collectives import AllGather, AllReduce
from llmrun.graph.ops.elementwise import (
    Activate,
    Add,
    Concatenate,
    Scale,
    ScaleByPosition,
    SliceColumns,
    SoftCap,
)
from llmrun.graph.ops.experts import (
    ExpertDownMatMul,
    ExpertMatMul,
    ExpertUpMatMul,
    RouteToExperts,
    RoutingConfig,
)
from llmrun.graph.ops.matmul import (
    Embedding,
    FloatMatMul,
    GatedMatMul,
    HeadMatMul,
    MatMul,
    OnDemandEmbedding,
)
from llmrun.graph.ops.recurrent import CausalConv, GatedDeltaRule, LinearRecurrence, SelectiveScan
from llmrun.graph.ops.rowwise import ArgMax, HiddenStateInput, Quantize, RMSNorm, SelectOutputRows

__all__ = [
    "Activate", "Add", "AllGather", "AllReduce", "ArgMax", "Array", "Attention", "CausalConv",
    "Concatenate", "Cost", "Embedding", "EvaluationContext", "ExpertDownMatMul", "ExpertMatMul",
    "ExpertUpMatMul", "FloatMatMul",
    "GatedDeltaRule", "GatedMatMul", "HeadMatMul", "HiddenStateInput", "KVCacheWrite", "Linear",
    "LinearRecurrence", "Mask", "MatMul", "OnDemandEmbedding", "Op", "Partitioner", "Quantize",
    "RMSNorm", "Rope", "RopeKVCacheWrite", "RouteToExperts", "RoutingConfig", "Scale",
    "ScaleByPosition", "SelectOutputRows", "SelectiveScan", "SliceColumns", "SoftCap",
]  # fmt: skip
