"""Each declaration as a `torch.library` operator, with its fake and autograd kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pointserve.core.operator import Operator, Request
from pointserve.core.prepared import PreparedIndex
from pointserve.core.tensors import get_output_dtype, resolve_dtypes
from pointserve.torch.autograd import run_with_autograd
from pointserve.torch.execution import ForwardPass, list_bfloat16_outputs, run_forward
from pointserve.torch.kernel_maps import get_shared_kernel_map, restore_sites, uses_kernel_map
from pointserve.torch.registry import LIBRARY, define_operator, remove_aliases
from pointserve.torch.schemas import AttributeSchema, bind_attributes
from pointserve.torch.tensors import get_array_dtype, get_tensor_dtype, to_tensor
from pointserve.torch.tracing import hide_from_dynamo


class ForwardOperator:
    """`torch.ops.pointserve.<name>`, which has the declaration's signature.

    It returns every output in order, with None for one that is absent. Its option `outputs` lists
    names separated by commas. A sparse operator also takes a `kernel_map` that was built earlier.
    """

    def __init__(self, operator: Operator) -> None:
        self.operator, self.attributes = operator, AttributeSchema(operator)
        self.uses_kernel_map = uses_kernel_map(operator)
        parameters = [
            *(
                f"Tensor? {s.name}=None" if s.optional else f"Tensor {s.name}"
                for s in operator.inputs
            ),
            *(["Tensor[]? kernel_map=None"] if self.uses_kernel_map else []),
            "*",
            *self.attributes.parameters,
            'str backend="auto", str? outputs=None',
        ]
        returns = ", ".join(["Tensor"] * len(operator.outputs))
        signature = f"({', '.join(parameters)}) -> ({returns})"
        self.overload = define_operator(operator.name, signature, self.run, self.run_fake)
        LIBRARY.impl(operator.name, self.run_autograd, "Autograd")  # type: ignore[no-untyped-call]

    def dispatch(self, request: Request, kernel_map: Sequence[Tensor] = ()) -> dict[str, Tensor]:
        """Call the operator on a request whose inputs are tensors. Return the present outputs."""
        names = self.operator.output_names
        results = self.overload(
            *[request.inputs.get(name) for name in self.operator.input_names],
            *([list(kernel_map)] if kernel_map else []),
            **self.attributes.encode(request.attrs),
            backend=request.backend,
            outputs=None if request.outputs is None else ",".join(request.outputs),
        )
        pairs = zip(names, results if len(names) > 1 else [results], strict=True)
        return {name: tensor for name, tensor in pairs if tensor is not None}

    def dispatch_with_kernel_map(
        self, request: Request, kernel_map: Sequence[Tensor] = ()
    ) -> ForwardPass:
        """Call `dispatch`, with the kernel map that the traced graph has for the call's sites."""
        if kernel_map or not self.uses_kernel_map:
            return ForwardPass(request.inputs, self.dispatch(request, kernel_map), None, kernel_map)
        attrs = bind_attributes(self.operator, request.attrs)
        with get_shared_kernel_map(request.inputs, attrs, request.backend) as shared:
            outputs = self.dispatch(request, shared.tensors)
            shared.output_sites = outputs.get("indices")
        return ForwardPass(request.inputs, outputs, None, shared.tensors)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        request, kernel_map = self._parse_arguments(*args, **kwargs)
        attrs = bind_attributes(self.operator, request.attrs) if kernel_map else {}
        with restore_sites(request.inputs, attrs, kernel_map) as inputs:
            outputs = run_forward(replace(request, inputs=inputs)).outputs
        # A prepared index's array may be cached, so the caller gets a copy.
        tensors = [
            to_tensor(value.array).clone() if isinstance(value, PreparedIndex) else value
            for value in outputs.values()
        ]
        unaliased = remove_aliases(tensors, [*request.inputs.values(), *kernel_map])
        return self._pack_outputs(dict(zip(outputs, unaliased, strict=True)))

    def run_fake(self, *args: Any, **kwargs: Any) -> Any:
        """Return outputs with the right metadata, and a new symbol per data-dependent size."""
        request, _ = self._parse_arguments(*args, **kwargs)
        operator, inputs = self.operator, dict[str, Any](request.inputs)
        specs = [spec for spec in operator.inputs if spec.name in inputs]
        attrs = bind_attributes(operator, request.attrs)
        dtypes = resolve_dtypes(
            [(spec, get_array_dtype(spec.name, inputs[spec.name])) for spec in specs],
            operator.get_reduction(attrs),
        )
        shapes = operator.infer_output_shapes(inputs, attrs)
        bfloat16_names = list_bfloat16_outputs(operator, inputs)
        outputs, symbols = {}, {}
        for spec in operator.outputs:
            shape = shapes[spec.name]
            if shape is None or (request.outputs is not None and spec.name not in request.outputs):
                continue
            for size in shape:
                if isinstance(size, str) and size not in symbols:
                    symbols[size] = torch.library.get_ctx().new_dynamic_size()
            dtype = get_tensor_dtype(get_output_dtype(spec.role, dtypes))
            outputs[spec.name] = inputs[specs[0].name].new_empty(
                [symbols[size] if isinstance(size, str) else size for size in shape],
                dtype=torch.bfloat16 if spec.name in bfloat16_names else dtype,
            )
        return self._pack_outputs(outputs)

    @hide_from_dynamo
    def run_autograd(self, *args: Any, **kwargs: Any) -> Any:
        # `register_autograd` cannot change the forward call, which may have to return an argmax.
        request, kernel_map = self._parse_arguments(*args, **kwargs)

        def redispatch(extended_request: Request) -> ForwardPass:
            with torch._C._AutoDispatchBelowAutograd():
                return self.dispatch_with_kernel_map(extended_request, kernel_map)

        return self._pack_outputs(run_with_autograd(request, redispatch).outputs)

    def _parse_arguments(
        self, *args: Any, backend: str = "auto", outputs: str | None = None, **arguments: Any
    ) -> tuple[Request, Sequence[Tensor]]:
        """Return the request and the kernel map. The dispatcher omits default arguments."""
        names = self.operator.input_names
        inputs = {n: tensor for n, tensor in zip(names, args, strict=False) if tensor is not None}
        requested = None if outputs is None else [name for name in outputs.split(",") if name]
        attrs = self.attributes.decode(arguments)
        kernel_map = (args[-1] or ()) if len(args) > len(names) else ()
        return Request(self.operator, inputs, attrs, backend, requested), kernel_map

    def _pack_outputs(self, outputs: dict[str, Tensor]) -> Any:
        values = tuple(map(outputs.get, self.operator.output_names))
        return values if len(values) > 1 else values[0]
