"""The `Op` base class, and the types in its interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from llmrun.core.errors import Error
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.core.tensor import Tensor
from llmrun.graph.buffers import Buffer, RowScope
from llmrun.graph.caches import Cache, KVCache, RecurrentState

type Array = NDArray[Any]

_OUTPUT_FIELDS = ("out", "outs")


@dataclass(frozen=True)
class Linear:
    """y = weight @ x + bias. `name` labels y in profiles and error messages."""

    weight: Tensor
    bias: Tensor | None = None
    name: str = "linear"


class Cost(NamedTuple):
    """The minimum work of an op for one batch."""

    multiply_adds: int = 0
    weight_fraction: float = 0.0  # of the op's matrices that is read
    kv_position_count: int = 0  # positions of its KV cache that are read


@dataclass
class EvaluationContext:
    """One whole sequence in the float64 interpreter.

    The two flags round to int8 groups as the kernels do, which shows how far rounding alone moves
    a result.
    """

    token_ids: Sequence[int]
    quantize_activations: bool = False
    quantize_weights: bool = False
    hidden_states: Array | None = None  # the input of a draft head
    kv_caches: dict[KVCache, tuple[Array, Array]] = field(default_factory=dict)

    def read_rows(self, matrix: Tensor, start: int, stop: int) -> Array:
        rows = matrix.dequantize(start, stop).astype(np.float64)
        return round_to_int8(rows) if self.quantize_weights and not matrix.quant_type else rows


def round_to_int8(x: Array) -> Array:
    row_count, width = x.shape
    groups = np.pad(x, ((0, 0), (0, -width % GROUP_SIZE))).reshape(row_count, -1, GROUP_SIZE)
    scales = np.abs(groups).max(axis=-1, keepdims=True) / 127
    rounded = np.rint(groups / np.where(scales == 0, 1, scales)) * scales
    return np.asarray(rounded.reshape(row_count, -1)[:, :width])


class Partitioner(Protocol):
    """The API of sharding rules. `graph.tensor_parallel` documents each method."""

    rank: int
    reduces_columns: bool

    def align_shards(self, buffer: Buffer, alignment: int) -> None: ...
    def split_heads(self, cache: Cache, head_count: int, out: Buffer) -> None: ...
    def keep_sharded(self, buffer: Buffer, cache: Cache) -> None: ...
    def get_local_heads(self, cache: Cache) -> range: ...
    def get_local_cache[C: Cache](self, cache: C) -> C: ...
    def get_local_columns(self, buffer: Buffer) -> tuple[int, int]: ...
    def get_shard(self, buffer: Buffer) -> Buffer: ...
    def get_head_shard(self, buffer: Buffer, cache: Cache) -> Buffer: ...
    def write_shard(self, buffer: Buffer) -> Buffer: ...
    def is_sharded(self, buffer: Buffer) -> bool: ...
    def gather(self, buffer: Buffer) -> None: ...
    def slice_linear(self, linear: Linear, out: Buffer) -> Linear: ...
    def emit(self, op: "Op") -> None: ...


@dataclass(frozen=True, eq=False)
class Op:
    """An op's fields are all that it uses.

    The buffers in `out` or `outs` are its outputs and all others its inputs. Fields of type
    `Tensor` or `Linear` are its weights.
    """

    location: str = field(default="", kw_only=True)  # such as "layer 3"
    inputs: tuple[Buffer, ...] = field(init=False, repr=False)
    outputs: tuple[Buffer, ...] = field(init=False, repr=False)

    can_write_int8: ClassVar[bool] = False
    reads_int8: ClassVar[bool] = False  # whether its field `x` must be DType.INT8

    def __post_init__(self) -> None:
        inputs: list[Buffer] = []
        outputs: list[Buffer] = []
        for name, value in vars(self).items():
            buffers = outputs if name in _OUTPUT_FIELDS else inputs
            if type(value) is Buffer:
                buffers.append(value)
            elif type(value) is tuple and value and type(value[0]) is Buffer:
                buffers += value
        vars(self).update(inputs=tuple(inputs), outputs=tuple(outputs))

    @property
    def scope(self) -> RowScope:
        """The rows that the op computes."""
        return (self.outputs or self.inputs)[0].scope

    @property
    def caches(self) -> list[Cache]:
        return [value for value in vars(self).values() if type(value) in (KVCache, RecurrentState)]

    @property
    def weights(self) -> list[Tensor]:
        tensors: list[Tensor | None] = []
        for value in vars(self).values():
            for item in value if type(value) is tuple else (value,):
                if isinstance(item, Linear):
                    tensors += item.weight, item.bias
                elif isinstance(item, Tensor):
                    tensors.append(item)
        return [tensor for tensor in tensors if tensor is not None]

    @property
    def matrices(self) -> Sequence[tuple[Tensor, ...]]:
        """The weights that stay quantized, in reading order. Each tuple is read interleaved."""
        return ()

    @property
    def writes_cache(self) -> bool:
        """Whether the op must run on rows that need no output."""
        return False

    @property
    def preferred_batch_tokens(self) -> int:
        """The minimum row count at which a prefill step runs the op efficiently."""
        return 1

    @property
    def in_place_input(self) -> Buffer | None:
        """The input whose storage the first output takes over."""
        return None

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        """Compute the outputs in float64, as [position, column]. This defines the op."""
        raise NotImplementedError(f"{type(self).__name__} has no reference implementation")

    def compute_extra_tolerance(self, context: EvaluationContext, *inputs: Array) -> float:
        """Return the relative error that kernels may add beyond rounding the outputs to int8."""
        return 0.0

    def compute_cost(self, positions: Sequence[range]) -> Cost:
        """`positions` has, for each sequence of a batch, those that are in the op's scope."""
        return Cost()

    def plan_shards(self, partitioner: Partitioner) -> None:
        """Constrain how the op's buffers are split among ranks. Ops are visited last to first."""

    def shard(self, partitioner: Partitioner) -> None:
        """Emit one rank's part of the op. By default every rank computes all of it."""
        for buffer in self.inputs:
            partitioner.gather(buffer)
        partitioner.emit(self)

    def require_multiple(self, unit: int, **sizes: int) -> None:
        """Reject a model whose sizes the op's kernels cannot handle."""
        for name, size in sizes.items():
            if size % unit:
                op_name = type(self).__name__
                raise Error(f"{op_name} needs {name} to be a multiple of {unit}, got {size}")

    def replace_buffers(self, replacements: Mapping[Buffer, Buffer]) -> Self:
        if replacements.keys().isdisjoint(self.inputs + self.outputs):
            return self
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if type(value) is Buffer:
                changes[name] = replacements.get(value, value)
            elif name not in ("inputs", "outputs") and type(value) is tuple:
                changes[name] = tuple(replacements.get(item, item) for item in value)
        return replace(self, **changes)
