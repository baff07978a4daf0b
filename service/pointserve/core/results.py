"""What a call returns: its outputs, and their backend, tiling and timing."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, dataclass_transform

from msgspec import Struct

from pointserve.core.arrays import Array


class BackendChoice(Struct):
    """The backend that ran, and why `auto` skipped each one of higher priority."""

    name: str
    skipped: dict[str, str]


class CoreShare(Struct):
    """One thread's tasks and busy time in a stage."""

    tasks: int = 0
    busy_ms: float = 0.0


class Stage(Struct):
    """One pass over `tasks` items, split into tiles.

    `kernels` is the kernel set that ran it, such as "numba" or "numpy", or null in an external
    backend.
    """

    name: str
    tasks: int
    tile_size: int
    tiles: int
    per_core: list[CoreShare]
    kernels: str | None = None


class DeviceLimit(Struct):
    """A limit that an input exceeds. With "wrong_result", the device raises no error."""

    code: Literal["unsupported", "wrong_result"]
    message: str


class AscendTiling(Struct):
    """The tiling that revision `sdk` of the SDK would compute, and the limits that are exceeded.

    `data` is the kernel's TilingData struct. It, `key` and `cores` are null without a model.
    """

    soc: str
    modelled: bool
    sdk: str
    key: int | None
    cores: int | None
    data: dict[str, int | float] | None
    limits: list[DeviceLimit]


class Tiling(Struct, omit_defaults=True):
    """The stages that ran. `cores` is the most threads that worked on one stage."""

    cores: int
    stages: list[Stage]
    ascend: AscendTiling | None = None


class Timing(Struct):
    """Measured milliseconds. In process, nothing is received, decoded or queued.

    `ascend_model_ms` is the time of the model that `soc` requests, and `transfer_ms` that of the
    copies to and from a GPU. `compute_ms` excludes both.
    """

    receive_ms: float = 0.0
    decode_ms: float = 0.0
    queue_ms: float = 0.0
    compute_ms: float = 0.0
    total_ms: float = 0.0
    ascend_model_ms: float = 0.0
    transfer_ms: float = 0.0


@dataclass_transform(eq_default=False)
@dataclass(eq=False)
class Result:
    """Base of every operator's result. A subclass lists the outputs as annotated fields."""

    backend: BackendChoice = field(init=False, repr=False)
    tiling: Tiling = field(init=False, repr=False)
    timing: Timing = field(init=False, repr=False)
    _output_names: ClassVar[list[str]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._output_names = [f.name for f in fields(dataclass(eq=False)(cls)) if f.init]

    def __iter__(self) -> Iterator[Any]:
        """Every output in the declaration's order, with None for one that was not produced."""
        return (getattr(self, name) for name in self._output_names)

    @property
    def outputs(self) -> dict[str, Array]:
        """The outputs that the call produced, by name, in the declaration's order."""
        return {n: value for n in self._output_names if (value := getattr(self, n)) is not None}


class Reply(Struct):
    """A result as the engine and the wire handle it, whatever the operator."""

    outputs: dict[str, Any]
    backend: BackendChoice
    tiling: Tiling
    timing: Timing
