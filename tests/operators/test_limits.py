"""The memory budget and the deadline hold for every operator."""

import pytest

from pointserve import DeadlineError, LimitError
from pointserve.core.memory import MIB
from pointserve.operators import OPERATORS
from tests.operators.harness import annotate_failure, describe_call, run_with_settings
from tests.operators.workloads import get_calls, list_limit_calls
from tests.operators.workloads.arrays import ones
from tests.support.memory import measure_memory


def warm_up(name, backend, **settings):
    """Start the engine and compile, so that neither counts towards the measured call."""
    for example in OPERATORS[name].examples:
        request = example.build_request()
        run_with_settings(name, {**request.inputs, **request.attrs}, backend, **settings)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_budget_below_half_of_the_peak_memory_stops_a_call(backend, name):
    warm_up(name, backend, threads=1)
    for arguments in get_calls("large", name):
        if backend == "numba":
            # Load the kernels that the examples do not reach, in an engine with other buffers.
            run_with_settings(name, arguments, backend, threads=2)
        with measure_memory() as get_peak:
            outputs = run_with_settings(name, arguments, backend, threads=1)
            # Small temporaries, such as one tile's, are not counted.
            memory_limit = max(
                get_peak() // 2 - 2 * MIB, sum(value.nbytes for value in outputs.values()) - 1
            )
        with annotate_failure(describe_call(name, arguments, backend)), pytest.raises(LimitError):
            run_with_settings(name, arguments, backend, threads=1, memory_limit=memory_limit)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_expired_deadline_stops_a_call(backend, name):
    for arguments in get_calls("large", name):
        with (
            annotate_failure(describe_call(name, arguments, backend)),
            pytest.raises(DeadlineError),
        ):
            run_with_settings(name, arguments, backend, timeout=0)


def parametrize_calls(list_name):
    calls = list_limit_calls(list_name)
    return pytest.mark.parametrize(("name", "create_arguments"), calls, ids=[c[0] for c in calls])


@parametrize_calls("OVERSIZED_CALLS")
def test_an_oversized_result_is_refused_before_it_is_allocated(backend, name, create_arguments):
    warm_up(name, backend, memory_limit=32 * MIB)
    arguments = create_arguments()
    with measure_memory() as get_peak:
        with pytest.raises(LimitError):
            run_with_settings(name, arguments, backend, memory_limit=32 * MIB)
        assert get_peak() < 64 * MIB


def test_the_refusal_of_an_oversized_empty_result_explains_its_size(backend):
    arguments = {"rois": ones(0, 7), "pts": ones(1, 3), "pts_feature": ones(1, 1), "out_size": 1000}
    with pytest.raises(LimitError, match="an empty axis counts as 1"):
        run_with_settings("roiaware_pool3d", arguments, backend, memory_limit=32 * MIB)


@parametrize_calls("LONG_CALLS")
def test_a_deadline_stops_a_long_call(backend, name, create_arguments):
    """`test_growth` bounds the work between two checkpoints."""
    warm_up(name, backend)
    with pytest.raises(DeadlineError):
        run_with_settings(name, create_arguments(), backend, threads=2, timeout=0.05)
