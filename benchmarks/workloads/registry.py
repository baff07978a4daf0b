"""Workloads, which give the arguments of one call in a scene, and their speed targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import Any

import numpy as np

from benchmarks.agreement import Array, Outputs
from benchmarks.scenes import Scene
from pointserve import Pipeline, ops

Arguments = dict[str, Any]
# Takes an API, such as a client, and the arguments by name.
Program = Callable[..., Outputs]
# How many times as fast we must be as a peer, the fastest of several, or another workload.
Goals = Mapping[str | tuple[str, ...], float]

FASTEST_PEER = ()
PLAIN_SERVICE = "plain service"
KITTI, NUSCENES, STREET = Scene("KITTI"), Scene("nuScenes"), Scene("street")


class _InProcess:
    """`pointserve.ops`, with a client's `run` for pipelines."""

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(ops, name))
        return getattr(ops, name)

    def run(self, pipeline: Pipeline) -> Any:
        return pipeline.run()


IN_PROCESS = _InProcess()


@dataclass(frozen=True)
class Workload:
    """A call of the operator `name`, or else of `program`."""

    name: str
    create_arguments: Callable[..., Arguments]
    program: Program | None = None

    def run(self, api: Any, /, **arguments: Any) -> Outputs:
        if self.program:
            return self.program(api, **arguments)
        return getattr(api, self.name)(**arguments).outputs

    def create_job(self, scene: Scene, **options: Any) -> "Job":
        arguments = self.create_arguments(scene, **options)
        return Job(self.name, {key: value for key, value in arguments.items() if value is not None})


@dataclass(frozen=True)
class Job:
    """A workload's name, with its arguments."""

    name: str
    arguments: Arguments

    def __call__(self, api: Any) -> Outputs:
        return WORKLOADS[self.name].run(api, **self.arguments)

    def bind(self, api: Any) -> Callable[[], object]:
        """Return the call to time: the operator's own, without the microseconds of `__call__`."""
        if program := WORKLOADS[self.name].program:
            return partial(program, api, **self.arguments)
        return partial(getattr(api, self.name), **self.arguments)

    @property
    def tensors(self) -> dict[str, Array]:
        return {k: value for k, value in self.arguments.items() if isinstance(value, np.ndarray)}


class Interface(StrEnum):
    IN_PROCESS = "in-process"
    TORCH = "torch"
    DROP_IN = "drop-in"
    PIPELINE = "pipeline"
    HTTP = "http"
    COMMAND = "command"


@dataclass(frozen=True)
class ShapeRange:
    """The bounds of a row's drawn scenes, which keep its slowest peer under about a second.

    Above `full_size_channels`, `max_scale` falls in inverse proportion to the channel count. The
    default `channels` suit a workload that has none.
    """

    channels: tuple[int, int] = (16, 16)
    max_scale: float = 3
    full_size_channels: int = 24
    min_scale: float = 0


ALL_CHANNELS = ShapeRange((1, 256))


@dataclass(frozen=True)
class Target:
    """A fixed shape and its goals: by default 2x the fastest peer, or else 5x our NumPy backend.

    The targets with the same `workload` and `variant` form a row. Each one with `shapes` is also a
    template for the row's draws. With `count_index_bytes`, the peak memory may exceed the outputs
    by only that function's result.
    """

    workload: str
    detail: str
    scene: Scene
    goals: Goals | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: ShapeRange | None = ShapeRange()
    variant: str = ""
    interface: Interface = Interface.IN_PROCESS
    count_index_bytes: Callable[[Arguments], int] | None = None

    @property
    def over_http(self) -> bool:
        return self.interface == Interface.HTTP

    @property
    def row(self) -> str:
        return ", ".join(filter(None, [self.workload, self.variant]))

    @property
    def case(self) -> str:
        """The name of this input within its row."""
        cloud = self.scene.cloud if self.scene.seed is None else ""
        return ", ".join(filter(None, [cloud, self.detail]))

    @property
    def title(self) -> str:
        return "HTTP: " * self.over_http + f"{self.row}, {self.case}"


WORKLOADS: dict[str, Workload] = {}


def register_workload(function: Callable[..., Arguments]) -> Callable[..., Arguments]:
    """Register a function as the workload of the operator with the same name."""
    WORKLOADS[function.__name__] = Workload(function.__name__, function)
    return function


def register_program(
    name: str, create_arguments: Callable[..., Arguments], program: Program
) -> None:
    WORKLOADS[name] = Workload(name, create_arguments, program)


def as_pipeline(program: Program) -> Program:
    """Return a program that records the same calls and runs them at once, in each timed call."""

    def run_pipeline(api: Any, **arguments: Any) -> Outputs:
        pipeline = Pipeline()
        pipeline.output(**program(pipeline, **arguments))
        return api.run(pipeline).outputs

    return run_pipeline


def create_street_target(
    workload: str,
    channels: int,
    goals: Goals | None = None,
    shapes: ShapeRange | None = ALL_CHANNELS,
    variant: str = "",
    **options: Any,
) -> Target:
    """The values of `options` are the default `variant`."""
    variant = variant or ", ".join(map(str, options.values()))
    scene = Scene("street", channels)
    return Target(workload, f"C={channels}", scene, goals, options, shapes, variant)


def create_http_target(target: Target, goals: Goals) -> Target:
    return replace(target, goals=goals, interface=Interface.HTTP)
