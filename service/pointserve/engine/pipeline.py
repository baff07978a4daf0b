"""Running a chain of operators under one budget and one deadline."""

from collections.abc import Collection, Iterable
from time import perf_counter

from pointserve.backends.kernel_backend import KernelBackend
from pointserve.core.arrays import Array, as_array
from pointserve.core.backend import Backend
from pointserve.core.errors import InputError, PointserveError, add_step_name, annotate_step_errors
from pointserve.core.operator import Request
from pointserve.core.pipeline import PipelineReply, PipelineRequest, Step, StepReport
from pointserve.core.prepared import PreparedIndex, get_array
from pointserve.core.results import Timing
from pointserve.core.run import Run
from pointserve.core.tensors import TensorSpec
from pointserve.engine.engine import Engine


def run_pipeline(engine: Engine, pipeline: PipelineRequest, run: Run) -> PipelineReply:
    """Run the steps in order. An intermediate stays on the device of the step that produced it."""
    start_time = perf_counter()
    pipeline.check()
    engine.check_options(pipeline.backend, pipeline.soc)
    for step in pipeline.steps:
        if step.backend or step.soc is not None:
            with annotate_step_errors(step.name):
                engine.check_options(step.backend or "auto", step.soc)

    last_use = {ref: i for i, step in enumerate(pipeline.steps) for ref in step.inputs.values()}
    last_use.update(dict.fromkeys(pipeline.outputs, len(pipeline.steps)))
    store = _TensorStore({name: as_array(name, value) for name, value in pipeline.inputs.items()})
    initial_memory, reports = run.memory.used, []
    for index, step in enumerate(pipeline.steps):
        expiring = [ref for ref in step.inputs.values() if last_use[ref] == index]
        run.step_name, run.donated_buffers = step.name, store.get_donatable(expiring)
        try:
            reports.append(_run_step(engine, pipeline, step, store, last_use, run))
        except PointserveError as error:
            add_step_name(error, step.name)
            raise
        finally:
            run.step_name, run.donated_buffers = None, ()
        for reference in expiring:
            store.remove(reference)
        run.memory.set_used(initial_memory + store.nbytes)

    run.check_deferred_constraints()
    outputs = store.collect_outputs(pipeline.outputs, run)
    total_ms = (perf_counter() - start_time) * 1e3
    model_ms = sum(report.timing.ascend_model_ms for report in reports)
    timing = Timing(compute_ms=total_ms - model_ms, total_ms=total_ms, ascend_model_ms=model_ms)
    if run.timer:
        timing.transfer_ms = run.timer.resolve_timings()
        timing.compute_ms = sum(report.timing.compute_ms for report in reports)
    return PipelineReply(outputs, reports, timing)


class _TensorStore:
    """The tensors that later steps need, by reference, with their prepared indices."""

    def __init__(self, inputs: dict[str, Array]) -> None:
        self._inputs = inputs
        self._intermediates: dict[str, Array] = {}
        self._intermediate_bytes = 0
        self._donatable: set[str] = set()
        self.prepared: dict[str, PreparedIndex] = {}

    @property
    def nbytes(self) -> int:
        """The memory in use, apart from the pipeline's inputs."""
        if not self.prepared:
            return self._intermediate_bytes
        reachable, pending = set(), list(self.prepared.values())
        while pending:
            if (prepared := pending.pop()) not in reachable:
                reachable.add(prepared)
                pending += prepared.dependencies
        return self._intermediate_bytes + sum(prepared.nbytes for prepared in reachable)

    def get_input(self, reference: str, spec: TensorSpec) -> Array | PreparedIndex:
        array = self._intermediates.get(reference, self._inputs.get(reference))
        if array is None:
            detail = f"{spec.name} refers to {reference}, which that step did not produce"
            raise InputError(detail, field=spec.name, code="missing")
        return self.prepared.get(reference, array) if spec.prepared else array

    def get_donatable(self, references: Iterable[str]) -> list[Array]:
        return [self._intermediates[ref] for ref in references if ref in self._donatable]

    def add(self, reference: str, value: Array | PreparedIndex, backend: Backend) -> None:
        self._intermediates[reference] = array = get_array(value)
        # A prepared index retains its integers, and an external backend may retain any array.
        if array.dtype.kind == "f" and isinstance(backend, KernelBackend):
            self._donatable.add(reference)
        self._intermediate_bytes += array.nbytes
        if isinstance(value, PreparedIndex):
            self.prepared[reference] = value

    def remove(self, reference: str) -> None:
        self.prepared.pop(reference, None)
        if reference in self._intermediates:
            self._intermediate_bytes -= self._intermediates.pop(reference).nbytes

    def collect_outputs(self, references: Iterable[str], run: Run) -> dict[str, Array]:
        """Return the tensors that were produced, as host arrays that share no memory."""
        arrays, outputs = self._inputs | self._intermediates, {}
        owner_ids = {_get_owner_id(array) for array in self._inputs.values()}
        for reference in filter(arrays.__contains__, dict.fromkeys(references)):
            array = run.to_host(arrays[reference])
            if _get_owner_id(array) in owner_ids:
                run.reserve(array.shape, array.dtype)
                array = array.copy()
            owner_ids.add(_get_owner_id(array))
            outputs[reference] = array
        return outputs


def _get_owner_id(array: Array) -> int:
    return id(array if array.base is None else array.base)


def _run_step(
    engine: Engine,
    pipeline: PipelineRequest,
    step: Step,
    store: _TensorStore,
    used_references: Collection[str],
    run: Run,
) -> StepReport:
    operator = step.operator
    inputs = {
        spec.name: store.get_input(step.inputs[spec.name], spec)
        for spec in operator.inputs
        if spec.name in step.inputs
    }
    outputs = [name for name in operator.output_names if f"{step.name}.{name}" in used_references]
    backend, soc = step.backend or pipeline.backend, step.soc or pipeline.soc
    call, reply = engine.dispatch(Request(operator, inputs, step.attrs, backend, outputs, soc), run)
    for name, value in call.inputs.items():
        if isinstance(value, PreparedIndex):
            store.prepared[step.inputs[name]] = value
    for name, value in reply.outputs.items():
        store.add(f"{step.name}.{name}", value, engine.router.backends[reply.backend.name])
    return StepReport(step.name, reply.backend, reply.tiling, reply.timing)
