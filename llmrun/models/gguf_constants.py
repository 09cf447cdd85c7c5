"""GGUF tensor names and type ids, from the `gguf` package."""

from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType


@cache
def _load_constants() -> ModuleType:
    """Execute only `gguf.constants`: 8 ms, against 100 ms for `import gguf`."""
    package = find_spec("gguf")
    spec = package and PathFinder.find_spec("gguf.constants", package.submodule_search_locations)
    if not (spec and spec.loader):
        raise ModuleNotFoundError("No module named 'gguf.constants'")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def get_gguf_tensor_name(member: str, layer: int | None = None, suffix: str = ".weight") -> str:
    """`member` is the name of a member of `gguf.MODEL_TENSOR`, such as "ATTN_Q".

    For a tensor that the package lacks, it is a template such as "blk.{bid}.attn_qkv_gate".
    """
    if not member.isupper():
        return member.format(bid=layer) + suffix
    constants = _load_constants()
    template: str = constants.TENSOR_NAMES[constants.MODEL_TENSOR[member]]
    return template.format(bid=layer) + suffix


@cache
def get_gguf_type_names() -> dict[int, str]:
    return {member.value: member.name for member in _load_constants().GGMLQuantizationType}
