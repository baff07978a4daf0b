"""The comparison with the NumPy reference that a new worker must pass."""

import numpy as np

from pointserve.backends.ascend.adapter import find_adapter
from pointserve.backends.ascend.offload import Exchange, find_first_violation, offload_call
from pointserve.backends.verification import compute_reference, create_test_run, find_mismatch
from pointserve.core.operator import Example, Operator


def run_self_test(operator: Operator, core_count: int, exchange: Exchange) -> str | None:
    """Run the operator's examples and its adapter's test cases, and return the first failure."""
    adapter_type = find_adapter(operator)
    cases = adapter_type.generate_test_cases(np.random.default_rng(0)) if adapter_type else ()
    is_tested = False
    for example in [*operator.examples, *(Example(operator, case, {}) for case in cases)]:
        run, request = create_test_run(), example.build_request()
        call = operator.bind_request(run, request)
        if find_first_violation(call, run, {core_count}):
            continue
        is_tested = True
        if mismatch := find_mismatch(offload_call(call, run, exchange), compute_reference(request)):
            return mismatch
    return None if is_tested else "every test case exceeds this device's limits"
