"""A torch module or function with declared inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pointserve import ops
from pointserve.core.arrays import Array
from pointserve.core.errors import InputError, PointserveError, quote_value
from pointserve.core.pipeline import PipelineReply, check_name
from pointserve.core.results import Timing
from pointserve.core.run import Run
from pointserve.core.tensor_type import TensorType, bind_declared_inputs
from pointserve.engine import Engine
from pointserve.engine.scope import record_steps

# Methods import torch, so that `from pointserve import *` works without it.
if TYPE_CHECKING:
    import torch

# By tensor name: the dtype and the shape, in which -1 matches any size.
Declarations = Mapping[str, tuple[DTypeLike, Sequence[int]]]


class Model:
    """Wraps a torch module or function that takes tensors by name and returns a dict of tensors.

        detector = Model(network, inputs={"points": ("float32", (-1, 4))},
                         outputs={"boxes": ("float32", (-1, 7))})
        detector.run(points=scan).outputs["boxes"]   # or client.infer("detector", points=scan)

    It runs without gradients, and a module in evaluation mode. Inputs are copied to `device`, which
    defaults to that of a module's weights, or else to the CPU.
    """

    def __init__(
        self,
        function: Callable[..., Mapping[str, Any]],
        *,
        inputs: Declarations,
        outputs: Declarations,
        device: torch.device | str | None = None,
    ) -> None:
        import torch

        if not callable(function):
            detail = f"function is {quote_value(function)}; expected a torch module or a function"
            raise InputError(detail, field="function")
        self.function = function
        self.input_types = _parse_declarations("inputs", inputs)
        self.output_types = _parse_declarations("outputs", outputs)
        self._device = None if device is None else torch.device(device)

    @property
    def device(self) -> torch.device:
        import torch

        if self._device is None and isinstance(self.function, torch.nn.Module):
            for weight in chain(self.function.parameters(), self.function.buffers()):
                return weight.device
        return self._device or torch.device("cpu")

    def run(self, /, **inputs: ArrayLike) -> PipelineReply:
        """Run in this process, with a value for each declared input."""
        arrays = bind_declared_inputs(self.input_types, inputs)
        run = ops.engine.start_run()
        copies = {name: _copy_array(array, run) for name, array in arrays.items()}
        return self.execute(copies, self.output_types, ops.engine, run)

    def execute(
        self, inputs: Mapping[str, Array], output_names: Collection[str], engine: Engine, run: Run
    ) -> PipelineReply:
        """Run on checked, writable inputs, which the model may modify or retain.

        The operator calls use `engine`, within the limits of `run`.
        """
        import torch

        start_time, device = perf_counter(), self.device
        if isinstance(self.function, torch.nn.Module) and self.function.training:
            self.function.eval()
        tensors = {name: torch.as_tensor(array, device=device) for name, array in inputs.items()}
        with torch.no_grad(), record_steps(engine, run) as steps:
            results = self.function(**tensors)
        # Copied, since an output may be the model's own buffer.
        outputs = {
            name: _copy_array(self._read_output(name, results), run) for name in output_names
        }
        total_ms = (perf_counter() - start_time) * 1e3
        return PipelineReply(outputs, steps, Timing(compute_ms=total_ms, total_ms=total_ms))

    def _read_output(self, name: str, results: object) -> Array:
        import torch

        if not isinstance(results, Mapping) or name not in results:
            found = list(results) if isinstance(results, Mapping) else type(results).__name__
            detail = f"the model returned {quote_value(found)}; expected a dict with the key {name}"
            raise PointserveError(detail, field=name, code="bad_output")
        value = results[name]
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
        try:
            return self.output_types[name].bind(name, value)
        except InputError as error:
            # Not an InputError, because the request was valid.
            detail = f"the model's output {error}"
            raise PointserveError(detail, field=name, code="bad_output") from None


def _parse_declarations(parameter: str, declarations: Declarations) -> dict[str, TensorType]:
    types = {}
    for name, declaration in declarations.items():
        check_name("tensor", name, parameter)
        if not isinstance(declaration, tuple | list) or len(declaration) != 2:
            detail = f"{parameter}[{name!r}] is {quote_value(declaration)}; expected (dtype, shape)"
            raise InputError(detail, field=parameter)
        types[name] = TensorType.parse(name, *declaration)
    return types


def _copy_array(array: Array, run: Run) -> Array:
    run.reserve(array.shape, array.dtype)
    return np.array(array, order="C")
