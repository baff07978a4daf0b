"""`mx_driving.ops.sparse_functional`: functions on the NPU's index tables. None is implemented."""

from functools import partial

from pointserve.compat.mx_driving.ops.unimplemented import resolve_missing_name

__getattr__ = partial(resolve_missing_name, "mx_driving.ops.sparse_functional")
