"""Served models: loading them at startup, describing them, and running their requests."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name

from pointserve.core.arrays import Array
from pointserve.core.errors import (
    InputError,
    PointserveError,
    UnknownOperatorError,
    check_known,
    describe_unknown,
)
from pointserve.core.openmp_team import stop_openmp_threads
from pointserve.core.pipeline import ModelRequest, PipelineReply
from pointserve.core.run import Run
from pointserve.core.tensor_type import TensorType, bind_declared_inputs
from pointserve.core.tensors import TensorSpec
from pointserve.engine import Engine, run_pipeline
from pointserve.engine.routing import Router
from pointserve.interface.model import Model
from pointserve.interface.pipeline import Pipeline
from pointserve.operators import OPERATORS
from pointserve.server.listing import ModelInfo, describe_model_tensor

_MAX_MESSAGE_LENGTH = 500

log = logging.getLogger("pointserve")


class ServedModel(ABC):
    """A pipeline's output is described by its operator's `TensorSpec`."""

    # The thread on which `infer` must be called, or None if calls may run concurrently.
    executor: ThreadPoolExecutor | None = None

    def __init__(
        self,
        name: str,
        input_types: Mapping[str, TensorType],
        output_types: Mapping[str, TensorType | TensorSpec],
        device: str,
    ) -> None:
        self.name, self.device = name, device
        self.input_types, self.output_types = input_types, output_types

    def describe(self, is_ready: bool) -> ModelInfo:
        inputs, outputs = (
            [describe_model_tensor(name, tensor_type) for name, tensor_type in types.items()]
            for types in (self.input_types, self.output_types)
        )
        return ModelInfo(self.name, inputs, outputs, self.device, is_ready)

    def infer(self, request: ModelRequest, engine: Engine, run: Run) -> PipelineReply:
        """Check the request against the declarations, and run it."""
        for name in request.outputs or ():
            check_known(f"output of {self.name}", name, self.output_types, "outputs")
        inputs = bind_declared_inputs(self.input_types, request.inputs)
        output_names = self.output_types if request.outputs is None else request.outputs
        return self._execute(inputs, dict.fromkeys(output_names), engine, run)

    @abstractmethod
    def _execute(
        self, inputs: Mapping[str, Array], output_names: Collection[str], engine: Engine, run: Run
    ) -> PipelineReply: ...


class _ServedPipeline(ServedModel):
    """A pipeline has no mutable state, so its requests run concurrently."""

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        super().__init__(name, pipeline.input_types, pipeline.get_output_types(), "auto")
        self._pipeline = pipeline

    def _execute(
        self, inputs: Mapping[str, Array], output_names: Collection[str], engine: Engine, run: Run
    ) -> PipelineReply:
        pipeline = self._pipeline
        references = [pipeline.output_references[name] for name in output_names]
        request = replace(pipeline.build_request(**inputs), outputs=references)
        reply = pipeline.rename_outputs(run_pipeline(engine, request, run))
        reply.outputs = {
            name: reply.outputs[name] for name in output_names if name in reply.outputs
        }
        return reply


class _ModelThreads:
    """One thread for each wrapped function, which may be served under several names."""

    def __init__(self, torch_thread_count: int) -> None:
        self._torch_thread_count = torch_thread_count
        self._executors: dict[int, ThreadPoolExecutor] = {}
        self._latest_executor: ThreadPoolExecutor | None = None

    def get_executor(self, model: Model) -> ThreadPoolExecutor:
        executor = ThreadPoolExecutor(1, "pointserve-model", self._limit_torch_threads)
        return self._executors.setdefault(id(model.function), executor)

    def stop_previous_team(self, executor: ThreadPoolExecutor) -> None:
        """End the OpenMP team of the model that ran last, which would slow that of `executor`."""
        previous, self._latest_executor = self._latest_executor, executor
        if previous and previous is not executor:
            previous.submit(stop_openmp_threads)

    def _limit_torch_threads(self) -> None:
        import torch

        if torch.get_num_threads() > self._torch_thread_count:
            torch.set_num_threads(self._torch_thread_count)


class _ServedTorchModel(ServedModel):
    """Requests run one at a time and in order on `executor`, so they never overlap in the model."""

    executor: ThreadPoolExecutor

    def __init__(self, name: str, model: Model, threads: _ModelThreads) -> None:
        super().__init__(name, model.input_types, model.output_types, str(model.device))
        self._model, self._threads = model, threads
        self.executor = threads.get_executor(model)

    def _execute(
        self, inputs: Mapping[str, Array], output_names: Collection[str], engine: Engine, run: Run
    ) -> PipelineReply:
        self._threads.stop_previous_team(self.executor)
        engine = _exclude_gpu_from_auto(engine)
        try:
            return self._model.execute(inputs, output_names, engine, run)
        except (PointserveError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            log.exception("the model %s failed", self.name)
            detail = f"the model {self.name} raised {_format_exception(error)}"
            raise PointserveError(detail, code="model_failed") from None


def load_models(entries: Iterable[str], thread_count: int) -> dict[str, ServedModel]:
    """Import each `NAME=module:attribute`, or raise InputError with the reason."""
    models: dict[str, ServedModel] = {}
    threads = _ModelThreads(thread_count)
    for entry in entries:
        name, _, import_path = entry.partition("=")
        try:
            if name in models or name in OPERATORS:
                raise InputError(f"another model or an operator is named {name}")
            models[name] = _load_model(name, import_path, threads)
        except (Exception, SystemExit) as error:
            detail = f"--model {entry} failed to load: {_format_exception(error)}"
            raise InputError(detail, field="model") from error
    return models


def find_model(
    models: Mapping[str, ServedModel], name: str, other_names: Iterable[str] = ()
) -> ServedModel:
    """Return the model `name`. The error's suggestions also include `other_names`."""
    if name not in models:
        detail = describe_unknown("model", name, [*models, *other_names])
        raise UnknownOperatorError(detail, code="unknown_model")
    return models[name]


def _load_model(name: str, import_path: str, threads: _ModelThreads) -> ServedModel:
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, working_directory)
    value = resolve_name(import_path)
    if isinstance(value, Pipeline):
        return _ServedPipeline(name, value)
    if not isinstance(value, Model):
        kind = type(value).__name__
        raise TypeError(f"its type is {kind}; expected a pointserve.Model or pointserve.Pipeline")
    stop_openmp_threads()  # Those that initialized the weights would slow the model's own.
    return _ServedTorchModel(name, value, threads)


@lru_cache(1)
def _exclude_gpu_from_auto(engine: Engine) -> Engine:
    """Return a copy of `engine` for models, whose tensors determine their device."""
    engine = copy(engine)
    engine.router = Router(engine.router.backends.values(), excluded_from_auto={"cuda"})
    return engine


def _format_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:_MAX_MESSAGE_LENGTH]}"
