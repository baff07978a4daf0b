"""The tensors of a declaration: `Annotated[Features, "N C"]` is a role and a shape pattern."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, Self, Union, get_args, get_origin

from numpy import ndarray

from pointserve.core.arrays import Array, as_array, copy_into
from pointserve.core.constraints import narrow_to_int32, require_exact_in_float64, require_fits
from pointserve.core.device import HOST
from pointserve.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, Dtype, can_cast, promote_types
from pointserve.core.errors import InputError
from pointserve.core.prepared import PreparedIndex
from pointserve.core.run import MIN_PARALLEL_BYTES, Run
from pointserve.core.shapes import Shape, Sizes


class Role(Enum):
    """What a tensor holds, which determines the dtype that it is computed in."""

    COORDS = "coordinates"
    FEATURES = "features"
    BOXES = "boxes"
    COUNTS = "counts"
    INDEX = "integers"
    ANY = "any"

    __hash__ = object.__hash__  # Enum's hash is written in Python, and each call needs several.


Coords = Annotated[Array, Role.COORDS]
Features = Annotated[Array, Role.FEATURES]
Boxes = Annotated[Array, Role.BOXES]
Counts = Annotated[Array, Role.COUNTS]
Index = Annotated[Array, Role.INDEX]
AnyTensor = Annotated[Array, Role.ANY]

# The roles that take another role's dtype, if the call has that role, and never widen it.
_DTYPE_SOURCES = {Role.BOXES: Role.COORDS, Role.COUNTS: Role.FEATURES}
# The roles whose outputs are converted back from their compute dtype.
RESTORED_ROLES = (Role.FEATURES, Role.COORDS)
# The roles that are not promoted to a float type, with the dtype kinds that they accept.
_UNPROMOTED_KINDS = {Role.INDEX: "iu", Role.ANY: "biuf"}

# The combinations of input dtypes that an operator remembers. A program uses one or two.
_MAX_CACHED_SIGNATURES = 64

# The dtype in which each role's outputs are returned.
Dtypes = dict[Role, Dtype]


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of an operator."""

    name: str
    role: Role
    shape: Shape
    optional: bool
    prepared: type[PreparedIndex] | None

    @classmethod
    def from_annotation(cls, name: str, annotation: Any) -> Self:
        optional = get_origin(annotation) is Union
        base, role, pattern = get_args(get_args(annotation)[0] if optional else annotation)
        prepared = base if base is not Array and issubclass(base, PreparedIndex) else None
        return cls(name, role, Shape(pattern), optional, prepared)


def resolve_dtypes(inputs: Sequence[tuple[TensorSpec, Dtype]], reduction: str | None) -> Dtypes:
    """Promote the inputs' dtypes by role.

    Integers promote to float64, except for features under a `reduction` that is exact on integers.
    """
    dtypes: Dtypes = {}
    for spec, dtype in inputs:
        if spec.role not in _UNPROMOTED_KINDS:
            float_dtype = dtype if dtype.kind == "f" else FLOAT64
            dtypes[spec.role] = promote_types(dtypes.get(spec.role, float_dtype), float_dtype)
    if reduction in ("sum", "max", "min") and dtypes.get(Role.FEATURES) == FLOAT64:
        features = {dtype.newbyteorder("=") for spec, dtype in inputs if spec.role is Role.FEATURES}
        if all(dtype.kind in "iu" for dtype in features):
            keeps_dtype = reduction != "sum" and len(features) == 1
            dtypes[Role.FEATURES] = features.pop() if keeps_dtype else INT64
    for role, source in _DTYPE_SOURCES.items():
        if source in dtypes:
            dtypes[role] = dtypes[source]
    dtypes.setdefault(Role.FEATURES, FLOAT32)  # For an operator whose inputs are all integers.
    return dtypes


def get_compute_dtype(role: Role, dtypes: Dtypes) -> Dtype:
    """Return the dtype in which plans receive and return a tensor of any role but ANY."""
    if role is Role.INDEX:
        return INT32
    return promote_types(dtypes[role], FLOAT32) if dtypes[role].kind == "f" else INT64


def get_output_dtype(role: Role, dtypes: Dtypes) -> Dtype:
    """Return the dtype in which callers receive an output of any role but ANY."""
    return dtypes[role] if role in RESTORED_ROLES else get_compute_dtype(role, dtypes)


class _Conversion(NamedTuple):
    """How one input is converted, which depends only on the call's dtypes."""

    spec: TensorSpec
    dtype: Dtype
    changes_dtype: bool
    # Whether only an empty tensor is valid. NumPy gives an empty list float64, even as an index.
    has_wrong_kind: bool


class TensorBinder:
    """Checks a call's inputs, and converts them to their compute dtypes on the run's device."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = specs
        self._get_conversions = lru_cache(_MAX_CACHED_SIGNATURES)(self._resolve_conversions)

    def bind(
        self, run: Run, values: Mapping[str, object], reduction: str | None = None
    ) -> tuple[dict[str, Any], Dtypes]:
        """Return the inputs by name, and the dtypes, which all calls of this signature share."""
        sizes: Sizes = {}
        arrays: dict[str, Any] = {}
        signature: list[Dtype | None] = []
        for spec in self._specs:
            if (name := spec.name) in values:
                value = values[name]
                array = value.array if isinstance(value, PreparedIndex) else as_array(name, value)
                spec.shape.check(name, array.shape, sizes)
                arrays[name] = array
                signature.append(array.dtype)
            else:
                signature.append(None)
        conversions, dtypes = self._get_conversions(reduction, *signature)
        is_host = run.device is HOST
        for spec, dtype, changes_dtype, has_wrong_kind in conversions:
            name = spec.name
            array = source = arrays[name]
            if has_wrong_kind and array.size:
                raise _build_dtype_error(spec, array)
            if is_host and type(array) is ndarray:
                if (size := array.nbytes) >= MIN_PARALLEL_BYTES:
                    run.wake_workers(size)
                is_ready = size > 0 and not changes_dtype and array.flags.carray
            else:
                array = run.to_device(source)
                is_plain = not (is_host or changes_dtype or 0 in array.shape)
                is_ready = is_plain and run.device.is_contiguous(array)
            if spec.prepared and isinstance(values[name], spec.prepared) and array is source:
                arrays[name] = values[name]
                continue
            if not is_ready:
                array = _convert_array(run, name, array, dtype)
            arrays[name] = spec.prepared(run, array, name) if spec.prepared else array
        return arrays, dtypes

    def _resolve_conversions(
        self, reduction: str | None, *signature: Dtype | None
    ) -> tuple[list[_Conversion], Dtypes]:
        """`signature` has each input's dtype, or None if the input is absent."""
        pairs = zip(self._specs, signature, strict=True)
        inputs = [(spec, dtype) for spec, dtype in pairs if dtype is not None]
        dtypes, conversions = resolve_dtypes(inputs, reduction), []
        for spec, given in inputs:
            is_any = spec.role is Role.ANY
            dtype = given.newbyteorder("=") if is_any else get_compute_dtype(spec.role, dtypes)
            has_wrong_kind = given.kind not in _UNPROMOTED_KINDS.get(spec.role, "iuf")
            conversions.append(_Conversion(spec, dtype, dtype != given, has_wrong_kind))
        return conversions, dtypes


def _build_dtype_error(spec: TensorSpec, array: Array) -> InputError:
    expected = "an integer type" if spec.role is Role.INDEX else "a float or integer type"
    detail = f"{spec.name} has dtype {array.dtype}; expected {expected}"
    return InputError(detail, field=spec.name, code="bad_dtype")


def _convert_array(run: Run, name: str, array: Array, dtype: Dtype) -> Array:
    """Return `array` contiguous and as `dtype`, unless that would change one of its integers."""
    device, given = run.device, array.dtype
    if array.size and dtype == given and device.is_contiguous(array):
        return device.convert(array, dtype)
    if device is not HOST:
        run.reserve(array.shape, dtype)
        _require_lossless_conversion(run, name, array, dtype)
        return device.convert(array, dtype)
    if array.size and given == INT64 and dtype == INT32:
        return narrow_to_int32(run, name, array)
    out = run.empty(array.shape, dtype)
    _require_lossless_conversion(run, name, array, dtype)
    return copy_into(out, array)


def _require_lossless_conversion(run: Run, name: str, array: Array, dtype: Dtype) -> None:
    if array.dtype.kind not in "iu" or not array.size:
        return
    if dtype.kind == "f":
        if array.itemsize == 8:
            require_exact_in_float64(run, name, array)
    elif not can_cast(array.dtype, dtype):
        require_fits(run, name, array, dtype)
