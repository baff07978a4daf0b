"""`mmengine.structures.instance_data`, which reads `BoolTypeTensor.__args__` when it is indexed."""

from types import GenericAlias, ModuleType


def patch_module(module: ModuleType) -> None:
    # With `redirect_cuda`, the union of the CPU and CUDA types has one member and is not a union.
    if not hasattr(module.BoolTypeTensor, "__args__"):
        vars(module)["BoolTypeTensor"] = GenericAlias(tuple, (module.BoolTypeTensor,))
