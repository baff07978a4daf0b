"""What a declaration states besides its plan: output shapes and dtypes, and backward passes."""

from dataclasses import replace

import numpy as np
import pytest

from pointserve import ops
from pointserve.backends.kernel_backend import NumpyBackend
from pointserve.core.backward import BackwardContext
from pointserve.core.tensors import get_output_dtype
from pointserve.engine import Engine, create_backward_caller
from pointserve.operators import OPERATORS
from tests.operators.harness import assert_gradient
from tests.support.guarded_device import create_guarded_backend

DIFFERENTIABLE = [name for name, operator in OPERATORS.items() if operator.backwards]


@pytest.mark.parametrize("name", [name for name, op in OPERATORS.items() if not op.glue])
def test_inferred_shapes_and_dtypes_match_the_outputs(name):
    operator = OPERATORS[name]
    for example in operator.examples:
        request = example.build_request("numpy", np.float16)
        call, _ = ops.engine.dispatch(request, ops.engine.start_run())
        outputs = ops.submit(request).outputs
        shapes = operator.infer_output_shapes(request.inputs, call.attrs)
        assert {key for key, shape in shapes.items() if shape is not None} == outputs.keys()
        named_sizes = {}
        for spec in operator.outputs:
            if (array := outputs.get(spec.name)) is not None:
                expected = [
                    named_sizes.setdefault(dim, size) if isinstance(dim, str) else dim
                    for dim, size in zip(shapes[spec.name], array.shape, strict=True)
                ]
                assert list(array.shape) == expected, spec.name
                assert array.dtype == get_output_dtype(spec.role, call.dtypes), spec.name


def compute_gradients(engine, request, backward, grad_output):
    operator, run = request.operator, engine.start_run()
    call, reply = engine.dispatch(request, run)
    saved = {name: call.inputs[name] for name in backward.saved_inputs if name in call.inputs}
    saved |= {name: reply.outputs[name] for name in backward.saved_outputs if name in reply.outputs}
    requested = [name for name in backward.inputs if name in call.inputs]
    shapes = {name: array.shape for name, array in request.inputs.items()}
    caller = create_backward_caller(engine, operator, backward, request.backend, run)
    context = BackwardContext(
        run.to_device(grad_output), saved, shapes, call.attrs, requested, caller
    )
    gradients = backward.function(context)
    return {name: run.to_host(gradients[name]) for name in requested}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_backward_matches_finite_differences_without_host_reads(name, rng):
    engine, operator = Engine([create_guarded_backend(), NumpyBackend()]), OPERATORS[name]
    untested = list(operator.backwards)
    for example in operator.examples:
        request = example.build_request("guarded", np.float64)
        if not (backward := operator.find_backward(operator.bind_attributes(request.attrs))):
            continue
        untested = [other for other in untested if other is not backward]
        # The noise breaks the examples' ties, at which there is no derivative.
        inputs = {
            key: array + rng.uniform(0.001, 0.01, array.shape) if key in backward.inputs else array
            for key, array in request.inputs.items()
        }
        request = replace(request, inputs=inputs, attrs={**request.attrs, **backward.forward_attrs})

        def run_forward(request=request, output=backward.output, **changes):
            changed = replace(request, inputs=request.inputs | changes, backend="numpy")
            return ops.submit(changed).outputs[output]

        grad_output = rng.normal(size=run_forward().shape)
        for key, gradient in compute_gradients(engine, request, backward, grad_output).items():
            assert_gradient(
                gradient, lambda x, key=key: run_forward(**{key: x}), inputs[key], grad_output
            )
    assert untested == []
