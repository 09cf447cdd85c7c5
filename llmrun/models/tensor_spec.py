"""The description of one weight: its name, its shape and its name in each file format."""

from dataclasses import dataclass, replace
from typing import Literal

from llmrun.core.quant_types import QuantType
from llmrun.models.gguf_constants import get_gguf_tensor_name

# A "parameter" is any other float tensor, such as a router, a convolution or a decay rate.
TensorKind = Literal["matrix", "norm", "bias", "parameter"]


@dataclass(frozen=True)
class TensorSpec:
    """Specs that have the same name in a file are concatenated there along `output_axis`.

    In a Hugging Face name, `*` stands for the first axis: the file has a tensor for each index.
    """

    local_name: str  # without the layer prefix, such as "query" or "query.bias"
    shape: tuple[int, ...]
    hf_name: str  # for a layer's tensor, without `Architecture.hf_layer_prefix`
    gguf_members: tuple[str, ...]  # of `gguf.MODEL_TENSOR`: all are read, the first is written
    tensor_kind: TensorKind  # only matrices are quantized
    gguf_suffix: str = ".weight"
    layer: int | None = None
    hf_aliases: tuple[str, ...] = ()  # read if the file lacks `hf_name`
    random_range: tuple[float, float] | None = None  # of its seeded values, if not the default
    random_quant_type: QuantType | None = None  # of its seeded values, if published files have one
    is_mtp: bool = False  # belongs to the multi-token-prediction head; `layer` is its GGUF block

    @classmethod
    def from_module(
        cls, local_name: str, shape: tuple[int, ...], hf_module: str, *gguf_members: str
    ) -> "TensorSpec":
        """Describe a module's `weight`: a matrix, or a norm's weight if `shape` is 1-D."""
        tensor_kind: TensorKind = "norm" if len(shape) == 1 else "matrix"
        return cls(local_name, shape, f"{hf_module}.weight", gguf_members, tensor_kind)

    @classmethod
    def from_parameter(
        cls, local_name: str, shape: tuple[int, ...], hf_name: str, *gguf_members: str,
        gguf_suffix: str = ".weight", random_range: tuple[float, float] | None = None,
    ) -> "TensorSpec":  # fmt: skip
        """Describe a tensor that stays float32. `hf_name` includes any `.weight`."""
        spec = cls(local_name, shape, hf_name, gguf_members, "parameter", gguf_suffix)
        return replace(spec, random_range=random_range)

    @property
    def name(self) -> str:
        """The key in `Checkpoint.weights`."""
        if self.is_mtp:
            return f"mtp.{self.local_name}"
        return self.local_name if self.layer is None else f"layers.{self.layer}.{self.local_name}"

    @property
    def is_matrix(self) -> bool:
        return self.tensor_kind == "matrix"

    @property
    def output_axis(self) -> int:
        return -1 if len(self.shape) == 1 or self.tensor_kind == "bias" else -2

    @property
    def hf_names(self) -> tuple[str, ...]:
        return (self.hf_name, *self.hf_aliases)

    @property
    def gguf_names(self) -> list[str]:
        return [
            get_gguf_tensor_name(member, self.layer, self.gguf_suffix)
            for member in self.gguf_members
        ]

    def with_hf_prefix(self, prefix: str) -> "TensorSpec":
        hf_name, *hf_aliases = (f"{prefix}.{name}" for name in self.hf_names)
        return replace(self, hf_name=hf_name, hf_aliases=tuple(hf_aliases))

    def to_bias(self) -> "TensorSpec":
        """Describe the bias of this matrix."""
        hf_name, *hf_aliases = (name.removesuffix(".weight") + ".bias" for name in self.hf_names)
        return replace(
            self,
            local_name=f"{self.local_name}.bias",
            shape=self.shape[:-1],
            hf_name=hf_name,
            hf_aliases=tuple(hf_aliases),
            tensor_kind="bias",
            gguf_suffix=".bias",
        )
