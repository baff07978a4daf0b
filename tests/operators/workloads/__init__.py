"""Large calls of every operator. Each family has a module of its name, which defines:

generate_calls(scene)  yields (operator name, arguments), for each of its operators
OVERSIZED_CALLS        (operator name, argument factory): small inputs whose results take gigabytes
LONG_CALLS             the same, for small results that take seconds or hours
"""

from functools import lru_cache
from importlib import import_module

import numpy as np

from pointserve.operators import OPERATORS
from tests.operators.draw import make_read_only
from tests.operators.workloads.scenes import get_scene


def import_family_module(package, operator_name):
    return import_module(f"{package}.{OPERATORS[operator_name].family.rpartition('.')[2]}")


def list_limit_calls(list_name):
    modules = dict.fromkeys(import_family_module(__name__, name) for name in OPERATORS)
    return [call for module in modules for call in getattr(module, list_name)]


def get_calls(scene_name, operator_name):
    """Return the arguments of an operator's calls on a scene, with read-only arrays."""
    calls = _generate_family_calls(scene_name, import_family_module(__name__, operator_name))
    assert operator_name in calls, f"{operator_name} has no workload"
    return calls[operator_name]


@lru_cache(maxsize=2)
def _generate_family_calls(scene_name, module):
    calls = {}
    for name, arguments in module.generate_calls(get_scene(scene_name)):
        arrays = {k: make_read_only(v) for k, v in arguments.items() if isinstance(v, np.ndarray)}
        calls.setdefault(name, []).append(arguments | arrays)
    return calls
